"""The encoder's arithmetic, and the Keras classifier that holds its variables."""
