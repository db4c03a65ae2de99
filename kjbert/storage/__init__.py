"""Reads and writes files on a disk or in a bucket, and keeps a job's lock and checkpoints."""
