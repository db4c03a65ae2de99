import ast
import functools
import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from kjbert import bench
from kjbert.benchmark import datasets, environment, harness, peer_jobs, turns
from kjbert.benchmark.peer_jobs import plan_steps
from kjbert.benchmark.suites.files import prediction_figures
from kjbert.benchmark.turns import Contestant, Measurement
from kjbert.config.parse import parse_train
from kjbert.config.settings import DataSettings, JobSettings, TrainingSettings, ValidationSettings
from kjbert.data.glue.tasks import find_task
from kjbert.data.glue.tsv import read_tsv
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor
from kjbert.inference.runners.gathering import gather
from kjbert.kernels.choice import choose_instruction_set
from kjbert.model.spec import TrainedModel
from kjbert.runtime.planning.plan import CorePlan
from kjbert.weights.huggingface import write_huggingface
from tests.benchmark.test_figures import WARM_UP, record_of
from tests.steps import random_examples
from tests.toys import random_weights, toy_architecture, toy_encoder, toy_vocabulary
from tests.weights.reference import toy_model

RTE = find_task("rte")
ROWS = [((f'the "film" {i} was good', f"is {i} red"), i % 2) for i in range(20)]


versions = functools.cache(environment._versions)  # each call starts a process


@pytest.fixture
def flags(tmp_path):
    """A toy model and a toy RTE."""
    arch = toy_architecture()
    model = TrainedModel(arch, random_weights(arch, 2), RTE.task(128, "head"), toy_vocabulary())
    write_huggingface(model, tmp_path / "model")
    for key, split in RTE.splits.items():
        rows = [(texts, None if key == "test" else label) for texts, label in ROWS]
        datasets.write_glue(
            tmp_path / split.file, DataSettings(task_name="rte", data_dir=str(tmp_path)), key, rows
        )
    return [
        *("--task_name=rte", f"--data_dir={tmp_path}", f"--initial_checkpoint={tmp_path}/model"),
        *("--train_batch_size=4", "--turn_seconds=0.05", f"--output={tmp_path}/out/figures.json"),
    ]


@pytest.fixture
def seen(monkeypatch):
    """Runs no contestant: notes what each was told, and gives kjbert twice the peers' speed."""
    seen = {"alone": []}

    def take_turns(programs, turn):
        for program in programs:
            if "kjbert.train" in program.command:
                settings = parse_train(program.command[3:])
                path = settings.data.eval_dataset_path
                rows = path and list(read_tsv(path, RTE, RTE.splits["eval"].layout))
                seen[program.name] = settings, rows, program.environment
                program.progress.parent.mkdir()
                metrics = {
                    "train": {"precision": "int16", "gradients": "exact", "kernels": "native"}
                }
                program.progress.with_name("metrics.json").write_text(json.dumps(metrics))
            elif program.progress:
                job = json.loads(Path(program.command[2]).read_text())
                rows = "train" in job and Path(job["train"]).read_text().splitlines()
                seen[program.name] = job, rows, program.environment
        steps = {p.name: (1 if "kjbert.train" in p.command else 2, 100) for p in programs}
        scores = (1, 13, {"accuracy": 0.75})
        return {name: record_of(*WARM_UP, *[step] * 10, scores) for name, step in steps.items()}

    def run_alone(program):
        seen["alone"].append(program)
        if "kjbert.train" in program.command:
            program.progress.parent.mkdir()

    monkeypatch.setattr(turns, "take_turns", take_turns)
    monkeypatch.setattr(turns, "run_alone", run_alone)
    monkeypatch.setattr(environment, "_versions", versions)
    return seen


def figures_of(tmp_path):
    return json.loads((tmp_path / "out" / "figures.json").read_text())


def test_all_programs_get_the_same_job(flags, seen, tmp_path, capsys):
    bench.main([*flags, "--max_steps=12", f"--peers_python={sys.executable}"])
    settings, _, variables = seen["kjbert"]
    assert settings.training.max_steps == 12
    assert variables["XDG_CACHE_HOME"].startswith(str(Path(settings.output.job_dir).parent))
    assert not Path(settings.output.job_dir).parent.parent.exists()
    for name in ("keras_nlp", "hf_default", "hf_grouped"):
        job, rows, variables = seen[name]
        assert (job["steps"], job["validation_steps"]) == (12, [5, 10, 12])
        assert (job["train_batch_size"], job["lower_case"], job["name"]) == (4, True, name)
        assert [(tuple(row["texts"]), row["label"]) for row in map(json.loads, rows)] == ROWS
        assert variables["HF_HUB_OFFLINE"] == "1" and "XLA_FLAGS" not in variables
    result = figures_of(tmp_path)
    ours = result["programs"]["kjbert"]
    assert (result["baseline"], ours["speed_ratio"], ours["score"]) == ("hf_grouped", 2, 0.75)
    assert ours["command_ratio"] == pytest.approx(36 / 26)
    assert result["matmul_torch_gflops"] == result["matmul_xla_gflops"] > 0
    assert result["versions"]["kjbert"]["jax"] and result["hardware"]["cores"] >= 1
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["real", "tokens", "a", "second", "100", "50", "50", "50"] in lines


