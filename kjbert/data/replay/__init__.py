"""Keeps a model's old classes when it is trained on new data."""
