import importlib.util
import json
import types

import numpy as np
import pytest

from kjbert.config.settings import ModelSettings
from kjbert.data.tfrecord.file import read_records
from kjbert.data.tfrecord.tf_example import decode_examples
from kjbert.weights.source import open_source


@pytest.fixture(scope="session")
def with_tensorflow():
    if importlib.util.find_spec("tensorflow") is None:
        pytest.skip("the tensorflow extra is not installed")


@pytest.fixture(scope="session")
def garden(shared_data, with_tensorflow):
    """Model Garden's fine-tuned toy, and the logits that it gave for MRPC's first dev rows."""
    folder = shared_data / "garden"
    config = str(folder / "bert_config.json")
    records = list(read_records(str(shared_data / "tfrecord" / "mrpc_eval.tf_record")))[:16]
    features = decode_examples(records)
    return types.SimpleNamespace(
        folder=folder,
        config=config,
        source=open_source(ModelSettings(str(folder / "classifier"), config)),
        batch=[
            features[name].values.reshape(16, -1).astype(np.int32)
            for name in ("input_ids", "input_mask", "segment_ids")
        ],
        logits=np.array(json.loads((folder / "expected.json").read_text())["logits"]),
    )
