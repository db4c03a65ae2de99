"""The training, validation and test parts of one JSON file, workbook or folder."""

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
_STAND_INS = {"train": ("train",), "eval": ("eval", "test"), "test": ("test", "eval")}


def split_of(name: str) -> str | None:
    found = SPLIT_WORD.search(name)
    return found.lastgroup if found else None


def parts_of_split(source: str, names: Collection[str], split: str) -> list[str]:
    """Those of `names` that hold `split`. Empty if they are not the names of splits."""
    splits = {name: key for name in names if (key := split_of(name))}
    # One class may well be named "train" or "test".
    if len(set(splits.values())) < 2 or len(splits) < len(names) / 2:
        return []
    wanted = next((key for key in _STAND_INS[split] if key in splits.values()), None)
    if wanted is None:
        raise InputError(
            f"{source} holds {listing(splits)}, and no training split. Save the rows to train on "
            "as a table of their own."
        )
    found = [name for name in splits if splits[name] == wanted]
    found = [name for name in found if SPLIT_WORD.fullmatch(name)] or found
    others = listing(name for name in names if name not in found)
    log.info("Of %s, %s is read as the %s split, not %s.", source, listing(found), split, others)
    return found
