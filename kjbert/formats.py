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


FLAG_FILE = Format("flag files", 3)  # 1 implies --recipe=classic, and 1 and 2 exact gradients
JOB = Format("job.json", 3)  # 1 has no `defaults`, and 2 no `legacy`
METRICS = Format("metrics.json", 2)  # history.jsonl goes by it
ARRAYS = Format("checkpoints", 2)  # 1 has the best model whole, and logits for its outcomes
LOCK = Format("locks", 1)
# 1 has no `pooling`, windows or `checksums`. 2 has no `thresholds`: they are in the head's bias.
MODEL = Format("kjbert.json", 3)
REPLAY = Format("replay.json", 1)
RECORDS_METADATA = Format("the metadata of TFRecords", 1)
SWEEP = Format("sweeps", 3)  # 1 has no defaults in its marker, and 2 no `auto_keeps_best`
SCALING = Format("scaling.csv", 2)  # 1 has the columns `shared_pool` and `layers_seconds`
BENCHMARK = Format("benchmarks", 1)
