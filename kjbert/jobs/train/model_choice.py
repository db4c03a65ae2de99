"""Chooses the model to start from, where a job on a user's own rows names none.

docs/models.md has the measurements behind each choice.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

from kjbert.config.defaults import as_given
from kjbert.config.settings import JobSettings
from kjbert.data.holdout import are_few
from kjbert.data.language import is_english
from kjbert.data.load import peek_training_rows
from kjbert.errors import InputError
from kjbert.jobs.files.replay import reading_again
from kjbert.tasks import Task
from kjbert.wording import count

log = logging.getLogger(__name__)

_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Choice(NamedTuple):
    """A model's name on Hugging Face, and the reason for taking it."""

    name: str
    reason: str


_SENTENCES = (
    Choice(_MINILM, "a sentence encoder that is both accurate and fast"),
    Choice(_MULTILINGUAL_MINILM, "a sentence encoder for about 50 languages"),
)
_E5 = Choice("intfloat/e5-small-v2", "the best small encoder on few rows of a few broad classes")
_FEW_CLASSES = 10
_NLI = Choice("cross-encoder/nli-deberta-v3-xsmall", "which was trained to compare two texts")
_NLI_LABELS = {"contradiction", "entailment", "neutral"}
_XLM_R = Choice("FacebookAI/xlm-roberta-base", "which knows about 100 languages")
# For each kind of task, the choices for English and for any other text.
_CHOICES = {
    "pairs": (_NLI, _SENTENCES[1]),
    "tagging": (
        Choice("google-bert/bert-base-cased", "which sees the capitals that mark names"),
        _XLM_R,
    ),
    "question_answering": (
        Choice("distilbert/distilbert-base-cased-distilled-squad", "which finds answers already"),
        _XLM_R,
    ),
    "masked_lm": (
        Choice("distilbert/distilbert-base-uncased", "which is small and has that head"),
        _XLM_R,
    ),
    "ranking": (
        Choice("cross-encoder/ms-marco-MiniLM-L6-v2", "which ranks passages already"),
        _SENTENCES[1],
    ),
}


def with_chosen_model(settings: JobSettings) -> JobSettings:
    """Return `settings` with an --initial_checkpoint, if they train and name no model."""
    if not settings.leaves_model_open:
        return settings
    remedy = f"Save it as a file, or name a model, as in --initial_checkpoint={_MINILM}."
    with reading_again(settings.data.train_dataset_path, remedy):
        task, rows = peek_training_rows(settings.data)
    if not rows:
        raise InputError(
            "TFRecords hold the tokens of one model's vocabulary, so kjbert cannot choose a model "
            "for them. Name it, as in --initial_checkpoint=google-bert/bert-base-uncased."
        )
    english = is_english(rows)
    choice = choice_for(task, english, len(rows))
    size = count(len(rows), "document" if task.searches else "row")
    log.info(
        "No model was named. For %s on %s that %s in English, kjbert takes %s, %s.",
        *(task.problem_type, size, "are" if english else "may not be", *choice),
    )
    if choice == _NLI and _NLI_LABELS.intersection(task.labels):  # Nobody asked for its others.
        settings = as_given(settings, {"old_classes": "drop"})
    return replace(settings, model=replace(settings.model, initial_checkpoint=choice.name))


def choice_for(task: Task, english: bool, rows: int) -> Choice:
    """Return the model that suits a task, the language of its texts, and their number."""
    kind = "pairs" if task.linear_task and task.num_texts == 2 else task.problem_type
    has_few_classes = 0 < len(task.labels) <= _FEW_CLASSES
    if english and kind not in _CHOICES and has_few_classes and are_few(rows, task):
        return _E5
    return _CHOICES.get(kind, _SENTENCES)[not english]
