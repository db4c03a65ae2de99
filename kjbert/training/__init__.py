"""Training: the batches, the data-parallel step, and the loops that run it with their hooks."""
