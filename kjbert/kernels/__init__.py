"""The encoder's operations on packed tokens: as native C kernels, and in plain JAX."""
