"""The description of one flag, and its values to and from text."""

import csv
import io
import math
import os
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, Literal

from absl import flags as absl_flags

# "paths" is a file, a glob or a comma list of them; "source" is a model's name or its path.
# A "number" is a float that is written without a point where it is whole.
Kind = Literal[
    "string", "path", "paths", "source", "integer", "float", "number", "boolean", "choice", "list"
]
_NUMERIC = ("integer", "float", "number")


@dataclass(frozen=True)
class Flag:
    """An entry in a table of flags.

    >>> Flag("num_seeds", "integer", "Trials for each setting.", default=1, minimum=1).read("3")
    3
    """

    name: str
    kind: Kind
    help: str
    default: Any = None
    topic: str = "options"
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # of a choice, or of a list's items
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None  # bounds that are not themselves allowed
    below: float | None = None
    repeatable: bool = False  # its value is the tuple of all that were given
    required: bool = False
    default_text: str | None = None  # for the help, where the default is not one value
    spelling: str | None = None  # for the help and flag files, where it is not the name

    def __post_init__(self) -> None:
        if self.kind != "list" and bool(self.choices) != (self.kind == "choice"):
            raise TypeError(f"--{self.name}: only the kinds choice and list check their choices.")

    @property
    def option(self) -> str:
        return f"--{self.spelling or self.name}"

    def define(self, registry: absl_flags.FlagValues) -> None:
        """Add this flag to absl's `registry`, which then parses its values."""
        define: Any = {
            "integer": absl_flags.DEFINE_integer,
            "float": absl_flags.DEFINE_float,
            "number": absl_flags.DEFINE_float,
            "boolean": absl_flags.DEFINE_boolean,
            "list": absl_flags.DEFINE_list,
        }.get(self.kind, absl_flags.DEFINE_string)
        define(self.name, None, self.help, flag_values=registry, module_name=__name__)

    def read(self, text: str, registry: absl_flags.FlagValues | None = None) -> Any:
        """Return the value that `text` stands for; a ValueError says what is expected."""
        if registry is None:
            registry = absl_flags.FlagValues()
            self.define(registry)
        if "\0" in text:
            raise ValueError("it must not hold a NUL character")
        if not text and self.kind != "list":
            if self.default in (None, "") and not self.repeatable:
                return None
            raise ValueError(f"it must be {self.expected()}")
        try:
            registry[self.name].parse(text)
        except absl_flags.IllegalFlagValueError:
            raise ValueError(f"it must be {self.expected()}") from None
        value: Any = registry[self.name].value
        if self.kind in _NUMERIC and not self._in_range(value):
            raise ValueError(f"it must be {self.expected()}")
        if self.kind == "number" and value.is_integer():
            return int(value)
        if self.kind == "choice":
            return self._choose(value)
        if self.kind == "list":
            return self._items(value)
        if self.kind in ("path", "paths", "source"):
            # A shell leaves the tilde of --flag=~/x alone.
            return os.path.expanduser(value)
        return value

    def write(self, value: Any) -> str:
        """Return the text that `read` turns back into `value`."""
        if self.kind == "list" and self.choices and not value:
            return "auto" if value is None else "none"
        if value is None:
            return ""
        if isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, list | tuple):
            if self.kind != "list":
                return ",".join(str(item) for item in value)
            line = io.StringIO()
            csv.writer(line).writerow(value)
            return line.getvalue().removesuffix("\r\n")
        return str(value)

    def expected(self) -> str:
        """Say in words which values are allowed."""
        if self.kind == "boolean":
            return "true or false"
        if self.choices:
            return ("a comma list of " if self.kind == "list" else "one of ") + ", ".join(
                self.choices
            )
        if self.kind not in _NUMERIC:
            return "a comma list" if self.kind == "list" else "given a value"
        bounds = (
            ("at least", self.minimum),
            ("above", self.above),
            ("at most", self.maximum),
            ("below", self.below),
        )
        limits = " and ".join(f"{word} {bound}" for word, bound in bounds if bound is not None)
        noun = "a whole number" if self.kind == "integer" else "a number"
        return f"{noun}, {limits}" if limits else noun

    def _in_range(self, value: float) -> bool:
        return (
            (isinstance(value, int) or math.isfinite(value))
            and (self.minimum is None or value >= self.minimum)
            and (self.maximum is None or value <= self.maximum)
            and (self.above is None or value > self.above)
            and (self.below is None or value < self.below)
        )

    def _choose(self, text: str) -> str:
        # So that SST-2 is sst2, and LazyAdam is lazy_adam.
        by_key = {_letters(choice): choice for choice in self.choices}
        if _letters(text) in by_key:
            return by_key[_letters(text)]
        close = get_close_matches(text.lower(), self.choices, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise ValueError(f"it must be {self.expected()}{hint}")

    def _items(self, items: list[str]) -> tuple[str, ...] | None:
        items = [item for item in items if item]
        if not self.choices:
            return tuple(items)
        if items == ["auto"]:
            return self.default
        if items == ["none"]:
            return ()
        return tuple(dict.fromkeys(self._choose(item) for item in items))


def _letters(text: str) -> str:
    return text.strip().lower().replace("-", "").replace("_", "")
