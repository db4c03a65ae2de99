"""Lets a stored job or sweep keep the defaults that it began with, whatever today's are."""

from collections.abc import Mapping
from dataclasses import replace

from kjbert.config.settings import JobSettings, Origin
from kjbert.config.table import SECTION_OF, TRAIN_FLAGS, get_flag, with_flag
from kjbert.errors import InputError

# The defaults of a job that recorded none for a flag. Never change a value. A new flag that affects
# the result gets the value that does what kjbert did before the flag existed.
# fmt: off
FIRST_DEFAULTS = {
    "do_lower_case": "", "task_name": "", "tfds_name": "", "max_seq_length": "",
    "text_columns": "", "label_column": "", "id_column": "", "problem_type": "",
    "label_separator": "", "validation_fraction": "0.1", "class_weights": "", "truncation": "",
    "skip_bad_rows": "false", "encoding": "", "sheet": "", "recipe": "classic", "pooling": "",
    "num_folds": "", "old_classes": "drop",
    "num_train_epochs": "3.0", "max_steps": "", "train_batch_size": "32", "learning_rate": "5e-05",
    "end_lr": "0.0", "warmup_proportion": "0.1", "optimizer": "adamw", "weight_decay": "0.01",
    "max_grad_norm": "1.0", "dropout_rate": "", "freeze_layers": "0.0", "frozen_cache_gb": "2.0",
    "seed": "0", "pack": "true", "precision": "float32", "gradients": "exact",
    "scale_loss": "false",
    "use_keras_compile_fit": "false", "steps_per_loop": "200", "log_device_placement": "false",
    "eval_batch_size": "32", "predict_batch_size": "", "overlap_eval": "",
    "num_eval_per_epoch": "1", "best_metric": "", "early_stopping_patience": "0",
    "save_checkpoints_steps": "1000", "keep_checkpoints": "2", "export_formats": "auto",
}
# fmt: on


def current_defaults() -> dict[str, str]:
    """Return, as text by flag name, the defaults that a job or sweep records when it begins."""
    return {
        name: flag.write(flag.default)
        for name, flag in TRAIN_FLAGS.items()
        if name in FIRST_DEFAULTS or (name in SECTION_OF and flag.topic == "training")
    }


def with_values(settings: JobSettings, stored: Mapping[str, str]) -> JobSettings:
    """Return `settings` with the `stored` text applied to each flag that the user left unset."""
    for name in settings.origin.unset.intersection(stored):
        flag = TRAIN_FLAGS[name]
        if stored[name] == flag.write(get_flag(settings, name)):
            continue
        try:
            value = flag.read(stored[name]) if stored[name] or flag.kind == "list" else None
        except ValueError as error:
            raise InputError(
                f"{settings.output.job_dir} holds a run with --{name}={stored[name]}, but {error}. "
                "Upgrade kjbert, or choose another --job-dir."
            ) from None
        settings = with_flag(settings, name, value)
    return settings


def as_given(settings: JobSettings, values: Mapping[str, str]) -> JobSettings:
    """Apply `values` to the unset flags, and mark them as set so that no recipe changes them."""
    return replace(with_values(settings, values), origin=Origin(settings.origin.unset - {*values}))


def with_defaults(settings: JobSettings, defaults: Mapping[str, str]) -> JobSettings:
    """Return the settings that the same command gave in a kjbert with these `defaults`."""
    settings = with_values(settings, defaults)
    if settings.training.optimizer != "adamw":  # weight_decay's default is adamw's alone
        settings = with_values(settings, {"weight_decay": "0.0"})
    if settings.validation.num_folds:
        settings = with_values(settings, {"validation_fraction": "0.0"})
    return settings
