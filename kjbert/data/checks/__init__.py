"""Checks of the data before it is used."""
