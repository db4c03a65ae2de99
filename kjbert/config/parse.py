"""Parses the flags of each command. `argv` never holds the program's name."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kjbert.config import foreign
from kjbert.config.reader import FlagReader, Given, Occurrences
from kjbert.config.resolve import (
    build_settings,
    check_complete,
    drop_overridden,
    with_default_job_dir,
)
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError
from kjbert.flag import Flag

_SUMMARY = "Fine-tune a pretrained BERT on CPUs."


class ParsedCommand(NamedTuple):
    """The result of parsing one command line."""

    values: dict[str, Any]  # the command's own flags by name, with their defaults
    settings: JobSettings  # from the flags of `train` that it takes
    # The flags of `train` that were given, with flag files expanded, each as `--name=value`.
    train_argv: list[str]


def parse_train(argv: Sequence[str], ranks: int = 1) -> JobSettings:
    """Return the settings of a whole job. `--help` prints and raises SystemExit."""
    parsed = parse_command(argv, "train", _SUMMARY, flags=(), train_flags=True, ranks=ranks)
    check_complete(settings := with_default_job_dir(parsed.settings))
    return settings


def settings_from_values(values: Mapping[str, object], *, complete: bool = True) -> JobSettings:
    """Return the settings for Python values, keyed by flag name, alias or "flagfile".

    Unless `complete` is false, they must name a job's folder, model and data.
    """
    settings = build_settings(train_given(FlagReader(_select(True)).read_values(values)))
    if complete:
        check_complete(settings)
    return settings


def parse_command(
    argv: Sequence[str],
    name: str,
    summary: str,
    flags: Sequence[Flag],
    train_flags: Iterable[str] | bool = False,
    ranks: int = 1,
) -> ParsedCommand:
    """Parse a command's own `flags`, and those of `train` that it takes: all, or by name or topic.

    One of `flags` hides a flag or alias of `train` with the same name.
    """
    hidden = {flag.name for flag in flags}
    taken = [flag for flag in _select(train_flags) if flag.name not in hidden]
    answer_help(argv, name, summary, [*flags, *taken])
    occurrences = FlagReader([*taken, *flags]).read_words(argv)
    values = take_values(flags, occurrences)
    given = train_given(occurrences)
    words = [f"{item.flag.option}={item.flag.write(item.value)}" for item in given.values()]
    return ParsedCommand(values, build_settings(given, ranks), words)


def _select(wanted: Iterable[str] | bool) -> list[Flag]:
    """Return the `wanted` flags of `train`."""
    available = [*TRAIN_FLAGS.values(), *foreign.FLAGS]
    if isinstance(wanted, bool):
        return available if wanted else []
    names = {name.replace("-", "_") for name in wanted}
    if unknown := names - {word for flag in available for word in (flag.name, flag.topic)}:
        raise ValueError(f"Neither flags nor topics of train: {sorted(unknown)}")
    return [flag for flag in available if flag.name in names or flag.topic in names]


def take_values(flags: Sequence[Flag], occurrences: Occurrences) -> dict[str, Any]:
    """Remove a command's own `flags` from `occurrences`, and return their values or defaults."""
    values = {}
    for flag in flags:
        given = tuple(item.value for item in occurrences.pop(flag.name, ()))
        if flag.repeatable:
            values[flag.name] = given or tuple(flag.default or ())
        else:
            values[flag.name] = given[-1] if given else flag.default
        if flag.required and values[flag.name] in (None, ()):
            raise InputError(f"{flag.option} is required. {flag.help}")
    return values


def train_given(occurrences: Occurrences) -> dict[str, Given]:
    """Return the occurrence that counts for each flag of `train`, and check the foreign flags."""
    foreign.check_foreign(occurrences)
    return drop_overridden({n: items[-1] for n, items in occurrences.items() if n in TRAIN_FLAGS})
