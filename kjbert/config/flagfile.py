"""Finds flag files, and reads and writes their lines."""

import json
import os
import re
from collections.abc import Iterator
from difflib import get_close_matches
from pathlib import Path

from kjbert import formats
from kjbert.errors import InputError
from kjbert.extras import shipped
from kjbert.storage import paths
from kjbert.wording import shorten

HEADER = f"# kjbert flags, format {formats.FLAG_FILE.version}"
FOLDER_MARK = "${FLAGFILE_DIR}"
MAX_BYTES = 1 << 20

_VERSION = re.compile(r"#\s*kjbert flags, format (\d{1,9})")
_LINE = re.compile(r"--?([\w-]+)(?:(:?=)(.*))?", re.DOTALL)
# Shell habits that would silently become part of a value, each with its message.
_MISTAKES = (
    (re.compile(r"^\s*[\"'“”‘’]"), "the quotes would be part of the value. Remove them"),
    (re.compile(r"\s(#|//)"), "the comment would be part of the value. Give it its own line"),
    (re.compile(r"\s\\$"), "the backslash would be part of the value. Remove it"),
    (re.compile(r"\s--\w"), "a second flag would be part of the value. Write one flag a line"),
    (re.compile(r"^\s"), "the space after = would be part of the value. Remove it"),
    (re.compile(r"\$\{?[A-Za-z_]"), "variables are not expanded in a flag file. Write it out"),
)


def find(name: str, beside: str | None, where: str) -> str:
    """Return the path of the flag file `name`; `where` starts the message if there is none.

    It is looked for as given, then beside the file `beside`, then among the shipped files.
    """
    name = os.path.expanduser(name)
    folders = ["", *([os.path.dirname(beside)] if beside else []), str(shipped("flags"))]
    for path in [name] if "://" in name else [os.path.join(folder, name) for folder in folders]:
        if paths.exists(path) and not os.path.isdir(path):
            return path
    names = sorted(path.name for path in shipped("flags").glob("*.flags"))
    close = get_close_matches(Path(name).stem, [Path(file).stem for file in names], n=1)
    hint = f" Did you mean {close[0]}.flags?" if close else ""
    raise InputError(
        f"{where}--flagfile={name}: there is no such file.{hint} "
        f"The shipped files are {', '.join(names)}."
    )


def read_lines(path: str) -> Iterator[tuple[str, str | None, str]]:
    """Yield each flag's name, its text (None if it has no `=`), and "FILE, line N: "."""
    folder = os.path.dirname(path if "://" in path else os.path.abspath(path))
    file_version = formats.FLAG_FILE.version
    for number, line in enumerate(re.split(r"\r\n|\r|\n", _read_text(path)), start=1):
        line, where = line.strip(), f"{path}, line {number}: "
        if version := _VERSION.match(line):
            formats.FLAG_FILE.check(int(version[1]), f"{where}the file")
            file_version = int(version[1])
        if not line or line.startswith(("#", "//")):
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise InputError(f"{where}{_not_a_flag(line)}")
        name, sign, text = match.groups()
        # An older file that describes a training run also implies the defaults of its time.
        if file_version == 1 and name == "learning_rate":
            yield "recipe", "classic", where
        if file_version <= 2 and name == "precision" and text != "auto":
            yield "gradients", "exact", where
        if sign == ":=":
            yield name, _json_string(name, text, where), where
            continue
        if text is not None:
            for pattern, complaint in _MISTAKES:
                if pattern.search(text.replace(FOLDER_MARK, ".")):
                    raise InputError(
                        f"{where}{line}: {complaint}. For exactly this value, write "
                        f"{write_line('--' + name, text)}"
                    )
            text = text.replace(FOLDER_MARK, folder)
        yield name, text, where


def write_line(option: str, text: str) -> str:
    """Return the line of a flag file from which `read_lines` gives back exactly `text`."""
    awkward = text != text.strip() or not text.isprintable()
    if awkward or any(pattern.search(text) for pattern, _ in _MISTAKES):
        return f"{option}:={json.dumps(text, ensure_ascii=not text.isprintable())}"
    return f"{option}={text}"


def _json_string(name: str, text: str, where: str) -> str:
    if text.startswith('"'):
        try:
            return json.loads(text)
        except ValueError:
            pass
    raise InputError(f'{where}--{name}:= must be followed by one JSON string, such as "a # b".')


def _not_a_flag(line: str) -> str:
    shown = shorten(line, 80)
    if re.match(r"--?[\w-]+\s+(#|//)", line):
        return f"{shown}: a comment cannot follow a flag. Give it its own line."
    spaced = re.fullmatch(r"-{0,2}([\w-]+)\s*[\s=:]\s*([^\s\\-]\S*)", shown)
    if spaced:
        return f"{shown}: write this as --{spaced[1]}={spaced[2]}"
    return f"{shown!r} is not a flag. Write one --name=value a line; comments start with #."


def _read_text(path: str) -> str:
    local = paths.local(path)
    try:
        with open(local, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"The flag file {path} cannot be read: {error.strerror}.") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a flag file. Check --flagfile.")
    try:
        return raw.decode(json.detect_encoding(raw))  # one of the UTF encodings
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the flag file as UTF-8."
        ) from None
