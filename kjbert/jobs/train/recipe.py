"""The rules of `--recipe=auto`. docs/training.md states them for users.

A job stores what was chosen. A sweep's trials are named after it, so a sweep keeps its first rules.
"""

import math
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from kjbert.config.defaults import as_given
from kjbert.config.settings import JobSettings, TrainingSettings
from kjbert.config.table import TRAIN_FLAGS
from kjbert.data.examples import JobData
from kjbert.jobs.train.search import search_rules
from kjbert.model.families import family_of
from kjbert.model.heads import POOLINGS
from kjbert.model.spec import Architecture
from kjbert.tasks import Task
from kjbert.tasks.search.task import SearchTask
from kjbert.training.schedule import Schedule
from kjbert.weights.source import Source

_RATE, _RATES_WIDTH, _HIGHEST_RATE = 5e-4, 128, 1e-3  # the rate falls with the width to the 1.3
_EPOCHS, _NARROW_EPOCHS, _NARROW = 3, 5, 256
_MANY_TOKENS = 250_000  # beyond these, the epochs fall with the cube root
_FEWEST_STEPS, _MOST_EPOCHS = 150, 30
_MOST_VALIDATIONS = 5
# Where most rows are a sample of an earlier job's, more training overfits them and loses the rest.
_REPLAY_RATE_FACTOR, _REPLAY_EPOCHS = 0.4, 2
# A sentence encoder under a head that was fitted on few rows has little left to learn.
_SENTENCE_STEPS, _SENTENCE_EPOCHS, _SENTENCE_TOKENS = 50, 10, 40_000


class DataSummary(NamedTuple):
    """The properties of a job's data that the recipe's rules depend on."""

    recipe: str
    task: Task
    examples: int
    tokens: int
    mostly_a_replayed_sample: bool = False
    num_folds: int = 0  # see `JobData.num_folds`
    sentence_pooling: str | None = None  # see the function of that name

    @classmethod
    def of(cls, data: JobData, source: Source | None = None) -> "DataSummary":
        """Summarize a job's data, for the model `source`, or else for no sentence encoder."""
        sizes = data.epoch_size, len(data.training_examples.token_ids)
        is_sample = data.replay_is_sample and 2 * data.replayed > len(data.train or ())
        pooling = sentence_pooling(data, source) if source else None
        return cls(data.recipe, data.task, *sizes, is_sample, data.num_folds, pooling)


def sentence_pooling(data: JobData, source: Source) -> str | None:
    """Return a sentence encoder's own pooling, if the job has few rows of single texts for it."""
    if not (data.has_few_rows and data.task.num_texts == 1 and source.is_sentence_encoder):
        return None
    own = source.own_embedding.encoder.poolings
    return next((name for name in own if name in POOLINGS), None)


def folds_wanted(settings: JobSettings) -> Literal["given", "if_few"] | None:
    """Return the keyword `folds` of `load_job_data`.

    Few rows are cross-validated, unless a flag says how to validate or needs validation rows. A run
    of --max_steps is taken for a trial, which should end after those steps.
    """
    if not settings.leaves_selection_open:
        return None
    if settings.validation.num_folds:
        return "given"
    data, is_open = settings.data, settings.unset >= {"num_folds", "validation_fraction"}
    has_other_rows = data.test_dataset_path or data.eval_dataset_path
    predicts_held_out = settings.stages.predict and not has_other_rows
    is_ruled_out = data.teacher or settings.training.max_steps or predicts_held_out
    return "if_few" if is_open and not is_ruled_out else None


def apply_recipe(
    settings: JobSettings, architecture: Architecture, data: DataSummary
) -> tuple[JobSettings, dict[str, Any]]:
    """Apply the recipe to the unset flags. Return the new settings and the values that it chose."""
    rules, unset = {}, settings.unset
    if data.recipe == "auto" and isinstance(data.task, SearchTask):
        rules = search_rules(settings, architecture.hidden_size, data.task, data.examples)
    elif data.recipe == "auto":
        if not _allows_pooling(settings, architecture, data.sentence_pooling):
            data = data._replace(sentence_pooling=None)
        rules = _rules(settings.training, unset, architecture.hidden_size, data)
    chosen = {name: value for name, value in rules.items() if name in unset}
    return as_given(settings, as_texts(chosen) | {"recipe": data.recipe}), chosen


def as_texts(values: dict[str, Any]) -> dict[str, str]:
    """Return flag values as they would be written on the command line."""
    return {name: TRAIN_FLAGS[name].write(value) for name, value in values.items()}


def _allows_pooling(settings: JobSettings, arch: Architecture, pooling: str | None) -> bool:
    if "pooling" not in settings.unset:
        return pooling == (settings.training.pooling or arch.pooling)
    is_for_transformers = "huggingface" in (settings.output.export_formats or ())
    return not is_for_transformers or pooling in family_of(arch).poolings_in_transformers


def _rules(
    training: TrainingSettings, unset: Collection[str], width: int, data: DataSummary
) -> dict[str, Any]:
    rate = min(_RATE * (_RATES_WIDTH / width) ** 1.3, _HIGHEST_RATE)
    rate *= _REPLAY_RATE_FACTOR if data.mostly_a_replayed_sample else 1
    rules: dict[str, Any] = {"learning_rate": max(float(f"{rate:.0e}"), training.end_lr)}

    schedule = Schedule(training, data.examples)
    epochs = schedule.total / schedule.steps_per_epoch
    if not training.max_steps and "num_train_epochs" in unset:
        usual = _NARROW_EPOCHS if width <= _NARROW else _EPOCHS
        usual = round(usual * min(1, _MANY_TOKENS / data.tokens) ** (1 / 3))
        usual = min(usual, _REPLAY_EPOCHS) if data.mostly_a_replayed_sample else usual
        fewest = min(math.ceil(_FEWEST_STEPS / schedule.steps_per_epoch), _MOST_EPOCHS)
        if data.sentence_pooling:
            fewest = math.ceil(_SENTENCE_STEPS / schedule.steps_per_epoch)
            fewest = min(fewest, _SENTENCE_EPOCHS, round(_SENTENCE_TOKENS / data.tokens))
        rules["num_train_epochs"] = epochs = float(max(usual, fewest))

    if data.sentence_pooling:
        rules["pooling"] = data.sentence_pooling
    if data.num_folds:
        rules |= {"num_folds": data.num_folds, "validation_fraction": 0.0}
    rules["max_seq_length"] = data.task.max_seq_length  # which data/load.py has fitted
    if epochs > _MOST_VALIDATIONS:
        rules["num_eval_per_epoch"] = round(1 / math.ceil(epochs / _MOST_VALIDATIONS), 6)
    return rules