@pytest.mark.parametrize(
    ("features", "fastest"),
    [
        ("flags : avx2 f16c avx512f avx512_vnni", "float32"),
        ("flags : avx2 avx512_bf16", "bfloat16"),
        ("flags : amx_bf16 amx_tile", "bfloat16"),
        ("Features : asimd bf16", "bfloat16"),
    ],
)
def test_the_grouped_trainer_gets_its_fastest_precision_and_all_are_named(
    flags, seen, tmp_path, capsys, monkeypatch, features, fastest
):
    monkeypatch.setattr(peer_jobs, "processor_features", lambda: features)
    bench.main([*flags, f"--peers_python={sys.executable}"])
    assert [seen[name][0]["precision"] for name in ("hf_default", "hf_grouped")] == [
        "float32",
        fastest,
    ]
    assert figures_of(tmp_path)["programs"]["hf_grouped"]["precision"] == fastest
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["precision", "int16", "float32", "float32", fastest] in lines
    assert ["kernels", "native", "-", "-", "-"] in lines


def test_variants_need_no_peers_and_warm_their_own_caches(flags, seen, tmp_path):
    bench.main([*flags, "--variant=--num_devices=1 --use_keras_compile_fit", "--cache=warm"])
    (plain, _, plain_variables), (variant, _, variables) = seen["kjbert"], seen["variant_1"]
    assert variant.cores.num_devices == 1 and plain.cores.num_devices == 0
    assert variant.training == replace(plain.training, use_keras_compile_fit=True)
    assert variables["XDG_CACHE_HOME"] != plain_variables["XDG_CACHE_HOME"]
    assert [p.environment for p in seen["alone"][-2:]] == [plain_variables, variables]
    result = figures_of(tmp_path)
    assert result["baseline"] == "kjbert" and "peers" not in result["versions"]


def test_the_job_with_much_validation(flags, seen):
    bench.main([*flags, "--suite=validation"])
    for name, overlap in (("variant_1", False), ("variant_2", True)):
        settings, rows, _ = seen[name]
        assert settings.validation == ValidationSettings(overlap_eval=overlap, num_eval_per_epoch=4)
        assert rows == ROWS * 250


def test_long_texts_reach_kjbert_and_the_peers(flags, seen, monkeypatch):
    monkeypatch.setenv("GLUE_DIR", flags.pop(1).removeprefix("--data_dir="))
    bench.main([*flags, "--suite=long_texts", f"--peers_python={sys.executable}"])
    (settings, ours, _), (job, theirs, _) = seen["kjbert"], seen["hf_grouped"]
    assert settings.data.max_seq_length == job["max_seq_length"] == 512
    assert [list(texts) for texts, _ in ours] == [json.loads(row)["texts"] for row in theirs]
    words = [len(texts[0].split()) for texts, _ in ours]
    assert min(words) < 80 and 320 < max(words) <= 400


def test_the_read_suite_counts_every_row(flags, tmp_path):
    bench.main([*flags, "--suite=read", "--rows=40"])
    result = figures_of(tmp_path)
    small, large = result["programs"].values()
    assert (small["rows"], large["rows"]) == (40, 400)
    assert result["read_ratio"] == pytest.approx(large["read_seconds"] / small["read_seconds"])


@pytest.mark.skipif(choose_instruction_set("auto") is None, reason="needs the native kernels")
def test_the_kernels_suite_times_each_kernel_in_each_precision(flags, tmp_path, capsys):
    bench.main([*flags, "--suite=kernels", "--num_devices=2"])
    rows = figures_of(tmp_path)["kernel_rates"]
    names = [row["kernel"].partition(",")[0] for row in rows]
    assert names == ["dense"] * 3 + ["attention"] * 2 + ["LayerNorm"] * 2 + ["AdamW"]
    assert all(row[precision] > 0 for row in rows for precision in ("float32", "int16", "int8"))
    assert "| attention, backward | Gop/s |" in capsys.readouterr().out


