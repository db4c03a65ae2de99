"""Declares a command-line flag, and converts its values to and from text."""

import csv
import io
import math
import os
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from typing import Any, Literal, TypeVar

from absl import flags as absl_flags

# "paths" is a file, a glob or a comma list of them. "source" is a model's name or its path.
# A "number" is a float that is written without a point where it is whole.
Kind = Literal[
    "string", "path", "paths", "source", "integer", "float", "number", "boolean", "choice", "list"
]
NUMERIC, PATH_KINDS = ("integer", "float", "number"), ("path", "paths", "source")
_PARSERS: dict[Kind, Any] = {
    "integer": absl_flags.IntegerParser(),
    "float": absl_flags.FloatParser(),
    "number": absl_flags.FloatParser(),
    "boolean": absl_flags.BooleanParser(),
    "list": absl_flags.ListParser(),
}
_T = TypeVar("_T")


@dataclass(frozen=True)
class Flag:
    """A flag's name, type, allowed values and help.

    >>> Flag("num_seeds", "integer", "Trials for each setting.", default=1, minimum=1).read("3")
    3
    """

    name: str
    kind: Kind
    help: str
    default: Any = None
    topic: str = "options"  # the heading that --help lists it under
    aliases: tuple[str, ...] = ()
    choices: tuple[str, ...] = ()  # the allowed values of a choice, or of a list's items
    minimum: float | None = None  # inclusive bounds
    maximum: float | None = None
    above: float | None = None  # exclusive bounds
    below: float | None = None
    repeatable: bool = False  # if so, its value is the tuple of all that were given
    required: bool = False
    default_text: str | None = None  # describes a default that is not one fixed value
    spelling: str | None = None  # replaces the name in the help and in flag files
    decides: bool = False  # whether it decides the trained model, so that a resume must keep it
    first_default: Any = None  # its value in a job from before defaults were stored; never changes

    def __post_init__(self) -> None:
        if self.kind != "list" and bool(self.choices) != (self.kind == "choice"):
            raise TypeError(f"--{self.name}: only the kinds choice and list check their choices.")

    @property
    def option(self) -> str:
        """The flag as it is typed, such as `--job-dir`."""
        return f"--{self.spelling or self.name}"

    def read(self, text: str) -> Any:
        """Return the value that `text` stands for, or raise a ValueError that says what would."""
        if "\0" in text:
            raise ValueError("it must not hold a NUL character")
        not_allowed = ValueError(f"it must be {self.expected()}")
        if not text and self.kind != "list":
            if self.default in (None, "") and not self.repeatable:
                return None
            raise not_allowed
        try:
            value: Any = _PARSERS[self.kind].parse(text) if self.kind in _PARSERS else text
        except ValueError:
            raise not_allowed from None
        if self.kind in NUMERIC and not self._in_range(value):
            raise not_allowed
        if self.kind == "number" and float(value).is_integer():
            return int(value)
        if self.kind == "choice":
            return self._match_choice(text)
        if self.kind == "list":
            return self._list_value([item for item in value if item])
        if self.kind in PATH_KINDS:
            return os.path.expanduser(text)  # a shell leaves the tilde of --flag=~/x alone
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
            lead = "a comma list of" if self.kind == "list" else "one of"
            return f"{lead} {', '.join(self.choices)}"
        if self.kind not in NUMERIC:
            return "a comma list" if self.kind == "list" else "given a value"
        words = ("at least", "above", "at most", "below")
        bounds = zip(words, (self.minimum, self.above, self.maximum, self.below), strict=True)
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

    def _match_choice(self, text: str) -> str:
        for choice in self.choices:
            if _normalized(choice) == _normalized(text):
                return choice
        close = get_close_matches(text.lower(), self.choices, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise ValueError(f"it must be {self.expected()}{hint}")

    def _list_value(self, items: list[str]) -> tuple[str, ...] | None:
        if not self.choices:
            return tuple(items) if items or self.default is not None else None
        if items == ["auto"]:
            return self.default
        if items == ["none"]:
            return ()
        return tuple(dict.fromkeys(map(self._match_choice, items)))


def flag_field(topic: str, kind: Kind, default: _T, help: str, **options: Any) -> _T:
    """Declare a dataclass field that is also a flag of the same name. `options` are `Flag`'s.

    Unless they say otherwise, the default is also the first default, and a training flag decides.
    """
    options = {"first_default": default, "decides": topic == "training", **options}
    return field(default=default, metadata={"flag": Flag("", kind, help, topic=topic, **options)})


def flags_of(settings: Any) -> list[Flag]:
    """Return the flags that a dataclass instance declares, with its values as their defaults."""
    return [
        replace(each.metadata["flag"], name=each.name, default=getattr(settings, each.name))
        for each in fields(settings)
        if "flag" in each.metadata
    ]


def _normalized(text: str) -> str:
    """Drop case and separators, so that SST-2 is sst2 and LazyAdam is lazy_adam."""
    return text.strip().lower().replace("-", "").replace("_", "")
