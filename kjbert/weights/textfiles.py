"""Reads and writes the small text and JSON files that go with a model."""

import json
from pathlib import Path
from typing import Any

from kjbert.errors import InputError
from kjbert.storage import paths


def read_text(path: str | Path) -> str:
    """Read UTF-8, or what Windows editors mark as UTF-16. Line ends are left as they are."""
    if not paths.exists(str(path)):
        raise InputError(f"{path} does not exist. Check the path.")
    try:
        data = paths.local(str(path)).read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8. Save it as UTF-8.") from None


def read_json(path: str | Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). "
            "Correct it, or copy the file again."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold one JSON object, in braces.")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file that a model may do without. It is empty if there is none."""
    return read_json(path) if path.is_file() else {}


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write JSON in ASCII, because KerasNLP and others read it in the locale's encoding."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="ascii")
