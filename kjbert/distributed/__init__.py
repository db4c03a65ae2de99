"""Runs one command as several processes, which MPI starts and calls ranks."""
