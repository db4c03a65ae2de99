import json
import subprocess
import sys

import numpy as np
import pytest

from kjbert import predict
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.spec import TrainedModel
from kjbert.tasks import SingleLabel
from kjbert.weights.preset import write_preset
from tests.toys import random_weights, toy_architecture, toy_vocabulary

TASK = SingleLabel(("a", "b", "c"), num_texts=1, text_columns=("body",))


def test_the_command_pipes_a_table_through_a_saved_model(tmp_path):
    arch = toy_architecture()
    (tmp_path / "model").mkdir()
    model = TrainedModel(arch, random_weights(arch, 3), TASK, toy_vocabulary())
    write_preset(model, tmp_path / "model")
    texts = ["the film was good", "", "awful, red"]
    done = subprocess.run(
        [sys.executable, "-m", "kjbert.predict", f"--model={tmp_path}", "--input=-"],
        input="id;body\n" + "".join(f"r{i};{text}\n" for i, text in enumerate(texts)),
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["id"] for line in lines] == ["r0", "r1", "r2"]
    predictor = Predictor.load(str(tmp_path))
    logits = predictor.logits(predictor.tokenizer.encode([(text,) for text in texts]).examples)
    found = [list(line["probabilities"].values()) for line in lines]
    np.testing.assert_allclose(found, TASK.probabilities(logits), atol=1e-5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input=-"], "--model is required"),
        (["--model=absent"], "--input"),
        (["--model=absent", "--input=absent.csv"], "absent.csv does not exist"),
        (["--model=absent", "--input=-", "--output=out.txt"], "does not show a format"),
        (["--model=absent", "--input=-", "--glue_submission", "--keep_columns=a"], "fixed form"),
    ],
)
def test_mistakes_in_flags_come_before_the_model_is_opened(flags, message):
    with pytest.raises(InputError, match=message):
        predict.main(flags)
