"""Reads queries and documents, and turns them into the data of `embedding` and `ranking`."""
