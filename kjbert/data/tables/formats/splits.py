"""Finds the training, validation and test parts of one JSON file, workbook or folder."""

import logging
import re
from collections.abc import Collection

from kjbert.errors import InputError
from kjbert.wording import listing

log = logging.getLogger(__name__)

SPLIT_WORD = re.compile(
    r"(?:^|[\W_])(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)"
    r"|(?P<eval>val(?:id(?:ation)?)?|dev|eval(?:uation)?))(?:set)?(?:$|[\W_])",
    re.IGNORECASE,
)
_FALLBACKS = {"train": ("train",), "eval": ("eval", "test"), "test": ("test", "eval")}


def split_of(name: str) -> str | None:
    """Return "train", "eval" or "test" if `name` has a word for that split, and else None."""
    match = SPLIT_WORD.search(name)
    return match.lastgroup if match else None


def parts_of_split(source: str, names: Collection[str], split: str) -> list[str]:
    """Return those of `names` that hold `split`, or [] if they are not the names of splits."""
    splits = {name: key for name in names if (key := split_of(name))}
    # One class may well be named "train" or "test".
    if len(set(splits.values())) < 2 or len(splits) < len(names) / 2:
        return []
    wanted = next((key for key in _FALLBACKS[split] if key in splits.values()), None)
    if wanted is None:
        raise InputError(
            f"{source} holds {listing(splits)}, and no training split. Save the rows to train on "
            "as a table of their own."
        )
    parts = [name for name in splits if splits[name] == wanted]
    parts = [name for name in parts if SPLIT_WORD.fullmatch(name)] or parts
    others = listing(name for name in names if name not in parts)
    log.info("Of %s, %s is read as the %s split, not %s.", source, listing(parts), split, others)
    return parts
