import gzip
import json

import numpy as np
import pytest

from kjbert.data.tfrecord import examples as tfrecord_examples
from kjbert.data.tfrecord import tf_example
from kjbert.data.tfrecord.file import frame_records
from kjbert.data.tfrecord.tf_example import decode_examples, encode_example
from kjbert.errors import InputError
from kjbert.tasks import SingleLabel
from tests.data.jobs import (
    EVAL,
    PREDICT,
    TRAIN,
    assert_same,
    load,
    uncased_vocabulary,
    write_rte,
)
from tests.toys import toy_architecture

META = {"max_seq_length": 6, "train_data_size": 3, "eval_data_size": 3, "num_labels": 2}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch, request):
    if "shared_data" not in request.fixturenames:
        monkeypatch.setattr(tfrecord_examples, "_CHUNK", 2)


def record(**changes):
    features = {
        "input_ids": [2, 7, 3, 8, 3, 0],
        "input_mask": [1, 1, 1, 1, 1, 0],
        "segment_ids": [0, 0, 0, 1, 1, 0],
        "label_ids": [1],
        **changes,
    }
    return encode_example({k: np.array(v) for k, v in features.items() if v is not None})


def write(path, records):
    path.write_bytes(b"".join(frame_records(records)))
    return path


@pytest.fixture
def good(tmp_path):
    return write(tmp_path / "good", [record(label_ids=[0]), record(), record()])


def write_meta(tmp_path, **changes):
    fields = {k: v for k, v in {**META, **changes}.items() if v is not None}
    (tmp_path / "meta").write_text(json.dumps(fields))
    return tmp_path / "meta"


def test_the_tokens_are_those_that_googles_tools_wrote(shared_data):
    text = {"vocabulary": uncased_vocabulary(shared_data), "data_dir": shared_data / "glue"}
    arch = toy_architecture(vocab_size=30522)
    mrpc = load(
        EVAL, architecture=arch, eval_dataset_path=shared_data / "tfrecord/mrpc_eval.tf_record"
    )
    assert_same(mrpc.evals["eval"], load(EVAL, task_name="mrpc", **text).evals["eval"])
    rte = load(
        architecture=arch,
        train_dataset_path=shared_data / "garden/rte_train.tf_record",
        eval_dataset_path=shared_data / "garden/rte_eval.tf_record",
        input_meta_data_path=shared_data / "garden/rte_meta_data",
    )
    assert (len(rte.train), rte.task.labels, rte.task.max_seq_length) == (2490, ("0", "1"), 128)
    assert_same(rte.train, load(TRAIN, task_name="rte", **text).train)


def test_real_records_of_other_kinds(shared_data):
    folder, arch = shared_data / "tfrecord", toy_architecture(vocab_size=30522)
    chinese = load(
        EVAL, architecture=arch, eval_dataset_path=folder / "zh_multiclass_eval.tf_record"
    )
    assert chinese.task.num_outputs == chinese.evals["eval"].labels.max() + 1 > 2
    with pytest.raises(InputError, match="record 1: it holds pre-training data"):
        load(EVAL, eval_dataset_path=folder / "pretraining_not_classifier.tfrecord")


def test_both_ways_of_decoding_give_the_values_that_were_written():
    rng = np.random.default_rng(0)
    ints = [rng.integers(-(2**62), 2**62, n) >> rng.integers(0, 63, n) for n in range(1, 40)]
    floats = [rng.normal(size=len(row)).astype(np.float32) for row in ints]
    records = [encode_example({"i": i, "f": f}) for i, f in zip(ints, floats, strict=True)]
    for decode in (tf_example._decode_together, tf_example._decode_each):
        features = decode(records)
        np.testing.assert_array_equal(features["i"].values, np.concatenate(ints), strict=True)
        np.testing.assert_array_equal(features["f"].values, np.concatenate(floats), strict=True)
        assert features["i"].counts.tolist() == features["f"].counts.tolist() == [*range(1, 40)]


