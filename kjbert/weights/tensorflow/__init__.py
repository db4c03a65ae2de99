"""TensorFlow's checkpoints and SavedModels, handled in a process of their own."""
