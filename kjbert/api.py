"""The Python API. `kjbert` exports these names, and nothing else in the package is public."""

import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from kjbert.config.parse import settings_from_values
from kjbert.config.settings import CoreSettings
from kjbert.data.given_texts import text_rows
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor


def fine_tune(**flags: Any) -> dict[str, Any]:
    """Run what `kjbert train` runs with these flags, and return the content of metrics.json.

    >>> metrics = kjbert.fine_tune(flagfile="quickstart.flags", job_dir="out")
    >>> metrics["eval"]["accuracy"]
    """
    settings = settings_from_values(flags)
    from kjbert.jobs.run import run_job

    return run_job(settings)


def load(path: str | os.PathLike[str], *, num_cores: int = 0, num_devices: int = 0) -> "Model":
    """Open a job directory or its `model/`. 0 leaves a number to kjbert."""
    for name, value in (("num_cores", num_cores), ("num_devices", num_devices)):
        if not isinstance(value, int) or value < 0:
            raise InputError(f"{name}={value!r}, but it must be a whole number, 0 or more.")
    cores = CoreSettings(num_cores=num_cores, num_devices=num_devices)
    return Model(Predictor.load(os.path.expanduser(path), cores))


def keras_model(
    initial_checkpoint: str | os.PathLike[str],
    num_labels: int,
    *,
    seed: int = 0,
    precision: str = "auto",
    kernels: str = "auto",
    num_cores: int = 0,
    num_devices: int = 0,
) -> Any:
    """The `keras.Model` that kjbert trains, with its KerasNLP backbone as `.backbone`.

    >>> model = kjbert.keras_model("google/bert_uncased_L-2_H-128_A-2", num_labels=2)
    >>> model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> model.fit(model.tokenize(["a great film", "awful"]), np.array([1, 0]))
    """
    if not isinstance(num_labels, Integral) or num_labels < 1:
        raise InputError(f"num_labels={num_labels!r}, but it must be a whole number, 1 or more.")
    flags = {"seed": seed, "precision": precision, "kernels": kernels}
    flags |= {"num_cores": num_cores, "num_devices": num_devices}
    # A job's flags are checked together, so this one names a job that is never run.
    unused = {"job_dir": ".", "mode": "export_only"}
    settings = settings_from_values({"initial_checkpoint": initial_checkpoint, **flags, **unused})
    from kjbert.jobs.for_keras import open_keras_model

    return open_keras_model(settings, int(num_labels))


class Model:
    """A trained model, from `kjbert.load`. Threads may share one."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor

    @property
    def labels(self) -> list[str]:
        """The label names; none for a regression."""
        return list(self._predictor.task.labels)

    def warm_up(self) -> None:
        """Compile now, so that no later call does."""
        self.predict([("a",) * (self._predictor.task.num_texts or 1)])

    def predict(self, texts: Iterable[str | Sequence[str]]) -> list[dict[str, Any]]:
        """For each text or pair of texts, what `kjbert predict` writes as a JSONL line."""
        predictor = self._predictor
        rows = text_rows(texts, predictor.task.num_texts, "predict")
        logits = predictor.logits(predictor.tokenizer.encode(rows).examples)
        return predictor.task.predictions(logits)
