"""Reads and writes a model's tokenizer."""