def test_the_onnxruntime_suite_scores_the_same_model_in_every_form(flags, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    bench.main([*flags, "--suite=onnxruntime", "--programs=kjbert"])
    programs = figures_of(tmp_path)["programs"]
    assert list(programs) == ["ort_float32", "ort_int8", "float32", "int16", "int8"]
    assert {own["rows"] for own in programs.values()} == {len(ROWS)}
    assert programs["ort_float32"]["score_change"] == 0
    peer, own = (programs[name] for name in ("ort_int8", "int8"))
    assert own["int8_ratio"] == pytest.approx(own["rows_per_second"] / peer["rows_per_second"])
    assert "one text, median" in capsys.readouterr().out


def test_the_embed_suite_compares_the_vectors_of_each_precision(flags, tmp_path):
    write_huggingface(toy_encoder(), tmp_path / "encoder")
    flags = [*flags, "--suite=embed", "--programs=kjbert", "--rows=30"]
    with pytest.raises(InputError, match="needs a sentence encoder"):
        bench.main(flags)
    bench.main([*flags, f"--initial_checkpoint={tmp_path}/encoder"])
    programs = figures_of(tmp_path)["programs"]
    assert [row["rows"] for row in programs.values()] == [30] * 3
    assert 0.99 < programs["int8"]["lowest_cosine"] < programs["int16"]["lowest_cosine"]


def test_the_fused_graph_is_the_same_function(tmp_path):
    pytest.importorskip("onnxruntime")
    from kjbert.benchmark.suites.onnx_graphs import fused_model
    from kjbert.inference.runners.onnx import onnx_runner

    model, examples = toy_model(), random_examples(9)
    (path := tmp_path / "fused.onnx").write_bytes(fused_model(model).SerializeToString())
    found = gather(model.task, onnx_runner(path, model.task, 1), examples)
    expected = Predictor(model, CorePlan(1, 1, 1)).logits(examples)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_an_endless_peer_may_end_when_only_its_imports_are_tried(tmp_path):
    (tmp_path / "peer.py").write_text("print('imported')")
    command = [sys.executable, str(tmp_path / "peer.py"), "job.json"]
    turns.rehearse_imports(Contestant("peer", command, tmp_path / "log", endless=True))
    assert (tmp_path / "log").read_text() == "imported\n"


def test_prediction_rates_leave_out_the_start_and_share_a_stretch():
    records = {
        "kjbert_short": Measurement(seconds=15, peak_bytes=100, ended=21),
        "kjbert": Measurement(seconds=30, peak_bytes=110, ended=39),
        "hf_pipeline": record_of(*[(1, 1)] * 10, *[(1, 40)] * 10, *[(1, 1)] * 10),
    }
    result = prediction_figures(
        records, {"kjbert_short": 500, "kjbert": 2000}, [0.001, 0.002, 0.009]
    )
    ours = result["programs"]["kjbert"]
    assert (ours["rows_per_second"], ours["speed_ratio"]) == (100, 2.5)
    assert (result["memory_ratio"], result["latency_median_ms"]) == (1.1, 2)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--optimizer=nadam"], "peers do not follow --optimizer"),
        (["--variant=--num_device=1"], "num_devices"),
        (["--variant=--seed='1"], "cannot be split"),
        (["--suite=read", "--cache=warm"], "--cache has no effect"),
        (["--suite=kernels", "--kernels=xla"], "times the native kernels"),
        (["--rows=100"], "--rows has no effect"),
        (["--programs=hf_pipeline"], "no part in --suite=train"),
        (["--programs=none"], "nothing to time"),
        (["--mode=eval"], "jobs that train"),
        (["--data_dir="], "GLUE task in a folder"),
        (["--peers_python=no-such-python"], "is not a program"),
        (["--num_cores=4000"], "may use only"),
        (["--output=."], "cannot be written"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(flags, seen, more, message):
    with pytest.raises(InputError, match=message):
        bench.main([*flags, *more])
    assert seen == {"alone": []}


def test_validation_steps_follow_the_epochs():
    settings = JobSettings(
        training=TrainingSettings(num_train_epochs=1.5, train_batch_size=10),
        validation=ValidationSettings(num_eval_per_epoch=2),
    )
    assert plan_steps(settings, 75) == (12, [4, 8, 12])


def test_the_peers_are_installed_once_and_again_after_a_failure(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls = []

    def install(folder):
        env = folder / "env"
        calls.append(env)
        (env / "bin").mkdir(parents=True, exist_ok=True)
        (env / "bin" / "python").touch()
        if len(calls) == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(environment, "_install_peers", install)
    with pytest.raises(KeyboardInterrupt):
        environment.peers_python(None)
    assert environment.peers_python(None) == environment.peers_python(None)
    assert len(calls) == 2


def test_the_peers_import_nothing_from_kjbert():
    nodes = [
        n for f in harness.PEERS_FOLDER.glob("*.py") for n in ast.walk(ast.parse(f.read_text()))
    ]
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    ]
    assert "transformers" in modules and not any(m.startswith("kjbert") for m in modules)
