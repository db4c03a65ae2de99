"""The training step, on the native kernels and in plain JAX."""
