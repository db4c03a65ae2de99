import ctypes
import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from kjbert.kernels.build import compile_kernels, library_path
from kjbert.kernels.choice import runnable_instruction_sets

# The portable code in AVX-512's shapes, and the same with AMX emulated. Most machines could not
# test those otherwise.
WIDE, AMX = "wide", "emulated_amx"
WIDE_OPTIONS = ("-DLANES=16", "-DPANEL_VECTORS=4", "-Wno-psabi")
WIDE_OPTIONS += ("-include", str(Path(__file__).with_name("emulated_amx.h")))
INSTRUCTION_SETS = {
    instruction_set.name: instruction_set for instruction_set in runnable_instruction_sets()
}
INSTRUCTION_SETS[WIDE] = runnable_instruction_sets()[0]._replace(name=WIDE, header="portable")
OTHER_BUILDS = os.environ.get("KJBERT_TEST_KERNELS")  # a folder, as of those with sanitizers


@pytest.fixture(scope="session")
def libraries(request, tmp_path_factory):
    """The path of each instruction_set's library, by its name."""
    paths = {
        name: library_path(instruction_set) for name, instruction_set in INSTRUCTION_SETS.items()
    }
    paths = {name: Path(OTHER_BUILDS or path.parent, path.name) for name, path in paths.items()}
    if not OTHER_BUILDS:
        paths[WIDE] = request.config.cache.mkdir("kernels") / paths[WIDE].name
        with FileLock(paths[WIDE].with_suffix(".lock")):
            if not paths[WIDE].exists():
                compile_kernels(INSTRUCTION_SETS[WIDE], sys.platform, paths[WIDE], WIDE_OPTIONS)
    assert all(map(Path.exists, paths.values())), "The kernels are not built. Run launch/setup.sh."
    paths[AMX] = Path(shutil.copy(paths[WIDE], tmp_path_factory.mktemp("amx") / "amx.so"))
    ctypes.c_bool.in_dll(ctypes.CDLL(str(paths[AMX])), "emulates_amx").value = True
    return paths


@pytest.fixture(scope="session", params=[*INSTRUCTION_SETS, AMX])
def library(request, libraries):
    return libraries[request.param]
