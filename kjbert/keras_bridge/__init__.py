"""The model as a `keras.Model`, and the forward pass that `--nopack` runs through it."""
