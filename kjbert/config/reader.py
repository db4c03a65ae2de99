"""Reads command lines, flag files and Python values into checked values, and resolves aliases."""

import itertools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from kjbert.config import flagfile
from kjbert.config.settings import InMemoryTable
from kjbert.config.suggestions import suggest
from kjbert.errors import InputError
from kjbert.flag import Flag

_MAX_FILES = 100
_BOOLEAN_WORDS = ("true", "false", "t", "f", "1", "0")
_TABLE_ENDINGS = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".xlsx")


@dataclass(frozen=True)
class Given:
    """One occurrence of a flag: its value, and where and how the user wrote it."""

    flag: Flag
    spelling: str  # the name or alias that was typed
    text: str
    value: Any
    where: str  # "FILE, line N: ", or empty on the command line
    source: int  # the same for all flags of one file, or of the command line
    order: int  # its position among all flags; a later one wins

    def __str__(self) -> str:
        return f"{self.where}--{self.spelling}={self.text}"


Occurrences = dict[str, list[Given]]  # by the flag's name, in the order given


class FlagReader:
    """Collects flags in the order given.

    absl parses the values. Words and files are walked here, because absl forgets which file,
    line and alias a value came from.
    """

    def __init__(self, flags: Iterable[Flag]) -> None:
        by_name = {flag.name: flag for flag in flags}
        self._flags = {alias: flag for flag in by_name.values() for alias in flag.aliases} | by_name
        self._given: list[Given] = []
        self._sources = itertools.count(1)

    def read_words(self, argv: Sequence[str]) -> Occurrences:
        """Return the flags of a command line, and of the flag files that it names."""
        words = [word for word in argv if word != "--"]  # gcloud's separator
        while words:
            word = words.pop(0)
            if not word.startswith("-") or not word.strip("-"):
                self._refuse_stray_word(word)
            name, sign, text = word.lstrip("-").partition("=")
            flag = self._find(name)
            if not sign and (name == "flagfile" or (flag and flag.kind != "boolean")):
                if not words or words[0].startswith("--"):
                    raise InputError(f"--{name} needs a value. Write --{name}=VALUE.")
                sign, text = "=", words.pop(0)
            self._add(name, text if sign else None, "", 0, ())
        return self._occurrences()

    def read_values(self, values: Mapping[str, object]) -> Occurrences:
        """Return the flags among Python `values`. They win over "flagfile", and None is skipped."""
        files = values.get("flagfile") or ()
        for file in files if isinstance(files, list | tuple) else [files]:
            self._add("flagfile", str(file), "", 0, ())
        for name, value in values.items():
            if name == "flagfile":
                continue
            flag = self._find(name) or self._refuse_unknown(name, "")
            if isinstance(value, Mapping):
                value = ",".join(f"{key}={item}" for key, item in value.items())
            if isinstance(value, InMemoryTable):
                self._given.append(Given(flag, name, str(value), value, "", 0, len(self._given)))
            elif value is not None:
                self._add(name, flag.write(value), "", 0, ())
        return self._occurrences()

    def _occurrences(self) -> Occurrences:
        """Group what was read by flag, or refuse two aliases that disagree."""
        by_flag: Occurrences = {}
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
        """Record one flag. `files` are the flag files that are being read, outermost first."""
        if name == "flagfile":
            self._include(text, where, files)
            return
        flag = self._find(name)
        if flag is None:
            positive = name.removeprefix("no").lstrip("-_")
            flag = self._find(positive) if name.startswith("no") else None
            if flag is None or flag.kind != "boolean":
                self._refuse_unknown(name, where)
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
            value = flag.read(text)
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

    def _refuse_unknown(self, name: str, where: str) -> NoReturn:
        useful = [known for known, flag in self._flags.items() if flag.topic != "foreign"]
        hint = suggest(name, [*useful, "flagfile"])
        raise InputError(f"{where}--{name} is an unknown flag. {hint}")

    def _refuse_stray_word(self, word: str) -> NoReturn:
        last = self._given[-1] if self._given and self._given[-1].source == 0 else None
        name = word.lstrip("–—").partition("=")[0]
        data_flag = self._find("input") or self._find("train_dataset_path")
        if last and last.flag.kind == "boolean" and word.lower() in _BOOLEAN_WORDS:
            hint = f"Write --{last.spelling}={word.lower()}, with an equals sign."
        elif self._find(name) or name == "flagfile":
            hint = f"Write --{word.lstrip('–—')}, with two hyphens."
        elif word.endswith(".flags"):
            hint = f"Write --flagfile={word}."
        elif last and last.flag.kind == "paths":
            hint = f"For several files, give --{last.spelling} a comma list or a quoted glob."
        elif data_flag and word.lower().endswith(_TABLE_ENDINGS):
            hint = f"Write {data_flag.option}={word}."
        else:
            hint = "Write flags as --name=value, and quote a value that has spaces."
        raise InputError(f"The word {word!r} belongs to no flag. {hint}")
