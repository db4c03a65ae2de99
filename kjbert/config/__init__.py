"""Parses flags, aliases and flag files into the frozen settings that the other packages read."""
