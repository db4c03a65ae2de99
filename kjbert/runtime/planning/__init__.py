"""Reads the machine's cores and memory, and plans a job's devices and threads."""
