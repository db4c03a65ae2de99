"""Lists every stored format with its version, and refuses files from a newer kjbert.

`bundling/installer.py` runs where kjbert is not installed yet, and so has its own check.
"""

from typing import Any, NamedTuple

from kjbert.errors import InputError


class Format(NamedTuple):
    """A stored format and the version that is written. Every older version is read too."""

    name: str
    version: int

    def check(self, found: Any, place: object) -> None:
        """Refuse the file at `place` if its version, `found`, is a higher whole number."""
        if isinstance(found, int) and found > self.version:
            raise InputError(
                f"{place} was written by a newer kjbert: it has format version {found}, and this "
                f"one reads {self.name} up to version {self.version}. Upgrade kjbert."
            )


# The comments say how the older versions differ.
FLAG_FILE = Format("flag files", 3)  # 1 implies --recipe=classic, and 1 and 2 exact gradients
JOB = Format("job.json", 3)  # 1 has no `defaults`, and 2 no `legacy`
METRICS = Format("metrics.json", 2)  # history.jsonl has the same version
ARRAYS = Format("checkpoints", 2)  # 1 has the best model whole, and logits for its outcomes
LOCK = Format("locks", 1)
# 1 has no `pooling`, windows or `checksums`. 2 has no `thresholds`: they are in the head's bias.
MODEL = Format("kjbert.json", 3)
REPLAY = Format("replay.json", 1)
RECORDS_METADATA = Format("the metadata of TFRecords", 1)
SWEEP = Format("sweeps", 3)  # 1 has no defaults in its marker, and 2 no `auto_keeps_best`
SCALING = Format("scaling.csv", 2)  # 1 has the columns `shared_pool` and `layers_seconds`
BENCHMARK = Format("benchmarks", 1)
