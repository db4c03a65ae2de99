import importlib.util
import json
import subprocess
import sys

import pytest

from kjbert import prepare
from kjbert.data.tfrecord.file import read_records
from kjbert.data.tfrecord.tf_example import decode_example
from kjbert.errors import InputError
from tests.bucket import emulated_bucket
from tests.data.jobs import assert_same, load, write_lines, write_rte
from tests.toys import toy_vocabulary

# Model Garden's feature spec for classifiers, with TensorFlow's own reader.
READ_WITH_TENSORFLOW = """
import json, sys
sys.modules.update(jax=None, keras=None)  # or TensorFlow spends seconds on them
import tensorflow as tf
spec = {k: tf.io.FixedLenFeature([8], tf.int64) for k in ("input_ids", "input_mask", "segment_ids")}
spec["label_ids"] = tf.io.FixedLenFeature([], tf.int64)
spec["is_real_example"] = tf.io.FixedLenFeature([], tf.int64)
spec["weight"] = tf.io.FixedLenFeature([], tf.float32)
records = tf.data.TFRecordDataset(sys.argv[1:])
rows = [tf.io.parse_single_example(record, spec) for record in records]
print(json.dumps([{key: value.numpy().tolist() for key, value in row.items()} for row in rows]))
"""


@pytest.fixture
def run(tmp_path):
    """Prepares with the toy vocabulary, and returns the flags that read the result."""
    vocab, out = write_lines(tmp_path / "vocab.txt", toy_vocabulary().tokens), tmp_path / "out"

    def run(*flags):
        prepare.main([f"--vocab_file={vocab}", f"--output_dir={out}", *flags])
        return {
            "train_dataset_path": out / "train.tf_record",
            "eval_dataset_path": out / "eval.tf_record",
            "input_meta_data_path": out / "meta_data",
        }

    return run


def features(path):
    return [decode_example(record) for record in read_records(str(path))]


def test_gives_the_features_that_googles_tools_wrote(shared_data, tmp_path):
    garden = shared_data / "garden"
    for task in ("MRPC", "RTE"):
        flags = [f"--task_name={task}", f"--data_dir={shared_data / 'glue'}"]
        prepare.main(
            [*flags, f"--vocab_file={garden}/vocab.txt", f"--output_dir={tmp_path / task}"]
        )
    mrpc = shared_data / "tfrecord" / "mrpc_eval.tf_record"
    assert features(tmp_path / "MRPC/eval.tf_record") == features(mrpc)
    assert features(tmp_path / "RTE/train.tf_record") == features(garden / "rte_train.tf_record")
    assert features(tmp_path / "RTE/eval.tf_record") == features(garden / "rte_eval.tf_record")
    written = json.loads((tmp_path / "RTE/meta_data").read_text())
    assert json.loads((garden / "rte_meta_data").read_text()).items() <= written.items()


def test_records_read_back_as_the_text_does(run, tmp_path):
    write_rte(tmp_path)
    flags = ("--task_name=rte", f"--data_dir={tmp_path}", "--max_seq_length=9")
    found = load(**run(*flags, "--truncation=head_tail"))
    expected = load(task_name="rte", data_dir=tmp_path, max_seq_length=9, truncation="head_tail")
    assert found.task == expected.task
    assert_same(found.train, expected.train)
    assert_same(found.evals["eval"], expected.evals["eval"])


def test_a_table_of_scores(run, tmp_path):
    table = write_lines(tmp_path / "rows.csv", ["text,score", "good,0.25", "bad,1.5", "red,3.75"])
    data = load(**run(f"--train_dataset_path={table}", f"--eval_dataset_path={table}"))
    assert (data.task.problem_type, data.train.labels.tolist()) == ("regression", [0.25, 1.5, 3.75])


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="needs TensorFlow")
def test_tensorflow_reads_the_records(run, tmp_path):
    table = write_lines(tmp_path / "rows.csv", ["text,label", "good film,yes", "bad,no"])
    files = run(
        *(f"--train_dataset_path={table}", f"--eval_dataset_path={table}"),
        *("--max_seq_length=8", "--class_weights=yes=3"),
    )
    paths = [files["train_dataset_path"], files["eval_dataset_path"]]
    done = subprocess.run(
        [sys.executable, "-c", READ_WITH_TENSORFLOW, *paths],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads(done.stdout)
    assert rows[0]["input_ids"] == [2, 5, 15, 3, 0, 0, 0, 0]
    assert rows[0]["input_mask"] == [1, 1, 1, 1, 0, 0, 0, 0]
    assert [(row["label_ids"], row["weight"]) for row in rows] == [(1, 3), (0, 1), (1, 1), (0, 1)]
    assert load(**files).task.labels == ("no", "yes")


def test_nothing_is_replaced_unasked(run, tmp_path):
    flags = ("--task_name=rte", f"--data_dir={write_rte(tmp_path)}")
    files = run(*flags, f"--test_dataset_path={tmp_path}/test.tsv")
    assert len(features(tmp_path / "out" / "test.tf_record")) == 1
    with pytest.raises(InputError, match="pass --overwrite"):
        run(*flags, "--max_seq_length=8")
    assert load(**files).task.max_seq_length == 128
    assert load(**run(*flags, "--max_seq_length=8", "--overwrite")).task.max_seq_length == 8
    assert not (tmp_path / "out" / "test.tf_record").exists()


def test_refuses_what_records_cannot_hold(run, tmp_path):
    table = write_lines(tmp_path / "rows.csv", ["text,label", "good,a|b", "bad,b"])
    with pytest.raises(InputError, match="multi-label data cannot be written"):
        run(f"--train_dataset_path={table}", f"--eval_dataset_path={table}", "--label_separator=|")
    with pytest.raises(InputError, match="Give --vocab_file"):
        prepare.main([f"--train_dataset_path={table}", f"--output_dir={tmp_path}/other"])


def test_writes_to_a_bucket_and_reads_from_it(tmp_path):
    vocab = write_lines(tmp_path / "vocab.txt", toy_vocabulary().tokens)
    flags = ["--task_name=rte", f"--data_dir={write_rte(tmp_path)}", f"--vocab_file={vocab}"]
    with emulated_bucket() as bucket:
        prepare.main([*flags, f"--output_dir={bucket.url}/rte"])
        found = load(
            train_dataset_path=f"{bucket.url}/rte/train*",
            eval_dataset_path=f"{bucket.url}/rte/eval.tf_record",
            input_meta_data_path=f"{bucket.url}/rte/meta_data",
        )
    assert_same(found.train, load(task_name="rte", data_dir=tmp_path).train)
