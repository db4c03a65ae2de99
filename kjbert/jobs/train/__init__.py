"""A job that trains, from its inputs to its finished model."""
