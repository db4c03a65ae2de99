"""Compares the kernels of another processor with this machine's portable ones, without JAX.

    python -m tests.by_hand.other_processor INSTRUCTION_SET FOLDER

It runs every case of tests/kernels. For `portable`, it saves the results in the folder. For any
other instruction set, it compares the results with those, and prints a digest of them. Two runs
with the same digest agree to the bit. .ci/check-aarch64.sh and .ci/check-avx512.sh run it under
emulation.
"""

import hashlib
import sys
from pathlib import Path

import numpy as np

from kjbert.kernels.build import INSTRUCTION_SETS, library_path
from kjbert.kernels.library import open_library
from kjbert.kernels.tape import Sampling
from tests.kernels.cases import CASES, draw, run_native

# Of the error's norm over the result's. A last bit can change which way an operand is rounded.
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-3, "int16": 3e-4, "int8": 2e-3}


def results_of(library):
    return {
        f"{case.precision} {case.name} {kind} {number}": result
        for case in CASES
        for kind, sampling in (("exact", None), ("sampled", Sampling(1, 0.3, 1)))
        for number, result in enumerate(
            run_native(case, library, draw(case, [37, min(case.longest, 150), 1]), 1, sampling)
        )
    }


def main(instruction_set, folder):
    library = library_path(next(each for each in INSTRUCTION_SETS if each.name == instruction_set))
    found = results_of(library)
    if instruction_set == "portable":
        np.savez(folder / "portable", **found)
        return
    worst, digest = dict.fromkeys(TOLERANCES, 0.0), hashlib.sha256()
    for name, expected in np.load(folder / "portable.npz").items():
        error = np.linalg.norm(found[name] - expected) / max(np.linalg.norm(expected), 1e-9)
        precision = name.split()[0]
        assert error < TOLERANCES[precision], (name, error)
        worst[precision] = max(worst[precision], error)
        if precision != "bfloat16":  # AMX rounds its sums of bfloat16 in another order.
            digest.update(found[name].tobytes())
    amx = " with AMX" if open_library(library).kjbert_has_amx() else ""
    errors = ", ".join(f"{precision} {error:.0e}" for precision, error in worst.items())
    print(f"{instruction_set}{amx} against portable: {errors}; digest {digest.hexdigest()[:16]}")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
