"""Compares the kernels of another processor with this machine's portable ones, without JAX.

    python -m tests.by_hand.other_processor FORM FOLDER

It runs every case of tests/kernels on that instruction_set, and saves the results in the folder.
Where the folder already has those of `portable` or `neon`, it compares them. .ci/check-aarch64.sh
runs it under qemu.
"""

import sys
from pathlib import Path

import numpy as np

from kjbert.kernels.build import INSTRUCTION_SETS, library_path
from kjbert.kernels.tape import Sampling
from tests.kernels.cases import CASES, draw, run_native

# Of the error's norm over the result's. A last bit can move an operand to the next integer.
TOLERANCES = {"float32": 1e-5, "bfloat16": 1e-5, "int16": 3e-4, "int8": 2e-3}


def results_of(instruction_set):
    library = library_path(next(each for each in INSTRUCTION_SETS if each.name == instruction_set))
    return {
        f"{case.precision} {case.name} {kind} {number}": result
        for case in CASES
        for kind, sampling in (("exact", None), ("sampled", Sampling(1, 0.3, 1)))
        for number, result in enumerate(
            run_native(case, library, draw(case, [37, min(case.longest, 150), 1]), 2, sampling)
        )
    }


def main(instruction_set, folder):
    found = results_of(instruction_set)
    np.savez(folder / instruction_set, **found)
    if instruction_set == "portable":
        return
    worst = dict.fromkeys(TOLERANCES, 0.0)
    for name, expected in np.load(folder / "portable.npz").items():
        error = np.linalg.norm(found[name] - expected) / max(np.linalg.norm(expected), 1e-9)
        precision = name.split()[0]
        assert error < TOLERANCES[precision], (name, error)
        worst[precision] = max(worst[precision], error)
    print(
        f"{instruction_set} against portable:", ", ".join(f"{p} {e:.0e}" for p, e in worst.items())
    )
    if instruction_set == "neon_dotprod":
        np.testing.assert_equal(found, dict(np.load(folder / "neon.npz")))
        print("The dot product changes no bit.")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
