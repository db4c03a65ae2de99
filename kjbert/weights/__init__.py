"""Reads and writes models. `source.py` opens one in any format, and `export.py` writes one."""
