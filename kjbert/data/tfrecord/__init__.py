"""Reads and writes BERT's TFRecords."""
