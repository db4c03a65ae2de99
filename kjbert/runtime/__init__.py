"""Sets up the process: its cores, devices, memory, signals and child processes."""
