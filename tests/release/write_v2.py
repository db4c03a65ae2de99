"""Wrote v2/: toy jobs of the second release, and what that release made of them.

    python -m tests.release.write_v2

Like write.py, it runs the release's own code, from git. It needs a processor on which
`--precision=auto` chooses int16. The jobs start from v1/pretrained, which is not stored again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release.write import HERE, TEXTS, anonymize

RELEASE = "eb57996"

# A low rate, so that rounding is not amplified. The model's dropout is 0.1.
COMMON = ["--train_batch_size=16", "--num_train_epochs=2", "--keep_checkpoints=1"]
TRAIN = [*COMMON, "--learning_rate=1e-3", "--num_devices=2", "--precision=float32"]
LONGER = ["--num_train_epochs=5", "--learning_rate=1e-2"]  # with less, a tagger finds nothing
PRETRAINED = "--initial_checkpoint=pretrained"
FINISHED = {
    "classic": [PRETRAINED, "--data_dir=task", "--task_name=sst2", *TRAIN],
    "auto": [PRETRAINED, "--train_dataset_path=colours.csv", *TRAIN],
    "multi_label": [PRETRAINED, "--train_dataset_path=tags.jsonl", *TRAIN, "--train_batch_size=48"],
    "tagger": [PRETRAINED, "--train_dataset_path=words.conll", *TRAIN, *LONGER],
}
STOPPED = {
    **{f"stopped_{name}": flags for name, flags in FINISHED.items()},
    "stopped_int16": [*FINISHED["auto"], "--precision=auto"],
    # Its file lacks one of the classes of the job that it starts from.
    "stopped_further": ["--initial_checkpoint=auto", "--train_dataset_path=fewer.csv", *TRAIN],
}
SWEEP = [PRETRAINED, "--train_dataset_path=colours.csv", *COMMON, "--precision=float32"]
SWEEP += ["--sweep=learning_rate=2e-4,4e-4,6e-4", "--num_cores=1"]

# As sitecustomize.py, it reaches a sweep's trials too. It sends SIGTERM after the 9th step.
STOPPER = """
import os, signal, sys, time
if "kjbert.train" in sys.orig_argv and os.environ.get("STOP_WITH") in sys.orig_argv:
    from kjbert.training.history import History
    real = History.add_step
    def add_step(history, record):
        real(history, record)
        if record.step == 9:
            os.kill(os.getppid() if "--overwrite" in sys.orig_argv else os.getpid(), signal.SIGTERM)
            time.sleep(2)
    History.add_step = add_step
"""


def write_data(out):
    from tests.jobs.tables import labelled_rows, write_table
    from tests.tasks.toys import conll, sentences

    def bare(rows):
        return [{"text": row["text"], "label": row["label"]} for row in rows]

    write_table(out / "colours.csv", bare(labelled_rows("single_label", 120, 0)))
    fewer = [row for row in labelled_rows("single_label", 170, 1) if row["label"] != "red"]
    write_table(out / "fewer.csv", bare(fewer))
    # Thresholds are tuned only where a tenth of the training rows is 30 or more.
    write_table(out / "tags.jsonl", bare(labelled_rows("multi_label", 400, 0)))
    (out / "words.conll").write_text(conll(sentences(120)))


def write(out):
    """In the working directory, with the release's `kjbert` and `tests` first on the path."""
    import kjbert
    from tests import commands

    unbroken, expected = out.parent / "unbroken", {}

    def outcome(job):
        found = commands.metrics(job)
        return {
            "losses": commands.losses(job),
            "eval": {name: v for name, v in found["eval"].items() if name != "per_class"},
            "exported_step": found["exported_step"],
            "precision": found["train"]["precision"],
            "thresholds": found["recipe"].get("thresholds"),
        }

    def keep(job, flags):
        texts = [*TEXTS[:3], "blue was blue", "green film red"]
        predictions = kjbert.load(job).predict(texts)
        return {"flags": flags, **outcome(job), "texts": texts, "predictions": predictions}

    for name, flags in FINISHED.items():
        commands.train(name, *flags)
        expected[name] = expected[f"stopped_{name}"] = keep(out / name, flags)
    for name, flags in STOPPED.items():
        if name not in expected:
            commands.train(unbroken / name, *flags)
            expected[name] = keep(unbroken / name, flags)
        commands.train(name, *flags, status=143, env={"STOP_WITH": flags[0]})
    assert expected["stopped_int16"]["precision"] == "int16"
    assert expected["multi_label"]["thresholds"]
    assert any(line["entities"] for line in expected["tagger"]["predictions"])

    commands.run("sweep", *SWEEP, f"--job-dir={unbroken / 'sweep'}")
    trials = {job.name: outcome(job) for job in sorted((unbroken / "sweep/trials").iterdir())}
    expected["sweep"] = {"flags": SWEEP, "trials": trials}
    second = {"STOP_WITH": "--learning_rate=0.0004"}
    commands.run("sweep", *SWEEP, "--job-dir=sweep", status=143, env=second)
    lines = (f"{json.dumps(name)}: {json.dumps(values)}" for name, values in expected.items())
    (out / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def prune(out):
    """Files that kjbert does not read again, and those that v1/ has."""
    for pattern in ("report.html", "suspects.csv", "*.svg"):
        for path in list(out.rglob(pattern)):
            path.unlink()
    folders = [out / name / "checkpoints" for name in FINISHED]
    folders += [*out.glob("sweep/trials/*/model"), *out.rglob("summaries")]
    for path in [*folders, out / "pretrained", out / "task"]:
        shutil.rmtree(path)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        code, out = Path(temporary).resolve() / "code", Path(temporary).resolve() / "v2"
        code.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent.parent)
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        build = [sys.executable, "-P", "kjbert/kernels/build.py", "avx2"]
        subprocess.run(build, cwd=code, check=True)
        (code / "sitecustomize.py").write_text(STOPPER)
        for name in ("pretrained", "task"):
            shutil.copytree(HERE / "v1" / name, out / name)
        del sys.modules["tests"]  # so that the release's own is imported
        sys.path.insert(0, str(code))
        os.chdir(out)
        write_data(out)
        write(out)
        prune(out)
        anonymize(out)
        shutil.copytree(out, HERE / "v2")


if __name__ == "__main__":
    main()
