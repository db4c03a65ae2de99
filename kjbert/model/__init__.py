"""What a model is and what it computes. Nothing here imports JAX, Keras or TensorFlow."""