def test_lists_that_are_not_packed():
    unpacked = b"\x0a\x0d\x0a\x0b\x0a\x01x\x12\x06\x1a\x04\x08\x05\x08\x06"
    assert decode_examples([unpacked])["x"].values.tolist() == [5, 6]


def test_padding_and_filler_go_and_weights_stay(tmp_path):
    real = [record(is_real_example=[1], weight=[w], label_ids=[w + 1]) for w in (0.5, 2.0)]
    filler = record(is_real_example=[0], input_mask=[0] * 6, weight=[0.0], label_ids=[0.0])
    data = load(TRAIN, train_dataset_path=write(tmp_path / "a", [real[0], filler, real[1]]))
    assert data.task.problem_type == "regression"
    assert data.train.token_ids.tolist() == [2, 7, 3, 8, 3] * 2
    assert data.train.segment_ids.tolist() == [0, 0, 0, 1, 1] * 2
    assert (data.train.labels.tolist(), data.train.weights.tolist()) == ([1.5, 3], [0.5, 2])


def test_the_metadata_decides_on_weights_and_regression(tmp_path, caplog):
    file = write(tmp_path / "a", [record(weight=[2.0])] * 3)
    meta = write_meta(tmp_path, num_labels=None)
    data = load(TRAIN, train_dataset_path=file, input_meta_data_path=meta)
    assert (data.task.problem_type, data.train.labels.dtype) == ("regression", np.float32)
    assert data.train.weights is None
    assert "taken as scores" in caplog.text and "are not used" in caplog.text
    meta = write_meta(tmp_path, has_sample_weights=True)
    data = load(TRAIN, train_dataset_path=file, input_meta_data_path=meta)
    assert data.train.weights.tolist() == [2, 2, 2]


def test_globs_lists_and_gzip(tmp_path):
    for i in range(3):
        write(tmp_path / f"part-{i}", [record(label_ids=[i])])
    (tmp_path / "part-1").write_bytes(gzip.compress((tmp_path / "part-1").read_bytes()))
    paths = f"{tmp_path}/part-[12],{tmp_path}/part-0"
    assert load(TRAIN, train_dataset_path=paths).train.labels.tolist() == [1, 2, 0]
    with pytest.raises(InputError, match=r"there is no file .*part-7"):
        load(TRAIN, train_dataset_path=f"{paths},{tmp_path}/part-7")


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda data: data[:-3], "record 3: the file is cut short"),
        (lambda data: data + b"\0", "record 4: the file is cut short"),
        (lambda data: data[:-9] + b"\xff" + data[-8:], "record 3: the checksum is wrong"),
        (lambda data: b"\xff" + data[1:], "record 1: the length's checksum is wrong"),
        (lambda data: gzip.compress(data)[:-12], r"record \d: the gzip stream is cut short"),
        (lambda data: b"", "has no examples"),
    ],
)
def test_damage_is_named(damage, problem, good, tmp_path):
    (tmp_path / "bad.tf_record").write_bytes(damage(good.read_bytes()))
    with pytest.raises(InputError, match=f"bad.tf_record,? {problem}"):
        load(TRAIN, train_dataset_path=tmp_path / "bad.tf_record")


