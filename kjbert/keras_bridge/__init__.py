"""The model as a `keras.Model`, and the path that runs its own layers."""
