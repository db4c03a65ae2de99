"""Resolves `auto` for --kernels, --precision and --gradients from the processor and the job."""

import ctypes
import logging
from dataclasses import replace
from functools import cache
from pathlib import Path

from kjbert.config.settings import TrainingSettings
from kjbert.errors import InputError
from kjbert.kernels.build import INSTRUCTION_SETS, InstructionSet, library_path, this_machine
from kjbert.kernels.tape import Sampling
from kjbert.model.families import family_of
from kjbert.model.heads import head_of
from kjbert.model.spec import Architecture
from kjbert.runtime.planning.cores import processor_features
from kjbert.tasks import Task
from kjbert.tasks.embedding import Embedding

log = logging.getLogger(__name__)

# With weight_rows=1.5, BERT-Tiny loses 0.2 to 0.3 points on STS-B and SST-2.
_SAMPLING = Sampling(examples=1.0, input_rows=0.3, weight_rows=1.0)
# Tasks with a label for each token keep more rows. With the thresholds above, tagging would lose
# 0.3 to 0.6 points of F1 on CoNLL-2003.
_SAMPLING_FOR_TOKENS = Sampling(examples=0.5, input_rows=0.15, weight_rows=0.5)
# So wide a model on so few examples is still learning when its job ends, and sampling's variance
# holds it back. BERT-base loses score on RTE's 2,490 examples, and RoBERTa-base on MRPC's 3,668.
# The smallest set on which such a model stays within its seeds' spread is CoLA, with 8,551.
_WIDE_MODEL, _FEW_EXAMPLES = 768, 8000
_REMEDY = "Install kjbert again (in a checkout, run launch/setup.sh)"
_NO_KERNELS = f"Leave out --kernels=xla and --nopack if you gave them. Otherwise: {_REMEDY}."


def runnable_instruction_sets() -> list[InstructionSet]:
    """Return the instruction sets that this processor supports, the fastest first."""
    features = set(processor_features().split())
    return [s for s in INSTRUCTION_SETS if s.machine == this_machine() and s.needs <= features]


def choose_instruction_set(kernels: str, pack: bool = True) -> InstructionSet | None:
    """Return the native kernels' instruction set for --kernels and --pack, or None for XLA's."""
    if kernels == "xla" or not pack:
        return None
    instruction_set = _loadable_instruction_set()
    if instruction_set is None and kernels == "native":
        raise InputError(
            f"--kernels=native, but none are built for this machine. {_REMEDY}, or leave the "
            "flag out."
        )
    if instruction_set is None:
        _announce_fallback()
    return instruction_set


def choose_library(kernels: str, pack: bool = True) -> Path | None:
    """Return the compiled library of `choose_instruction_set`, or None for XLA's kernels."""
    instruction_set = choose_instruction_set(kernels, pack)
    return library_path(instruction_set) if instruction_set else None


def choose_precision(
    requested: str, instruction_set: InstructionSet | None, architecture: Architecture
) -> str:
    """Resolve a value of --precision, and refuse one that these kernels lack."""
    if requested.startswith("int") and instruction_set is None:
        raise InputError(
            f"This job trains in {requested}, which needs the native kernels. {_NO_KERNELS}"
        )
    if requested != "auto":
        return requested
    features = instruction_set.needs if instruction_set else set()
    if family_of(architecture).tolerates_int8 and features & {"avx2", "asimddp"}:
        return "int8"
    return "int8_backward" if "avx2" in features else "float32"  # ARM gains nothing by int16.


def choose_gradients(
    requested: str,
    instruction_set: InstructionSet | None,
    architecture: Architecture,
    examples: int = 0,
) -> str:
    """Resolve a value of --gradients, and refuse one that these kernels lack.

    A caller that does not know the number of training examples gets the choice for few of them.
    """
    if requested == "sampled" and instruction_set is None:
        raise InputError(
            f"This job samples its gradients, which needs the native kernels. {_NO_KERNELS}"
        )
    if requested != "auto":
        return requested
    is_short_of_data = architecture.hidden_size >= _WIDE_MODEL and examples < _FEW_EXAMPLES
    return "sampled" if instruction_set and not is_short_of_data else "exact"


def choose_arithmetic(
    training: TrainingSettings,
    architecture: Architecture,
    examples: int = 0,
    task: Task | None = None,
) -> TrainingSettings:
    """Resolve `auto` for the precision and the gradients, in a job of so many training examples."""
    instruction_set = choose_instruction_set(training.kernels, training.pack)
    precision = choose_precision(training.precision, instruction_set, architecture)
    gradients = choose_gradients(training.gradients, instruction_set, architecture, examples)
    # With sampling, CoSENT loses all that it gains on STS-B.
    uses_cosent = isinstance(task, Embedding) and task.scored_pairs
    if training.gradients == "auto" and uses_cosent:
        gradients = "exact"
    return replace(training, precision=precision, gradients=gradients)


def sampling_for(gradients: str, architecture: Architecture) -> Sampling | None:
    """Return the sampling thresholds for a resolved --gradients, or None for exact gradients."""
    if gradients != "sampled":
        return None
    return _SAMPLING_FOR_TOKENS if head_of(architecture).per_token else _SAMPLING


def describe(instruction_set: InstructionSet | None, pack: bool = True) -> str:
    """Name the kernels in a few words, for the log and for reports."""
    if instruction_set is None:
        return "XLA's" if pack else "XLA's, on the stock backbone"
    return f"native, for {instruction_set.name}"


@cache
def _loadable_instruction_set() -> InstructionSet | None:
    for instruction_set in runnable_instruction_sets():
        try:
            ctypes.CDLL(str(library_path(instruction_set)))
        except OSError:
            continue
        return instruction_set
    return None


@cache
def _announce_fallback() -> None:
    log.warning(
        "No native kernels are built for this machine, so XLA's slower ones run. %s.", _REMEDY
    )
