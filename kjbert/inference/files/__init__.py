"""Predicts for a whole file of rows, and writes the results."""
