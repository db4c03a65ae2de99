import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Write a text, bytes, or a value as JSON, and return the path."""

    def write(content, name="data.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = content if isinstance(content, str | bytes) else json.dumps(content, indent=1)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return str(path)

    return write
