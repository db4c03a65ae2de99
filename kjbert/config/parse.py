"""Parses the flags of each command. `argv` never holds the program's name."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kjbert.config import foreign
from kjbert.config.flag import Flag
from kjbert.config.reader import FlagReader, Given
from kjbert.config.resolve import build_settings, check_complete, drop_overridden
from kjbert.config.settings import JobSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.config.usage import answer_help
from kjbert.errors import InputError

_SUMMARY = "Fine-tune a pretrained BERT on CPUs."


@dataclass(frozen=True)
class Parsed:
    values: dict[str, Any]  # the command's own flags by name, with their defaults
    settings: JobSettings  # from the flags of `train` that it takes
    # Those that were given, files expanded, one `--name=value` each. The job's is `--job-dir`.
    train_argv: list[str]


def parse_train(argv: Sequence[str]) -> JobSettings:
    """Return the settings of a whole job. `--help` prints and raises SystemExit."""
    parsed = parse_command(argv, name="train", summary=_SUMMARY, flags=(), train_flags=True)
    check_complete(parsed.settings)
    return parsed.settings


def settings_from_values(values: Mapping[str, object]) -> JobSettings:
    """Like `parse_train`, from Python values under the flags' names or aliases, and `flagfile`."""
    taken = _select(True)
    reader = FlagReader(taken)
    reader.read_values(values)
    settings = build_settings(_train_given(reader.result(), taken))
    check_complete(settings)
    return settings


def parse_command(
    argv: Sequence[str],
    *,
    name: str,
    summary: str,
    flags: Sequence[Flag],
    train_flags: Iterable[str] | bool = False,
) -> Parsed:
    """Parse a command's own `flags`, and those of `train` that it takes: all, or by name or topic.

    An own flag hides a flag or alias of `train` with the same name.
    """
    own = {flag.name for flag in flags}
    taken = [flag for flag in _select(train_flags, name == "train") if flag.name not in own]
    answer_help(argv, name, summary, [*flags, *taken])
    reader = FlagReader([*taken, *flags])
    reader.read_words(argv)
    found = reader.result()
    values = {flag.name: _own_value(flag, found.get(flag.name, [])) for flag in flags}
    given = _train_given(found, taken)
    words = [f"{item.flag.option}={item.flag.write(item.value)}" for item in given.values()]
    return Parsed(values, build_settings(given), words)


def _select(wanted: Iterable[str] | bool, hosts: bool = False) -> list[Flag]:
    """Only the `train` command runs as several processes, and so takes the `hosts` flags."""
    every = [*TRAIN_FLAGS.values(), *(entry.flag for entry in foreign.FOREIGN_FLAGS.values())]
    every = [flag for flag in every if hosts or flag.topic != "hosts"]
    if isinstance(wanted, bool):
        return every if wanted else []
    names = {name.replace("-", "_") for name in wanted}
    if unknown := names - {word for flag in every for word in (flag.name, flag.topic)}:
        raise ValueError(f"Neither flags nor topics of train: {sorted(unknown)}")
    return [flag for flag in every if flag.name in names or flag.topic in names]


def _train_given(found: Mapping[str, list[Given]], taken: Sequence[Flag]) -> dict[str, Given]:
    last = {flag.name: found[flag.name][-1] for flag in taken if flag.name in found}
    foreign.check_foreign({name: item for name, item in last.items() if name not in TRAIN_FLAGS})
    return drop_overridden({name: item for name, item in last.items() if name in TRAIN_FLAGS})


def _own_value(flag: Flag, items: Sequence[Given]) -> Any:
    if flag.repeatable:
        value = tuple(item.value for item in items) or tuple(flag.default or ())
    else:
        value = items[-1].value if items else flag.default
    if flag.required and value in (None, ()):
        raise InputError(f"{flag.option} is required. {flag.help}")
    return value
