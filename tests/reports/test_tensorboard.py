import json
import math
import subprocess
import sys

import numpy as np

from kjbert.reports.tensorboard import EventWriter
from kjbert.storage import paths
from kjbert.storage.folder import Folder
from tests.bucket import emulated_bucket

# In a process of its own, because other tests keep TensorFlow from loading.
READER = """
import json, sys
sys.modules.update(jax=None, keras=None)  # or TensorFlow spends seconds on them
from tensorflow.python.summary.summary_iterator import summary_iterator
for path in sys.argv[1:]:
    first, *events = summary_iterator(path)
    points = [[e.step, v.tag, v.simple_value] for e in events for v in e.summary.value]
    print(json.dumps([first.file_version, min(e.wall_time for e in events) > 1e9, points]))
"""
LONG_TAG = "f1/" + "é" * 100


def test_tensorflow_reads_the_numbers_back(tmp_path):
    files = []
    with emulated_bucket() as bucket:
        for folder in Folder(str(tmp_path)), Folder(f"{bucket.url}/job"):
            writer = EventWriter(folder, "summaries/train")
            writer.scalars(0, {"loss": 0.1, LONG_TAG: np.float32(-2.5)})
            writer.scalars(2**33, {"loss": 1e300, "mcc": math.nan})
            writer.close()
            (file,) = paths.glob(folder.url("summaries/train/*tfevents*"))
            files.append(paths.local(file))
    output = subprocess.check_output([sys.executable, "-c", READER, *files], text=True)
    points = [
        [0, "loss", float(np.float32(0.1))],
        [0, LONG_TAG, -2.5],
        [2**33, "loss", math.inf],
        [2**33, "mcc", math.nan],
    ]
    assert output.splitlines() == [json.dumps(["brain.Event:2", True, points])] * 2


def test_opening_replaces_only_that_subfolders_events(tmp_path):
    folder = Folder(str(tmp_path))
    for name in ("summaries", "summaries/eval"):
        EventWriter(folder, name).close()
    folder.write_text("summaries/training_summary.txt", "{}")
    before, inner = folder.list("summaries"), folder.list("summaries/eval")
    EventWriter(folder, "summaries").close()
    after = folder.list("summaries")
    assert (after[0], after[2:]) == ("eval", ["training_summary.txt"])
    assert after[1] > before[1]
    assert folder.list("summaries/eval") == inner
