"""Training from Python: a whole job, or the Keras model for a loop of the user's own."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Literal

from kjbert.api.arguments import GivenPath, data_source
from kjbert.config.parse import settings_from_values
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.tables.formats.in_memory import is_table
from kjbert.errors import InputError

_DATA_FLAGS = {
    f"{split}_data": f"{split}_dataset_path" for split in ("train", "eval", "unlabelled")
}


def fine_tune(
    *,
    train_data: Any = None,
    eval_data: Any = None,
    unlabelled_data: Any = None,
    job_dir: GivenPath | None = None,
    initial_checkpoint: GivenPath | None = None,
    teacher: GivenPath | None = None,
    flagfile: GivenPath | Sequence[GivenPath] | None = None,
    text_columns: str | Sequence[str] | None = None,
    label_column: str | None = None,
    id_column: str | None = None,
    problem_type: str | None = None,
    validation_fraction: float | None = None,
    class_weights: str | Mapping[Any, float] | None = None,
    max_seq_length: int | None = None,
    truncation: Literal["head", "head_tail", "windows"] | None = None,
    skip_bad_rows: bool | None = None,
    recipe: Literal["auto", "classic"] | None = None,
    num_train_epochs: float | None = None,
    max_steps: int | None = None,
    train_batch_size: int | None = None,
    learning_rate: float | None = None,
    pooling: str | None = None,
    freeze_layers: float | None = None,
    seed: int | None = None,
    num_folds: int | None = None,
    best_metric: str | None = None,
    early_stopping_patience: int | None = None,
    num_cores: int | None = None,
    export_formats: str | Sequence[str] | None = None,
    overwrite: bool | None = None,
    **flags: Any,
) -> dict[str, Any]:
    """Run what `kjbert train` runs with these flags, and return the content of metrics.json.

    `train_data`, `eval_data` and `unlabelled_data` are each a pandas or polars DataFrame, a Hugging
    Face dataset, a list of dicts, a dict of columns, or a path. Every other keyword is a flag of
    `kjbert train`, and None leaves it unset.

    >>> metrics = kjbert.fine_tune(
    ...     train_data=frame, initial_checkpoint="google/bert_uncased_L-2_H-128_A-2", job_dir="out"
    ... )
    >>> metrics["eval"]["accuracy"]
    """
    named = {k: v for k, v in locals().items() if k != "flags" and v is not None}
    tables = {}
    for keyword, flag in _DATA_FLAGS.items():
        if is_table(flags.get(flag)):
            raise InputError(f"{flag} takes a path. Pass a table as {keyword}.")
        if keyword in named:
            for alias in (flag, *TRAIN_FLAGS[flag].aliases):
                if flags.pop(alias, None) is not None:
                    raise InputError(f"{keyword} and {alias} name the same data. Leave one out.")
            tables[flag] = data_source(keyword, named.pop(keyword))
    settings = settings_from_values(named | flags | tables)
    from kjbert.jobs.run import run_job

    return run_job(settings)


def keras_model(
    initial_checkpoint: GivenPath,
    num_labels: int,
    *,
    seed: int = 0,
    precision: str = "auto",
    gradients: str = "auto",
    kernels: str = "auto",
    num_cores: int = 0,
    num_devices: int = 0,
) -> Any:
    """Return the `keras.Model` that kjbert trains, with its KerasNLP backbone as `.backbone`.

    >>> model = kjbert.keras_model("google/bert_uncased_L-2_H-128_A-2", num_labels=2)
    >>> model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    >>> model.fit(model.tokenize(["a great film", "awful"]), np.array([1, 0]))
    """
    if not isinstance(num_labels, Integral) or num_labels < 1:
        raise InputError(f"num_labels={num_labels!r}, but it must be a whole number, 1 or more.")
    flags: dict[str, Any] = {"precision": precision, "gradients": gradients, "kernels": kernels}
    flags |= {"seed": seed, "num_cores": num_cores, "num_devices": num_devices}
    flags |= {"initial_checkpoint": initial_checkpoint, "mode": "export_only"}
    settings = settings_from_values(flags, complete=False)
    from kjbert.jobs.for_keras import open_keras_model

    return open_keras_model(settings, int(num_labels))
