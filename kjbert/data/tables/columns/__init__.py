"""Finds a table's columns of text, labels and ids."""
