"""`predict --labels`: classifies rows with a sentence encoder, by the names of the classes."""
