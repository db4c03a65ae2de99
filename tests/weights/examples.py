"""The examples of docs/exports.md."""

import re

import numpy as np

from kjbert.data.tokenizers.tokenizer import Tokenizer
from tests.conftest import ROOT
from tests.weights.reference import reference_logits

TEXTS = ["a fine film", "dull, and far too long"]


def example(heading, folder):
    """The code under a heading, for the export in `folder`."""
    page = (ROOT / "docs" / "exports.md").read_text(encoding="utf-8")
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    assert len(code.splitlines()) <= 10
    return re.sub(r'"runs/.*?"', lambda _: repr(str(folder)), code)


def expected(model):
    """The texts' logits, and what an example prints."""
    tokenizer, logits = Tokenizer(model.vocabulary, 128), []
    for text in TEXTS:
        ids = tokenizer.encode([[text]]).examples.token_ids[None]
        logits += [reference_logits(model.architecture, model.weights, ids, ids > 0, 0 * ids)[0]]
    return np.array(logits), f"{[model.task.labels[row.argmax()] for row in logits]}\n"


def check_here(heading, folder, model, capsys, atol=1e-5):
    names = {}
    exec(example(heading, folder), names)
    logits, printed = expected(model)
    np.testing.assert_allclose(names["logits"], logits, atol=atol, rtol=0)
    assert capsys.readouterr().out == printed
    return np.abs(names["logits"] - logits).max()
