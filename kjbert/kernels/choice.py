"""Decides `--kernels=auto` and `--precision=auto`, by the processor and never by timing."""

import ctypes
import logging
import re
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from kjbert.errors import InputError
from kjbert.kernels.build import FORMS, Form, library_path, this_machine
from kjbert.runtime.cores import processor_features

if TYPE_CHECKING:
    from kjbert.kernels.plain import PlainOps

log = logging.getLogger(__name__)

_REMEDY = "Install kjbert again (in a checkout, run launch/setup.sh)"
_FIRST_AMD_FAMILY_THAT_GAINS = 25  # Zen 3. The earlier ones multiply int16 no faster than float32.


def runnable_forms() -> list[Form]:
    """Those that this processor has the instructions for, the best first."""
    features = set(processor_features().split())
    return [form for form in FORMS if form.machine == this_machine() and form.needs <= features]


def choose_form(kernels: str, pack: bool = True) -> Form | None:
    """The native kernels that the flags lead to. None stands for XLA's own."""
    if kernels == "xla" or not pack:
        return None
    form = _loadable_form()
    if form is None and kernels == "native":
        raise InputError(
            f"--kernels=native, but none are built for this machine. {_REMEDY}, or leave the "
            "flag out."
        )
    if form is None:
        _announce_fallback()
    return form


def choose_precision(asked: str, form: Form | None) -> str:
    if asked == "int16" and form is None:
        raise InputError(
            "This job trains in int16, which needs the native kernels. Leave out --kernels=xla if "
            f"you gave it. Otherwise: {_REMEDY}."
        )
    if asked != "auto":
        return asked
    features = processor_features()
    family = re.search(r"cpu family\s*: (\d+)", features)
    old_amd = family and "sse4a" in features and int(family[1]) < _FIRST_AMD_FAMILY_THAT_GAINS
    return "int16" if form and "avx2" in form.needs and not old_amd else "float32"


def has_amx(library: Path) -> bool:
    """Whether it has kernels for AMX, and the system lets them run."""
    ask = getattr(ctypes.CDLL(str(library)), "has_amx", None)
    return bool(ask and ask())


def describe(form: Form | None, pack: bool = True) -> str:
    """For the log."""
    if form is None:
        return "XLA's" if pack else "XLA's, on the stock backbone"
    return f"native, for {form.name}"


def make_ops(form: Form | None, precision: str = "float32", threads: int = 1) -> "PlainOps":
    """This loads JAX."""
    from kjbert.kernels.native import NativeOps
    from kjbert.kernels.plain import PlainOps

    if form is None:
        return PlainOps(precision)
    return NativeOps(precision, library=library_path(form), threads=threads)


@cache
def _loadable_form() -> Form | None:
    for form in runnable_forms():
        try:
            ctypes.CDLL(str(library_path(form)))
        except OSError:
            continue
        return form
    return None


@cache
def _announce_fallback() -> None:
    log.warning(
        "No native kernels are built for this machine, so XLA's slower ones run. %s.", _REMEDY
    )
