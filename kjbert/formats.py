"""Every stored format with its version, and the one check for a newer one.

`bundling/installer.py` runs where kjbert is not installed yet, and so has its own.
"""

from typing import Any, NamedTuple

from kjbert.errors import InputError


class Format(NamedTuple):
    name: str
    version: int  # that is written. Every older one is read.

    def check(self, found: Any, place: object) -> None:
        """Refuse a newer version. What is no whole number is left to the reader's own checks."""
        if isinstance(found, int) and found > self.version:
            raise InputError(
                f"{place} was written by a newer kjbert: it has format version {found}, and this "
                f"one reads {self.name} up to version {self.version}. Upgrade kjbert."
            )


FLAG_FILE = Format("flag files", 2)  # a training in 1 has --recipe=classic
JOB = Format("job.json", 2)  # 1 has no `defaults`
METRICS = Format("metrics.json", 1)  # history.jsonl goes by it
ARRAYS = Format("checkpoints", 2)  # 1 has the best model's logits, not their outcomes
LOCK = Format("locks", 1)
MODEL = Format("kjbert.json", 2)  # 1 has no `pooling`, windows or `checksums`
RECORDS_METADATA = Format("the metadata of TFRecords", 1)
SWEEP = Format("sweeps", 2)  # 1 has no defaults in its marker
SCALING = Format("scaling.csv", 1)
BENCHMARK = Format("benchmarks", 1)
