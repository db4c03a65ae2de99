"""The Keras model whose `fit()` runs kjbert's step."""
