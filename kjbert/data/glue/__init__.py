"""The GLUE tasks and their files."""
