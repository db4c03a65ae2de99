"""Wrote v1/: toy jobs of the first release, and what that release made of them.

    python tests/release/write.py

It runs the release's own code, from git, and needs that release's dependencies. The stored files
stand for users' directories, so they are not written again to make a test pass.
"""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RELEASE = "4d08b5f"
HERE = Path(__file__).resolve().parent

# 14 steps at a low rate, so that rounding is not amplified. The model's dropout is 0.1.
COMMON = [
    *("--initial_checkpoint=pretrained", "--data_dir=task", "--task_name=sst2"),
    *("--train_batch_size=16", "--num_train_epochs=2", "--keep_checkpoints=1"),
]
TRAIN = [*COMMON, "--learning_rate=1e-3", "--num_devices=2"]
STOPPED = {
    "halfway": [*TRAIN, "--best_metric=accuracy", "--num_eval_per_epoch=2"],
    "frozen": [*TRAIN, "--freeze_layers=1"],
    "nadam": [*TRAIN, "--optimizer=nadam"],
    "nopack": [*TRAIN, "--nopack"],
}
SWEEP = [*COMMON, "--sweep=learning_rate=2e-4,4e-4,6e-4,8e-4", "--num_cores=1"]
TEXTS = ["the film was good", "bad", "red green blue is awful, the film is great", ""]

# As sitecustomize.py, it reaches a sweep's trials too. It sends SIGTERM in the 10th step.
STOPPER = """
import itertools, os, signal, sys, time
if "kjbert.train" in sys.orig_argv and os.environ.get("STOP_WITH") in sys.orig_argv:
    from kjbert.training.step import TrainStep
    real, calls = TrainStep.__call__, itertools.count(1)
    def step(*arguments, **options):
        if next(calls) == 10:
            os.kill(os.getppid() if "--overwrite" in sys.orig_argv else os.getpid(), signal.SIGTERM)
            time.sleep(2)
        return real(*arguments, **options)
    TrainStep.__call__ = step
"""


def write(out):
    """In the working directory, with the release's `kjbert` and `tests` first on the path."""
    from kjbert.spec import Task, TrainedModel

    import kjbert
    from kjbert.weights.preset import write_preset
    from tests import commands, toys

    arch, task = toys.toy_architecture(num_hidden_layers=2), Task("single_label", tuple("abcdefg"))
    model = TrainedModel(arch, toys.random_weights(arch, 7), task, toys.toy_vocabulary())
    write_preset(model, out / "pretrained")
    commands.write_toy_task(out / "task")
    unbroken, expected = out.parent / "unbroken", out / "expected"
    expected.mkdir()

    def outcome(job):
        return {
            "losses": commands.losses(job),
            "validations": commands.validations(job),
            "eval": commands.metrics(job)["eval"],
            "exported_step": commands.metrics(job)["exported_step"],
        }

    def keep(name, job, flags):
        np.savez(expected / f"{name}.npz", **commands.weights(job))
        predictions = kjbert.load(job).predict(TEXTS)
        store(name, {"flags": flags, **outcome(job), "texts": TEXTS, "predictions": predictions})

    def store(name, values):
        (expected / f"{name}.json").write_text(json.dumps(values, indent=1) + "\n")

    commands.train("finished", *TRAIN)
    keep("finished", out / "finished", TRAIN)
    for name, flags in STOPPED.items():
        commands.train(unbroken / name, *flags)
        keep(name, unbroken / name, flags)
        commands.train(name, *flags, status=143, env={"STOP_WITH": flags[0]})

    commands.run("sweep", *SWEEP, f"--job-dir={unbroken / 'sweep'}")
    trials = {job.name: outcome(job) for job in sorted((unbroken / "sweep/trials").iterdir())}
    store("sweep", {"flags": SWEEP, "trials": trials})
    third = {"STOP_WITH": "--learning_rate=0.0006"}
    commands.run("sweep", *SWEEP, "--job-dir=sweep", status=143, env=third)


def anonymize(out):
    """Files count by their content, so the paths in the records may be any."""
    host = re.escape(socket.gethostname())
    for path in filter(Path.is_file, out.rglob("*")):
        content = path.read_bytes()
        if path.suffix not in (".safetensors", ".h5", ".npz") and "tfevents" not in path.name:
            text = content.decode().replace(str(out), "/release")
            path.write_text(re.sub(rf"\b{host}\b", "host", text))
        assert os.fsencode(out.parent) not in path.read_bytes(), path


def prune(out):
    """Large files that kjbert does not read again."""
    for path in list(out.rglob("report.html")):
        path.unlink()
    for path in [out / "finished/checkpoints", *out.glob("sweep/trials/*/model")]:
        shutil.rmtree(path)


def main():
    with tempfile.TemporaryDirectory() as temporary:
        code, out = Path(temporary).resolve() / "code", Path(temporary).resolve() / "v1"
        code.mkdir()
        out.mkdir()
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=HERE.parent.parent)
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        (code / "sitecustomize.py").write_text(STOPPER)
        sys.path.insert(0, str(code))
        os.chdir(out)
        write(out)
        prune(out)
        anonymize(out)
        shutil.copytree(out, HERE / "v1")


if __name__ == "__main__":
    main()
