import dataclasses
import logging

import pytest

from kjbert.config.settings import DataSettings, Stages
from kjbert.data.load import load_job_data
from kjbert.errors import InputError
from kjbert.tasks import Regression, SingleLabel
from tests.data.jobs import EVAL, PREDICT, TRAIN, assert_same, load, write_lines, write_rte
from tests.toys import toy_architecture

RTE_MODEL = SingleLabel(("entailment", "not_entailment"), name="rte", num_texts=2)


@pytest.fixture
def rte(tmp_path):
    return {"task_name": "rte", "data_dir": write_rte(tmp_path)}


def test_reads_only_what_the_stages_need(rte, tmp_path):
    (tmp_path / "train.tsv").unlink()
    data = load(EVAL, **rte)
    assert (data.train, len(data.evals["eval"]), data.test) == (None, 2, None)
    data = load(PREDICT, **rte)
    assert (data.train, data.evals, len(data.test)) == (None, {}, 1)


def test_what_is_predicted(rte, tmp_path):
    dev = tmp_path / "dev.tsv"
    assert len(load(PREDICT, **rte, test_dataset_path=tmp_path / "train.tsv").test) == 3
    assert len(load(PREDICT, **rte, eval_dataset_path=dev).test) == 1
    assert len(load(PREDICT, task_name="rte", eval_dataset_path=dev).test) == 2
    (tmp_path / "test.tsv").unlink()
    test = load(PREDICT, **rte).test
    assert (len(test), test.labels) == (2, None)


def test_logs_rows_labels_and_truncation(rte, caplog):
    with caplog.at_level(logging.INFO, "kjbert"):
        load(TRAIN, **rte, max_seq_length=9)
    assert "Read 3 examples" in caplog.text
    assert "2 (66.7%) cut to 9 tokens" in caplog.text
    assert "entailment (1), not_entailment (2)" in caplog.text


def test_scoring_follows_the_trained_task(rte):
    trained = dataclasses.replace(
        RTE_MODEL, labels=("NOT_ENTAILMENT", "ENTAILMENT"), max_seq_length=9, truncation="head_tail"
    )
    data = load(EVAL, trained=trained, **rte)
    assert data.task.labels == trained.labels
    assert data.evals["eval"].labels.tolist() == [1, 0]
    expected = load(EVAL, **rte, max_seq_length=9, truncation="head_tail").evals["eval"]
    assert data.evals["eval"].token_ids.tolist() == expected.token_ids.tolist()
    assert load(EVAL, trained=trained, **rte, max_seq_length=20).task.max_seq_length == 20
    assert load(trained=trained, **rte).task.max_seq_length == 128


def test_a_head_without_names_is_read_in_order(rte):
    data = load(EVAL, trained=SingleLabel(("LABEL_0", "LABEL_1")), **rte)
    assert data.task.labels == RTE_MODEL.labels


@pytest.mark.parametrize(
    "trained",
    [
        dataclasses.replace(RTE_MODEL, labels=("spam", "ham")),
        dataclasses.replace(RTE_MODEL, labels=("0", "1", "2")),
        dataclasses.replace(RTE_MODEL, num_texts=1),
        Regression(name="rte", num_texts=2),
    ],
)
def test_another_task_can_be_trained_but_not_scored(trained, rte):
    with pytest.raises(InputError, match="The model was trained"):
        load(EVAL, trained=trained, **rte)
    assert load(trained=trained, **rte).task.labels == RTE_MODEL.labels


def test_data_must_fit_the_architecture(rte):
    with pytest.raises(InputError, match="--max_seq_length=129 is above the 128 positions"):
        load(**rte, max_seq_length=129)
    with pytest.raises(InputError, match="knows only 20 tokens"):
        load(**rte, architecture=toy_architecture(vocab_size=20))
    with pytest.raises(InputError, match="type_vocab_size 1"):
        load(**rte, architecture=toy_architecture(type_vocab_size=1))
    short = load(**rte, architecture=toy_architecture(max_position_embeddings=8))
    assert short.task.max_seq_length == short.train.lengths.max() == 8


def test_text_needs_a_vocabulary(tmp_path):
    settings = DataSettings(task_name="rte", data_dir=str(write_rte(tmp_path)))
    with pytest.raises(InputError, match="Give --vocab_file"):
        load_job_data(
            settings,
            Stages(),
            architecture=toy_architecture(),
            vocabulary=None,
            trained_task=None,
            seed=0,
        )


@pytest.mark.parametrize(
    "flags",
    [
        {"text_columns": ("a",)},
        {"label_column": "b"},
        {"validation_fraction": 0.3},
        {"input_meta_data_path": "meta_data"},
        {"problem_type": "regression"},
    ],
)
def test_flags_that_would_be_ignored_are_refused(flags, rte):
    with pytest.raises(InputError, match=f"--{next(iter(flags))}"):
        load(**rte, **flags)


def test_missing_data_is_named(tmp_path):
    with pytest.raises(InputError, match="There is no data"):
        load()
    with pytest.raises(InputError, match=r"--train_dataset_path: there is no file .*absent"):
        load(train_dataset_path=tmp_path / "absent.csv")


def test_class_weights_apply_to_training_only(rte):
    data = load(**rte, class_weights="balanced")
    assert data.train.weights.tolist() == [1.5, 0.75, 0.75]
    assert data.evals["eval"].weights is None


def test_a_table_gives_the_examples_of_the_same_glue_file(tmp_path):
    rows = ["sentence,label", "the film is good,1", "the film is bad,0", "awful,0"]
    table = write_lines(tmp_path / "rows.csv", rows)
    write_lines(tmp_path / "train.tsv", [row.replace(",", "\t") for row in rows])
    expected = load(TRAIN, task_name="sst2", data_dir=tmp_path).train
    assert_same(load(train_dataset_path=table, eval_dataset_path=table).train, expected)
