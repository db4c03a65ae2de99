"""Lets a stored job or sweep keep the defaults that it began with, whatever today's are."""

from collections.abc import Mapping
from dataclasses import replace

from kjbert.config.settings import JobSettings
from kjbert.config.table import SECTION_OF, TRAIN_FLAGS, get_flag, with_flag
from kjbert.errors import InputError
from kjbert.flag import PATH_KINDS

# The flags whose defaults a job records: all but those that say where things are or run.
_RECORDED = [
    flag
    for name, flag in TRAIN_FLAGS.items()
    if name in SECTION_OF and name != "overwrite" and flag.kind not in PATH_KINDS
    if flag.topic not in ("tasks", "cores") or name == "log_device_placement"
]
FIRST_DEFAULTS = {flag.name: flag.write(flag.first_default) for flag in _RECORDED}
DECIDING = tuple(flag.name for flag in _RECORDED if flag.decides)


def current_defaults() -> dict[str, str]:
    """Return, as text by flag name, the defaults that a job or sweep records when it begins."""
    return {flag.name: flag.write(flag.default) for flag in _RECORDED}


def with_values(settings: JobSettings, stored: Mapping[str, str]) -> JobSettings:
    """Return `settings` with the `stored` text applied to each flag that the user left unset."""
    for name in settings.unset.intersection(stored):
        flag = TRAIN_FLAGS[name]
        if stored[name] == flag.write(get_flag(settings, name)):
            continue
        try:
            value = flag.read(stored[name]) if stored[name] or flag.kind == "list" else None
        except ValueError as error:
            raise InputError(
                f"{settings.output.job_dir} holds a run with --{name}={stored[name]}, but {error}. "
                "Upgrade kjbert, or choose another --job-dir."
            ) from None
        settings = with_flag(settings, name, value)
    return settings


def as_given(settings: JobSettings, values: Mapping[str, str]) -> JobSettings:
    """Apply `values` to the unset flags, and mark them as set so that no recipe changes them."""
    return replace(with_values(settings, values), unset=settings.unset - {*values})


def with_defaults(settings: JobSettings, defaults: Mapping[str, str]) -> JobSettings:
    """Return the settings that the same command gave in a kjbert with these `defaults`."""
    settings = with_values(settings, defaults)
    if settings.training.optimizer != "adamw":  # weight_decay's default is adamw's alone
        settings = with_values(settings, {"weight_decay": "0.0"})
    if settings.validation.num_folds:
        settings = with_values(settings, {"validation_fraction": "0.0"})
    return settings
