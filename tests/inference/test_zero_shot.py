"""`predict --labels`."""

import csv
import json

import numpy as np
import pytest

import kjbert
from kjbert.errors import InputError
from kjbert.inference.zero_shot.centroids import Centroids, fit_centroids
from kjbert.inference.zero_shot.classes import read_classes
from kjbert.model.spec import TrainedModel
from kjbert.model.weights import weight_shapes
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.sentence_encoder import SentenceEncoder, unit_length
from kjbert.weights.head import draw
from kjbert.weights.preset import write_preset
from tests.commands import run_here, write_toy_model
from tests.toys import toy_architecture, toy_vocabulary

COLOURS = ["red", "green", "blue"]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """A sentence encoder whose vector is close to the mean of the words' random embeddings."""
    arch = toy_architecture(num_hidden_layers=1)
    task = Embedding(encoder=SentenceEncoder(arch.hidden_size))
    arch, folder = arch.for_task(task), tmp_path_factory.mktemp("encoder")
    shapes = weight_shapes(arch, task.num_outputs)
    weights = {n: draw(n, shape, 1.0 if "word" in n else 0.01, 0) for n, shape in shapes.items()}
    write_preset(TrainedModel(arch, weights, task, toy_vocabulary()), folder)
    return folder


def colour_rows(count):
    rng = np.random.default_rng(0)
    names = rng.choice(COLOURS, count).tolist()
    return [(" ".join([*[name] * 5, *rng.choice(list("abcdefgh"), 2)]), name) for name in names]


def test_the_command_and_the_api_sort_rows_alike(encoder, tmp_path, monkeypatch):
    monkeypatch.setattr("kjbert.inference.files.predict.CHUNK_ROWS", 32)
    monkeypatch.setattr("kjbert.inference.zero_shot.classifier._FITTED_ROWS", 100)
    rows, data = colour_rows(150), tmp_path / "rows.csv"
    data.write_text("text,label\n" + "".join(f"{text},{name}\n" for text, name in rows))
    flags = f"--model={encoder}", f"--input={data}"
    done = run_here("predict", *flags, "--labels=red,green,blue")
    lines = list(map(json.loads, done.stdout.splitlines()))
    assert [line["label"] for line in lines] == [name for _, name in rows]
    assert "Moved the classes" in done.stderr and "accuracy 1.0000" in done.stderr
    assert kjbert.load(encoder).predict([text for text, _ in rows], labels=COLOURS) == lines

    options = "--labels=0=red,1=green,2=blue", "--top_k=1", "--output_format=csv", "--explain"
    table = list(csv.DictReader(run_here("predict", *flags, *options).stdout.splitlines()))
    assert [COLOURS[int(row["top_1"])] for row in table] == [name for _, name in rows]
    assert [row["explanation"].split()[0] for row in table] == [name for _, name in rows]


def test_a_few_rows_do_not_affect_each_other(encoder):
    model, texts = kjbert.load(encoder), [text for text, _ in colour_rows(20)]
    together = model.predict(texts, labels=COLOURS)
    assert model.predict(texts[:1], labels=COLOURS) == together[:1]
    assert model.predict([], labels=COLOURS) == []


@pytest.mark.parametrize(
    ("sizes", "least_gain"),
    [
        ([40] * 12, 0.1),
        ([160] * 3, 0.1),
        ([440, 20, 20], 0),
        ([400, 0], 0),
        ([40] * 8 + [0] * 40, 0),
    ],
)
def test_the_updates_help_on_even_classes_and_do_no_harm_on_lopsided_ones(sizes, least_gain):
    rng = np.random.default_rng(0)
    centres, labels = rng.normal(size=(len(sizes), 128)), np.repeat(np.arange(len(sizes)), sizes)
    names = unit_length(centres + 2.5 * rng.normal(size=centres.shape))
    rows = unit_length(centres[labels] + 2.5 * rng.normal(size=(len(labels), 128)))
    before, after = (
        (centroids.logits(rows).argmax(1) == labels).mean()
        for centroids in (Centroids(names), fit_centroids(names, rows))
    )
    assert after - before >= least_gain


def test_classes_come_from_lists_dicts_and_files(tmp_path):
    expected = {"card_arrival": "card arrival", "TopUp": "Top Up", "7": "fees, rates = costs"}
    items = ["card_arrival", " TopUp", "7 = fees, rates = costs"]
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(items).encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps(expected))
    for given in (items, expected, tmp_path / "a.txt", (str(tmp_path / "a.json"),)):
        assert read_classes(given) == expected
    assert list(read_classes(["1 star", "5 stars", "tax", "体育", "C"]).values())[3] == "体育"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--labels=0,1,2"], "can tell nothing from '0', '1', '2'. Describe each"),
        (["--labels=LABEL_0,class b"], "can tell nothing from 'LABEL_0', 'class b'"),
        (["--labels=red"], "'red' is neither a list of several classes"),
        (["--labels==red,blue"], "name at least two classes"),
        (["--labels=absent.txt"], "absent.txt does not exist"),
        (["--labels=red,red"], "'red' is there twice"),
        (["--labels=red,RED"], "reads 'red' and 'RED' as the same tokens"),
        (["--labels=red,blue", "--max_unfamiliarity=0.5"], "max_unfamiliarity needs"),
        ([], "--labels"),
    ],
)
def test_bad_labels_are_refused(flags, message, encoder, tmp_path):
    (tmp_path / "rows.txt").write_text("red film\n")
    given = f"--model={encoder}", f"--input={tmp_path}/rows.txt"
    assert message in run_here("predict", *given, *flags, status=2).stderr


def test_a_classifier_takes_no_labels(tmp_path):
    (tmp_path / "rows.txt").write_text("red film\n")
    model = write_toy_model(tmp_path / "model")
    flags = f"--model={model}", f"--input={tmp_path}/rows.txt", "--labels=red,blue"
    assert "--labels needs a sentence encoder" in run_here("predict", *flags, status=2).stderr
    with pytest.raises(InputError, match=r"^labels needs a sentence encoder"):
        kjbert.load(model).predict(["red"], labels=COLOURS)
