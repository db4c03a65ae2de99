"""Parses the flags of each command. `argv` never holds the program's name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kjbert.config import foreign
from kjbert.config.reader import FlagReader, Given
from kjbert.config.resolve import build_settings, check_complete, drop_overridden
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import Flag

_SUMMARY = "Fine-tune a pretrained BERT on CPUs."


@dataclass(frozen=True)
class ParsedCommand:
    """The result of parsing one command line."""

    values: dict[str, Any]  # the command's own flags by name, with their defaults
    settings: JobSettings  # from the flags of `train` that it takes
    # The flags of `train` that were given, with flag files expanded, each as `--name=value`.
    train_argv: list[str]


def parse_train(argv: Sequence[str]) -> JobSettings:
    """Return the settings of a whole job. `--help` prints and raises SystemExit."""
    parsed = parse_command(argv, name="train", summary=_SUMMARY, flags=(), train_flags=True)
    check_complete(parsed.settings)
    return parsed.settings


def settings_from_values(values: Mapping[str, object], *, complete: bool = True) -> JobSettings:
    """Return the settings for Python values, keyed by flag name, alias or "flagfile".

    Unless `complete` is false, they must name a job's folder, model and data.
    """
    taken = _select(True)
    reader = FlagReader(taken)
    reader.read_values(values)
    settings = build_settings(_train_given(reader.result(), taken))
    if complete:
        check_complete(settings)
    return settings


def parse_command(
    argv: Sequence[str],
    *,
    name: str,
    summary: str,
    flags: Sequence[Flag],
    train_flags: Iterable[str] | bool = False,
) -> ParsedCommand:
    """Parse a command's own `flags`, and those of `train` that it takes: all, or by name or topic.

    One of `flags` hides a flag or alias of `train` with the same name.
    """
    hidden = {flag.name for flag in flags}
    taken = [flag for flag in _select(train_flags, name == "train") if flag.name not in hidden]
    answer_help(argv, name, summary, [*flags, *taken])
    reader = FlagReader([*taken, *flags])
    reader.read_words(argv)
    occurrences = reader.result()
    values = {flag.name: _command_value(flag, occurrences.get(flag.name, [])) for flag in flags}
    given = _train_given(occurrences, taken)
    words = [f"{item.flag.option}={item.flag.write(item.value)}" for item in given.values()]
    return ParsedCommand(values, build_settings(given), words)


def _select(wanted: Iterable[str] | bool, hosts: bool = False) -> list[Flag]:
    """Return the `wanted` flags of `train`. Only that command itself takes the `hosts` flags."""
    available = [*TRAIN_FLAGS.values(), *(entry.flag for entry in foreign.FOREIGN_FLAGS.values())]
    available = [flag for flag in available if hosts or flag.topic != "hosts"]
    if isinstance(wanted, bool):
        return available if wanted else []
    names = {name.replace("-", "_") for name in wanted}
    if unknown := names - {word for flag in available for word in (flag.name, flag.topic)}:
        raise ValueError(f"Neither flags nor topics of train: {sorted(unknown)}")
    return [flag for flag in available if flag.name in names or flag.topic in names]


def _train_given(occurrences: Mapping[str, list[Given]], taken: Sequence[Flag]) -> dict[str, Given]:
    last = {flag.name: occurrences[flag.name][-1] for flag in taken if flag.name in occurrences}
    foreign.check_foreign({name: item for name, item in last.items() if name not in TRAIN_FLAGS})
    return drop_overridden({name: item for name, item in last.items() if name in TRAIN_FLAGS})


def _command_value(flag: Flag, items: Sequence[Given]) -> Any:
    if flag.repeatable:
        value = tuple(item.value for item in items) or tuple(flag.default or ())
    else:
        value = items[-1].value if items else flag.default
    if flag.required and value in (None, ()):
        raise InputError(f"{flag.option} is required. {flag.help}")
    return value
