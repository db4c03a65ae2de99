"""Runs a trained model: on examples in memory, or on whole files of rows."""
