"""Opens a table in any of the file formats that kjbert reads."""
