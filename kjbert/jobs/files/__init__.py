"""The files that a job stores."""
