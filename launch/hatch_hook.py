"""Compiles the native kernels when pip builds kjbert, also for an editable install."""

import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class KernelHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # The script warns of its own failure, and the install then runs on XLA's kernels.
        subprocess.run([sys.executable, "-P", Path(self.root, "kjbert", "kernels", "build.py")])
        build_data.update(pure_python=False, infer_tag=True)
