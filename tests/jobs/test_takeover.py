"""Jobs of AI Platform's built-in BERT, on the files that Model Garden wrote."""

import json
import shutil
import types

import numpy as np
import pytest

from kjbert.data.tfrecord.file import read_records
from kjbert.data.tfrecord.tf_example import decode_examples
from kjbert.storage import paths
from tests.bucket import emulated_bucket
from tests.commands import losses, metrics, said_here, scores, train, train_here, weights
from tests.jobs.outputs import needs_tensorflow, predictions, python, softmax, train_after
from tests.weights import tensorflow_side

pytestmark = needs_tensorflow

# AI Platform has no argument for it.
TWO_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
STEPS = 78
SETTINGS = [
    "--mode=train_and_eval",
    "--num_train_epochs=1",
    "--train_batch_size=32",
    "--eval_batch_size=32",
    "--learning_rate=1e-3",
    "--steps_per_loop=30",
    "--precision=float32",
]
SAYS_WHO_STEPS = """
import traceback
from kjbert.training.steps.native import NativeStep
step = NativeStep.__call__
def watched(*arguments):
    print(any(f.name == "fit" and "/keras/" in f.filename for f in traceback.extract_stack()))
    return step(*arguments)
NativeStep.__call__ = watched
"""
READS_EVENTS = """
import glob, json, sys
sys.modules.update(jax=None, keras=None)  # or TensorFlow spends seconds on them
from tensorflow.python.summary.summary_iterator import summary_iterator
events = [e for file in glob.glob(sys.argv[1] + "/*/events.*") for e in summary_iterator(file)]
print(json.dumps([[e.step, v.tag, v.simple_value] for e in events for v in e.summary.value]))
"""


def arguments(folder):
    return [
        f"--train_dataset_path={folder}/rte_train.tf_record",
        f"--eval_dataset_path={folder}/rte_eval.tf_record",
        f"--input_meta_data_path={folder}/rte_meta_data",
        f"--bert_config_file={folder}/bert_config.json",
        f"--initial_checkpoint={folder}/encoder/bert_model.ckpt",
        *SETTINGS,
    ]


def first_rows(file, count=16):
    features = decode_examples(list(read_records(str(file)))[:count])
    names = ("input_ids", "input_mask", "segment_ids")
    return [features[name].values.reshape(count, -1).tolist() for name in names]


@pytest.fixture(scope="module")
def garden(shared_data):
    return shared_data / "garden"


@pytest.fixture(scope="module")
def jobs(garden, tmp_path_factory):
    """Both loops, from disk and from a bucket. `scale_loss` is on in the bucket."""
    root = tmp_path_factory.mktemp("takeover")
    train(root / "custom", *arguments(garden), "--scale_loss=False", env=TWO_DEVICES)
    fit = ["--use_keras_compile_fit=True"]
    watched = train_after(SAYS_WHO_STEPS, root / "fit", *arguments(garden), *fit, env=TWO_DEVICES)
    with emulated_bucket() as bucket:
        flags = [*arguments(bucket.upload(garden, "in")), "--scale_loss=True"]
        for name, loop in (("bucket_custom", []), ("bucket_fit", fit)):
            train_here(f"{bucket.url}/{name}", *flags, *loop, "--num_devices=2")
            shutil.copytree(paths.local(f"{bucket.url}/{name}"), root / name)
    names = ("custom", "fit", "bucket_custom", "bucket_fit")
    return types.SimpleNamespace(**{n: root / n for n in names}, in_fit=watched.stdout.split())


@pytest.fixture(scope="module")
def classifier(garden, shared_data, tmp_path_factory):
    """Model Garden's fine-tuned model, scored and then exported in one job directory."""
    job = tmp_path_factory.mktemp("classifier")
    model = [
        f"--init_checkpoint={garden}/classifier/ckpt-10",
        f"--bert_config_file={garden}/bert_config.json",
    ]
    records = shared_data / "tfrecord" / "mrpc_eval.tf_record"
    train_here(job, "--mode=predict", *model, f"--eval_data_path={records}")
    assert "Exporting the given model" in said_here(job, "--mode=export_only", *model)
    logits = np.array(json.loads((garden / "expected.json").read_text())["logits"])
    return types.SimpleNamespace(job=job, records=records, logits=logits)


