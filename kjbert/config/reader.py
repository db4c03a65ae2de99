"""Reads command lines, flag files and Python values into checked values. Aliases end here."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from absl import flags as absl_flags

from kjbert.config import flagfile
from kjbert.config.flag import Flag
from kjbert.config.suggestions import suggest
from kjbert.errors import InputError

_MAX_FILES = 100
_TRUTHS = ("true", "false", "t", "f", "1", "0")
_DATA, _TABLES = "train_dataset_path", (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


@dataclass(frozen=True)
class Given:
    """One flag, as the user gave it."""

    flag: Flag
    spelling: str
    text: str
    value: Any
    where: str  # "FILE, line N: ", or empty on the command line
    source: int  # the same for all flags of one file, or of the command line
    order: int

    def __str__(self) -> str:
        return f"{self.where}--{self.spelling}={self.text}"


class FlagReader:
    """Collects flags in the order given.

    absl parses the values. Words and files are walked here, because absl forgets which file,
    line and alias a value came from.
    """

    def __init__(self, flags: Iterable[Flag]) -> None:
        by_name = {flag.name: flag for flag in flags}
        self._flags = {alias: flag for flag in by_name.values() for alias in flag.aliases} | by_name
        self._registry = absl_flags.FlagValues()
        for flag in by_name.values():
            flag.define(self._registry)
        self._given: list[Given] = []
        self._sources = itertools.count(1)

    def read_words(self, argv: Sequence[str]) -> None:
        words = [word for word in argv if word != "--"]  # gcloud's separator
        while words:
            word = words.pop(0)
            if not word.startswith("-") or not word.strip("-"):
                self._stray(word)
            name, sign, text = word.lstrip("-").partition("=")
            flag = self._find(name)
            if not sign and (name == "flagfile" or (flag and flag.kind != "boolean")):
                if not words or words[0].startswith("--"):
                    raise InputError(f"--{name} needs a value. Write --{name}=VALUE.")
                sign, text = "=", words.pop(0)
            self._add(name, text if sign else None, "", 0, ())

    def read_values(self, values: Mapping[str, object]) -> None:
        """Read Python values, which win over `flagfile` wherever that stands. None is not given."""
        files = values.get("flagfile") or ()
        for file in files if isinstance(files, list | tuple) else [files]:
            self._add("flagfile", str(file), "", 0, ())
        for name, value in values.items():
            if name == "flagfile":
                continue
            flag = self._find(name) or self._unknown(name, "")
            if isinstance(value, Mapping):
                value = ",".join(f"{key}={item}" for key, item in value.items())
            if value is not None:
                self._add(name, flag.write(value), "", 0, ())

    def result(self) -> dict[str, list[Given]]:
        """Return all that was given for each flag, in order."""
        by_flag: dict[str, list[Given]] = {}
        for item in self._given:
            by_flag.setdefault(item.flag.name, []).append(item)
        for items in by_flag.values():
            latest = {(item.source, item.spelling): item for item in items}
            for one, other in itertools.combinations(latest.values(), 2):
                clash = one.source == other.source and one.value != other.value
                if clash and not one.flag.repeatable:
                    raise InputError(
                        f"{one} and {other} disagree: they are two names of one flag. Remove one."
                    )
        return by_flag

    def _find(self, name: str) -> Flag | None:
        return self._flags.get(name.replace("-", "_"))

    def _add(
        self, name: str, text: str | None, where: str, source: int, files: tuple[str, ...]
    ) -> None:
        if name == "flagfile":
            self._include(text, where, files)
            return
        flag = self._find(name)
        if flag is None:
            positive = name.removeprefix("no").lstrip("-_")
            flag = self._find(positive) if name.startswith("no") else None
            if flag is None or flag.kind != "boolean":
                self._unknown(name, where)
            if text is not None:
                raise InputError(
                    f"{where}--{name} takes no value. Write --{name} or --{positive}={text}."
                )
            name, text = positive, "false"
        elif text is None:
            if flag.kind != "boolean":
                raise InputError(f"{where}--{name} needs a value. Write --{name}=VALUE.")
            text = "true"
        try:
            value = flag.read(text, self._registry)
        except ValueError as error:
            raise InputError(f"{where}--{name}={text} is not allowed: {error}.") from None
        self._given.append(Given(flag, name, text, value, where, source, len(self._given)))

    def _include(self, name: str | None, where: str, files: tuple[str, ...]) -> None:
        if not name:
            raise InputError(f"{where}--flagfile needs a value. Write --flagfile=FILE.")
        path = flagfile.find(name, files[-1] if files else None, where)
        if os.path.realpath(path) in map(os.path.realpath, files):
            chain = " -> ".join((*files, path))
            raise InputError(f"{where}flag files name each other in a cycle ({chain}). Remove it.")
        source = next(self._sources)
        if source > _MAX_FILES:
            raise InputError(f"{where}over {_MAX_FILES} flag files are included. Merge some.")
        for flag_name, text, place in flagfile.read_lines(path):
            self._add(flag_name, text, place, source, (*files, path))

    def _unknown(self, name: str, where: str) -> NoReturn:
        useful = [known for known, flag in self._flags.items() if flag.topic != "foreign"]
        hint = suggest(name, [*useful, "flagfile"])
        raise InputError(f"{where}--{name} is an unknown flag. {hint}")

    def _stray(self, word: str) -> NoReturn:
        last = self._given[-1] if self._given and self._given[-1].source == 0 else None
        name = word.lstrip("–—").partition("=")[0]
        if last and last.flag.kind == "boolean" and word.lower() in _TRUTHS:
            hint = f"Write --{last.spelling}={word.lower()}, with an equals sign."
        elif self._find(name) or name == "flagfile":
            hint = f"Write --{word.lstrip('–—')}, with two hyphens."
        elif word.endswith(".flags"):
            hint = f"Write --flagfile={word}."
        elif last and last.flag.kind == "paths":
            hint = f"For several files, give --{last.spelling} a comma list or a quoted glob."
        elif word.lower().endswith(_TABLES) and (table := self._find("input") or self._find(_DATA)):
            hint = f"Write {table.option}={word}."
        else:
            hint = "Write flags as --name=value, and quote a value that has spaces."
        raise InputError(f"The word {word!r} belongs to no flag. {hint}")
