"""Reads the classes of --labels, each as a name and the text that says what it means."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from kjbert.errors import FlagName, InputError
from kjbert.weights.textfiles import read_text
from kjbert.wording import listing

log = logging.getLogger(__name__)

# A name such as 0, B, P2, LABEL_1 or "class a" tells an encoder nothing.
_CODE = re.compile(
    r"\W*(?:(?:label|class|category|cluster|group|topic|type|tag|intent)\W*(?:\d+|\b[a-z])"
    r"|[a-z]{0,3}\W*\d[\d.]*|[a-z])?\W*",
    re.IGNORECASE,
)


def read_classes(labels: Any) -> dict[str, str]:
    """Return the text to embed for each class, by the class's name.

    `labels` is a list of `name` or `name=description`, a dict of descriptions by name, or the path
    of a file. A .json file holds such a list or dict, and a .txt file one item on each line.
    """
    pairs = list(_pairs(_content(labels)))
    names = [name for name, _ in pairs]
    if len(names) < 2 or not all(names):
        raise _error(
            "name at least two classes, such as billing,shipping, and leave no name empty."
        )
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise _error(f"{repeated[0]!r} is there twice. Name each class once.")
    classes = {name: description or _in_words(name) for name, description in pairs}
    if codes := [name for name, text in classes.items() if _is_code(text)]:
        message = (
            "rows are sorted by what the names mean, and an encoder can tell nothing from "
            f"{listing(codes, most=5)}. Describe each such class, as in "
            f"'{codes[0]}=a complaint about a late delivery', or label some rows and train on them."
        )
        if 2 * len(codes) >= len(classes):
            raise _error(message)
        log.warning("The %s", message)
    return classes


def _content(labels: Any) -> Any:
    """Return `labels`, or the content of the file that it names."""
    if isinstance(labels, list | tuple) and len(labels) == 1:  # One class would make no sense.
        labels = labels[0]
    if not isinstance(labels, str | os.PathLike):
        return labels
    path = os.path.expanduser(labels)
    if path.lower().endswith(".txt"):
        return [line for line in read_text(path).splitlines() if line.strip()]
    if not path.lower().endswith(".json"):
        raise _error(f"{path!r} is neither a list of several classes, nor a .txt or .json file.")
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). Correct it."
        ) from None


def _pairs(content: Any) -> Iterable[tuple[str, str]]:
    is_list = isinstance(content, Iterable) and not isinstance(content, str)
    for item in content if is_list else [None]:
        if isinstance(content, Mapping):
            name, description = str(item), content[item]
        elif isinstance(item, str):
            name, _, description = item.partition("=")
        else:
            name, description = str(item), "" if isinstance(item, int) else None
        if not isinstance(description, str):
            raise _error("give a list of names, or a text that describes each name.")
        yield name.strip(), description.strip()


def _in_words(name: str) -> str:
    """Turn a name such as card_arrival or CardArrival into words."""
    return re.sub(r"_+|(?<=[a-z]{2})(?=[A-Z][a-z])", " ", name).strip()


def _is_code(text: str) -> bool:
    return text.isascii() and bool(_CODE.fullmatch(text))


def _error(message: str) -> InputError:
    return InputError(FlagName("labels"), f": {message}")
