"""The commands that run many jobs: `sweep` compares their scores, and `tune` their speed."""
