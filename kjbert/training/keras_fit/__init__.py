"""Training through Keras's `fit()`."""