@pytest.fixture(scope="module")
def served(jobs, classifier, garden):
    trained = [jobs.custom, jobs.fit, jobs.bucket_custom, jobs.bucket_fit]
    models = [(str(job / "model"), [first_rows(garden / "rte_eval.tf_record")]) for job in trained]
    models.append((str(classifier.job / "model"), [first_rows(classifier.records)]))
    return tensorflow_side.ask(tensorflow_side.serve, models=models)


def test_tensorflow_serves_each_model_with_the_signature(served, jobs, garden):
    recorded = json.loads((garden / "savedmodel_signature.json").read_text())["export_only"]
    for answer in served:
        for key in ("signatures", "inputs", "outputs"):
            assert answer[key] == recorded[key]
    train_here(jobs.custom, *arguments(garden), "--mode=predict")
    own = predictions(jobs.custom)
    assert own.shape == (277, 2)
    for answer in served[:4]:
        np.testing.assert_allclose(softmax(answer["logits"][0]), own[:16], atol=1e-5, rtol=0)


def test_the_loops_and_scale_loss_agree_on_two_devices(jobs):
    assert jobs.in_fit == ["True"] * STEPS
    expected = weights(jobs.custom)
    for job in (jobs.fit, jobs.bucket_custom, jobs.bucket_fit):
        assert metrics(job)["cores"]["devices"] == 2
        assert scores(job) == pytest.approx(scores(jobs.custom), abs=1e-5)
        np.testing.assert_allclose(losses(job), losses(jobs.custom), atol=1e-5, rtol=0)
        for name, array in weights(job).items():
            np.testing.assert_allclose(array, expected[name], atol=1e-5, rtol=0, err_msg=name)


def test_records_and_tsv_give_the_same_losses(jobs, garden, shared_data, tmp_path):
    text = ["--task_name=rte", f"--data_dir={shared_data}/glue", "--export_formats=none"]
    train_here(tmp_path, *arguments(garden)[3:], *text, "--num_devices=2")
    assert len(losses(tmp_path)) == STEPS
    assert losses(tmp_path) == losses(jobs.custom)
    assert scores(tmp_path) == scores(jobs.custom)


def test_both_loops_write_googles_summaries(jobs):
    for job in (jobs.custom, jobs.bucket_fit):
        found, last_loop = scores(job), np.mean(losses(job)[60:])
        summary = json.loads((job / "summaries/training_summary.txt").read_text())
        assert 0.3 < summary.pop("last_train_metrics") < 0.7
        assert summary == {
            "total_training_steps": STEPS,
            "train_loss": pytest.approx(last_loop),
            "eval_metrics": found["accuracy"],
        }
        lines = (job / "eval_results.txt").read_text().splitlines()
        assert lines == sorted(lines)
        wanted = {"eval_accuracy": found["accuracy"], "eval_loss": found["loss"]}
        wanted |= {"global_step": STEPS, "loss": found["loss"]}
        assert {f"{name} = {value}" for name, value in wanted.items()} <= set(lines)

    events = json.loads(python(READS_EVENTS, job / "summaries").stdout)
    for start, end in ((0, 30), (30, 60), (60, STEPS)):
        assert [end, "loss", pytest.approx(np.mean(losses(job)[start:end]))] in events
    assert [STEPS, "accuracy", pytest.approx(found["accuracy"])] in events


def test_the_classifier_gives_model_gardens_logits(classifier, served):
    found = predictions(classifier.job)
    assert len(found) == 408
    np.testing.assert_allclose(found[:16], softmax(classifier.logits), atol=1e-6, rtol=0)
    np.testing.assert_allclose(served[-1]["logits"][0], classifier.logits, atol=1e-6, rtol=0)


def test_a_model_dir_of_model_garden_gives_its_latest_checkpoint(classifier, garden, tmp_path):
    job = shutil.copytree(garden / "classifier", tmp_path / "job", copy_function=shutil.copyfile)
    job.chmod(0o755)
    (job / "summaries").mkdir()
    (job / "summaries/training_summary.txt").write_text("theirs")
    config = f"--bert_config_file={garden}/bert_config.json"
    encoder = f"--init_checkpoint={garden}/encoder"
    train_here(job, "--mode=predict", config, encoder, f"--eval_data_path={classifier.records}")
    train_here(job, "--mode=export_only", config, "--export_formats=none")
    np.testing.assert_array_equal(predictions(job), predictions(classifier.job))
    np.testing.assert_equal(weights(job), weights(classifier.job))
    assert (job / "summaries/training_summary.txt").read_text() == "theirs"
