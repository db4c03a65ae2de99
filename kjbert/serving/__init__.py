"""Serves predictions over HTTP, for `kjbert serve`."""
