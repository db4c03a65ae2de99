"""Runs tests/kernels on libraries built with AddressSanitizer and UBSan. Arguments go to pytest.

It needs Linux, and clang 18 or newer with its runtime: Debian's clang-19 and libclang-rt-19-dev.
$CC names another clang. ziglang's has no AddressSanitizer.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from kjbert.kernels.build import compiler_arguments, library_path
from tests.commands import ROOT, environment
from tests.kernels.conftest import INSTRUCTION_SETS, WIDE, WIDE_OPTIONS

CLANG = os.environ.get("CC", "clang-19")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-shared-libasan"]


def main(folder):
    for instruction_set in INSTRUCTION_SETS.values():
        print(f"Compiling {instruction_set.name}.", flush=True)
        cpu, *features = instruction_set.cpu.replace("_", "-").split("+")
        options = [*SANITIZERS, "-O1", "-gline-tables-only", "-Wno-pass-failed"]
        options += [f"-march={cpu}"] if instruction_set.machine == "x86_64" else []
        options += [f"-m{feature}" for feature in features]
        options += WIDE_OPTIONS if instruction_set.name == WIDE else []
        output = folder / library_path(instruction_set).name
        subprocess.run(
            [CLANG, *compiler_arguments(instruction_set), *options, "-o", output], check=True
        )
    names = [
        f"libclang_rt.asan-{instruction_set.machine}.so",
        "libstdc++.so.6",
    ]  # XLA throws exceptions
    found = (subprocess.check_output([CLANG, f"-print-file-name={n}"], text=True) for n in names)
    env = environment(
        KJBERT_TEST_KERNELS=str(folder),
        LD_PRELOAD=" ".join(path.strip() for path in found),
        # Python and XLA do not free all at exit, and a stack for each allocation slows them.
        ASAN_OPTIONS="detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",
    )
    tests = [f"tests/kernels/test_{name}.py" for name in ("operations", "update", "prediction")]
    # A report ends the process, and would be lost if pytest had captured it.
    command = [sys.executable, "-m", "pytest", "-n0", "--capture=sys", *tests, *sys.argv[1:]]
    return subprocess.run(command, env=env, cwd=ROOT).returncode


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
