"""Compiles the kernels, with the C compiler of the ziglang package: `python build.py [NAME ...]`.

Installing runs this file as a script, so it imports nothing of kjbert.
"""

import hashlib
import os
import platform
import subprocess
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

SOURCES = Path(__file__).resolve().parent / "c"
BUILT = SOURCES.with_name("built")


class InstructionSet(NamedTuple):
    """One build of the kernels: what it is compiled for, and the processor features it needs."""

    name: str
    machine: str
    cpu: str  # as zig names it
    header: str  # in c/processors/
    needs: frozenset[str] = frozenset()  # as /proc/cpuinfo names them


_V3 = frozenset({"avx2", "fma", "bmi2", "f16c", "movbe"})
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# The fastest first.
INSTRUCTION_SETS = (
    InstructionSet(
        "avx512_vnni", "x86_64", "x86_64_v4+avx512vnni", "avx512", _V4 | {"avx512_vnni"}
    ),
    InstructionSet("avx512", "x86_64", "x86_64_v4", "avx512", _V4),
    InstructionSet("avx2", "x86_64", "x86_64_v3", "avx2", _V3),
    InstructionSet("portable", "x86_64", "x86_64", "portable"),
    InstructionSet("neon_dotprod", "aarch64", "generic+dotprod", "neon", frozenset({"asimddp"})),
    InstructionSet("neon", "aarch64", "generic", "neon"),
)
_SYSTEMS = {"linux": "linux-gnu.2.17", "darwin": "macos"}
_OPTIONS = ("-std=gnu11", "-O2", "-fno-math-errno", "-fno-strict-aliasing", "-Wall", "-Werror")


def this_machine() -> str:
    """Return this machine's architecture, as Linux names it."""
    return {"arm64": "aarch64"}.get(platform.machine(), platform.machine())


def library_path(instruction_set: InstructionSet, system: str = sys.platform) -> Path:
    """Return a library's path. It holds a digest of the sources, so no stale one is loaded."""
    texts = (path.read_text("utf-8") for path in sorted(SOURCES.rglob("*.[ch]")))
    digest = hashlib.sha256("".join(texts).encode()).hexdigest()[:12]
    return BUILT / f"{system}-{instruction_set.name}-{digest}.so"


def compiler_arguments(instruction_set: InstructionSet) -> list[str]:
    """Return the options and sources for any clang, without the target and the output."""
    import jax.ffi

    return [
        *_OPTIONS,
        *("-shared", "-fPIC", "-fvisibility=hidden", f"-I{jax.ffi.include_dir()}"),
        f'-DPROCESSOR="processors/{instruction_set.header}.h"',
        *map(str, sorted(SOURCES.glob("*.c"))),
    ]


def compile_kernels(
    instruction_set: InstructionSet, system: str, output: Path, more: Sequence[str] = ()
) -> None:
    """Compile the library for one instruction set and system, with `more` compiler options."""
    target = f"{instruction_set.machine}-{_SYSTEMS[system]}"
    command = [sys.executable, "-m", "ziglang", "cc", "-target", target]
    command += [f"-mcpu={instruction_set.cpu}", *compiler_arguments(instruction_set), *more]
    draft = output.with_name(f".{os.getpid()}-{output.name}")
    subprocess.run([*command, "-s", "-o", str(draft)], check=True, stdin=subprocess.DEVNULL)
    draft.replace(output)


def missing() -> dict[Path, tuple[InstructionSet, str]]:
    """Return the libraries yet to be built: this system's, and all of Linux's, for bundles."""
    wanted = [(instruction_set, "linux") for instruction_set in INSTRUCTION_SETS]
    if sys.platform == "darwin":
        wanted += [(each, "darwin") for each in INSTRUCTION_SETS if each.machine == this_machine()]
    return {path: pair for pair in wanted if not (path := library_path(*pair)).exists()}


def build(names: Collection[str] = ()) -> None:
    """Remove the stale libraries, and compile the missing ones: all, or those with `names`."""
    BUILT.mkdir(exist_ok=True)
    digest = library_path(INSTRUCTION_SETS[0]).name.rpartition("-")[2]
    for path in BUILT.iterdir():
        if not path.name.endswith(digest):
            path.unlink()
    todo = {path: pair for path, pair in missing().items() if not names or pair[0].name in names}
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda path: compile_kernels(*todo[path], path), todo))


if __name__ == "__main__":
    try:
        build(sys.argv[1:])
    except (OSError, subprocess.CalledProcessError) as error:
        reason = error if isinstance(error, OSError) else "the compiler failed"
        sys.exit(
            f"warning: kjbert's native kernels were not all built: {reason}. Where they are "
            "missing, XLA's slower ones run."
        )