@pytest.mark.parametrize("place", [2, 3])
@pytest.mark.parametrize(
    ("bad", "problem"),
    [
        (record(input_ids=[2, 5000, 3, 8, 3, 0]), "the token id 5000 is outside"),
        (record(input_ids=[2, -1, 3, 8, 3, 0]), "the token id -1 is outside"),
        (record(segment_ids=[0, 0, 0, 2, 2, 0]), "the segment id 2 is outside"),
        (record(input_ids=[2, 3]), "input_ids has length 2, but max_seq_length in .*meta is 6"),
        (record(input_mask=[1, 0, 1, 1, 1, 0]), "input_mask is not ones followed by zeros"),
        (record(input_mask=[0] * 6), "input_mask is not ones followed by zeros"),
        (record(label_ids=[2]), "the label 2 is out of range"),
        (record(label_ids=[-1]), "the label -1 is out of range"),
        (record(label_ids=[0, 1]), "label_ids has 2 values"),
        (record(label_ids=[0.5]), "label_ids changes between integers and floats"),
        (record(label_ids=None), "it has no .*label_ids"),
        (b"\xff\xff", "it is not a tf.Example"),
    ],
    ids=range(12),
)
def test_a_bad_record_is_named(bad, problem, place, tmp_path):
    file = write(tmp_path / "a", [record()] * (place - 1) + [bad] + [record()] * (3 - place))
    with pytest.raises(InputError, match=f"a, record {place}: {problem}"):
        load(TRAIN, train_dataset_path=file, input_meta_data_path=write_meta(tmp_path))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"train_data_size": 4}, "has 3 examples, but train_data_size in .* is 4"),
        ({"eval_data_size": 2}, "eval_data_size"),
        ({"max_seq_length": 8}, "input_ids has length 6"),
        ({"max_seq_length": None}, "max_seq_length is missing"),
        ({"num_labels": "two"}, 'num_labels is "two"'),
        ({"label_type": "float"}, "has int labels"),
        ({"has_sample_weights": True}, "no feature weight"),
        ({"task_type": "bert_squad"}, "task_type is"),
        ({"format_version": 2}, "newer kjbert"),
        ({"format_version": 1, "labels": ["a"]}, "a list of 2 different names"),
    ],
)
def test_metadata_must_agree(changes, problem, good, tmp_path):
    meta = write_meta(tmp_path, **changes)
    with pytest.raises(InputError, match=problem):
        load(train_dataset_path=good, eval_dataset_path=good, input_meta_data_path=meta)


def test_flags_must_agree(good, tmp_path):
    both = {"train_dataset_path": good, "eval_dataset_path": good}
    with pytest.raises(InputError, match="has length 6, but --max_seq_length is 8"):
        load(**both, max_seq_length=8)
    with pytest.raises(InputError, match="only 5 positions"):
        load(**both, architecture=toy_architecture(max_position_embeddings=5))
    with pytest.raises(InputError, match="--truncation has no effect"):
        load(**both, truncation="head_tail")
    with pytest.raises(InputError, match="--task_name=mnli does not fit"):
        load(**both, task_name="mnli", input_meta_data_path=write_meta(tmp_path))
    with pytest.raises(InputError, match="needs --eval_dataset_path"):
        load(train_dataset_path=good)
    with pytest.raises(InputError, match="all the data as TFRecords"):
        load(train_dataset_path=good, eval_dataset_path=write_rte(tmp_path) / "dev.tsv")
    with pytest.raises(InputError, match="has the label 2"):
        load(
            train_dataset_path=good,
            eval_dataset_path=write(tmp_path / "e", [record(label_ids=[2])]),
        )


def test_label_names(tmp_path):
    file = write(tmp_path / "a", [record(label_ids=[i]) for i in range(3)])

    def names(**flags):
        data = load(EVAL, eval_dataset_path=file, **flags)
        return [data.task.labels[i] for i in data.evals["eval"].labels]

    google, tfds = (
        ["contradiction", "entailment", "neutral"],
        ["entailment", "neutral", "contradiction"],
    )
    trained = SingleLabel(tuple(tfds))
    assert names() == ["0", "1", "2"]
    assert names(task_name="mnli") == google
    assert names(task_name="mnli", trained=trained) == google
    assert names(trained=trained) == tfds
    meta = write_meta(tmp_path, num_labels=3, processor_type="TFDS_glue")
    assert names(task_name="mnli", input_meta_data_path=meta) == tfds
    with pytest.raises(InputError, match="record 3: the label 2 is out of range: the model has 2"):
        names(trained=SingleLabel(("no", "yes")))


def test_test_records_need_no_labels(good, tmp_path):
    trained = SingleLabel(("no", "yes"))
    file = write(tmp_path / "test", [record(label_ids=None)])
    data = load(PREDICT, trained=trained, test_dataset_path=file, eval_dataset_path=good)
    assert (len(data.test), data.task.labels) == (1, trained.labels)
    assert len(load(PREDICT, trained=trained, eval_dataset_path=good).test) == 3
