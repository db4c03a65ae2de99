"""The operations of an encoder on packed tokens: in C, and as plain JAX twins."""
