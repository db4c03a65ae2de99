"""Turns the cells of a label column into classes or scores."""
