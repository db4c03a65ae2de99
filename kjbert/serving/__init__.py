"""The prediction server: its protocol, its batches and its process."""
