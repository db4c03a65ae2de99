from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kjbert.config.foreign import FOREIGN_FLAGS
from kjbert.config.parse import parse_train
from kjbert.config.render import flag_values, render_flags
from kjbert.config.table import SECTION_OF, TRAIN_FLAGS
from kjbert.config.usage import reference

JOB = ["--job-dir=/out", "--initial_checkpoint=org/bert", "--train_dataset_path=gs://b/t*"]


def reread(job, folder):
    (folder / "run.flags").write_text(render_flags(job), encoding="utf-8")
    return parse_train([f"--flagfile={folder}/run.flags"])


@pytest.mark.parametrize(
    "words",
    [
        "",
        "--do_train",
        "--do_train --do_predict",
        "--mode=export_only --export_formats=none",
        "--test_dataset_path=/t",
        "--test_dataset_path=/t --nodo_predict",
        "--optimizer=nadam --learning_rate=1.23456789012e-7 --nooverlap_eval --nodo_lower_case",
        "--num_devices=3 --per_device_batch_size=5 --export_formats=onnx,saved_model",
        '--text_columns="a,b",c',
        "--doc_stride=64 --noversion_2_with_negative",
    ],
)
def test_round_trip(tmp_path, words):
    job = parse_train([*JOB, *words.split()])
    assert reread(job, tmp_path) == job


@settings(derandomize=True, deadline=None, database=None, max_examples=50)
@given(st.text(st.characters(exclude_characters="\0"), min_size=1))
@example(' "a" # b \\')
@example("${FLAGFILE_DIR}")
@example("a\n--seed=1")
@example("\udcff")
def test_any_text_survives(tmp_path_factory, text):
    job = parse_train([*JOB, f"--label_separator={text}"])
    assert reread(job, tmp_path_factory.getbasetemp()).data.label_separator == text


def test_a_run_repeats_from_another_folder(tmp_path, monkeypatch):
    here = tmp_path.resolve() / "it's #1 [x]"
    here.mkdir()
    (here / "model.ckpt.index").touch()
    monkeypatch.chdir(here)
    words = ["--job-dir=out", "--init_checkpoint=model.ckpt", "--train_data_path=a,b*"]
    again = reread(parse_train(words), tmp_path)
    assert again.output.job_dir == f"{here}/out"
    assert again.model.initial_checkpoint == f"{here}/model.ckpt"
    assert again.data.train_dataset_path == f"{here}/a,{here.parent}/it's #1 [[]x]/b*"


def test_a_later_glue_dir_does_not_change_the_run(tmp_path, monkeypatch):
    job = parse_train(["--flagfile=rte.flags"])
    monkeypatch.setenv("GLUE_DIR", "/glue")
    assert reread(job, tmp_path).data == job.data


def test_automatic_cores_and_overwrite_are_left_out():
    job = parse_train([*JOB, "--overwrite"])
    values = flag_values(replace(job, cores=replace(job.cores, num_cores=2)))
    assert values["num_cores"] == "2"
    assert not {"overwrite", "num_devices", "intra_op_parallelism_threads"} & set(values)


def test_every_declared_flag_has_a_known_topic():
    assert set(SECTION_OF) <= set(TRAIN_FLAGS)


def test_the_reference_is_in_step():
    page = (Path(__file__).parents[2] / "docs" / "flags.md").read_text(encoding="utf-8")
    assert page.endswith(reference()), "run: python -m kjbert.config.usage docs/flags.md"


def test_the_migration_page_names_every_foreign_flag():
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text(encoding="utf-8")
    aliases = [alias for flag in TRAIN_FLAGS.values() for alias in flag.aliases]
    ours = {"inter_op_parallelism_threads"}
    assert [name for name in {*FOREIGN_FLAGS, *aliases} - ours if f"`{name}`" not in page] == []
