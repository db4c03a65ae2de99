"""Checks that data fits a model's architecture, and the task that the model was trained on."""

import dataclasses
import logging

import numpy as np

from kjbert.data.examples import Examples, JobData
from kjbert.data.glue.tasks import lookup_task
from kjbert.errors import FlagName, InputError
from kjbert.model.spec import Architecture, Vocabulary
from kjbert.tasks import Task
from kjbert.tasks.special_tokens import special_tokens

log = logging.getLogger(__name__)


def check_length(length: int, architecture: Architecture) -> None:
    """Refuse a --max_seq_length above the number of positions that the model has."""
    positions = architecture.max_position_embeddings
    if length > positions:
        raise InputError(
            FlagName("max_seq_length"),
            f"={length} is above the {positions} positions that the model has. "
            f"Use {positions} or less.",
        )


def check_tokenized(
    data: JobData, architecture: Architecture, vocabulary: Vocabulary | None
) -> None:
    """Refuse token or segment ids that the model has no embedding for. JAX would not notice."""
    tokens = vocabulary.tokens if vocabulary and vocabulary.rules else ()
    start = special_tokens(tokens).get("cls_token")
    documents = [(name, split.documents) for name, split in data.splits.items() if split.documents]
    for name, examples in (*data.splits.items(), *documents):
        first = examples.token_ids[0]
        # Other tools write TFRecords with BERT's WordPiece, whose ids mean other words here.
        if start and "cls_token" not in special_tokens(tokens[first : first + 1]):
            raise InputError(
                f"The {name} data does not start with this model's {start}, so another tokenizer "
                "wrote it. Train on the texts, or write the TFRecords with `kjbert prepare` and "
                "this model."
            )
        if examples.token_ids.max() >= architecture.vocab_size:
            raise InputError(
                f"The {name} data has the token id {examples.token_ids.max()}, but the model knows "
                f"only {architecture.vocab_size} tokens. Give --vocab_file its own vocab.txt."
            )
        if examples.segment_ids.max() >= architecture.type_vocab_size > 0:
            raise InputError(
                f"The {name} data has pairs of texts, but the model has type_vocab_size "
                f"{architecture.type_vocab_size} and cannot tell them apart. Use one text, or "
                "another model."
            )


def follow_trained_task(data: JobData, trained: Task, training: bool) -> JobData:
    """Number the labels as the starting model's head does, matching them by name.

    Training may change the task, and then gets a new head. Scoring may not.
    """
    task = data.task
    same_head = task.shares_head_with(trained)
    order = _order_by_name(task, trained) if same_head else None
    if not training:
        if not same_head or (order is None and not _are_numbers(trained.labels)):
            raise InputError(
                f"The model was trained to predict {trained.description}, but the data has "
                f"{task.description}. Give data of the model's task, or train the model on this."
            )
        if task.num_texts and trained.num_texts and task.num_texts != trained.num_texts:
            raise InputError(
                f"The model was trained on rows of {trained.num_texts} text(s), but the data has "
                f"{task.num_texts}. Give data of the model's task, or train the model on this."
            )
        if order is None:
            log.info("The model's labels have no names: taken as %s.", ", ".join(task.labels))
        elif task.name and trained.name and task.name != trained.name:
            log.warning("The model was trained on %s, not on %s.", trained.name, task.name)
        task = task.with_activation_of(trained)
        data = dataclasses.replace(data, task=task)
    if order is None or task.labels == trained.labels:
        return data

    def renumber(examples: Examples) -> Examples:
        if examples.labels is None:
            return examples
        return dataclasses.replace(examples, labels=order[examples.labels])

    splits = {key: renumber(examples) for key, examples in data.splits.items()}
    return dataclasses.replace(
        data.with_splits(splits), task=dataclasses.replace(task, labels=trained.labels)
    )


def _order_by_name(task: Task, trained: Task) -> np.ndarray | None:
    """Return the trained model's number for each of the task's labels, if it has them all."""
    names = list(trained.labels)
    glue = lookup_task(task.name)
    if glue and sorted(names) != sorted(task.labels):
        names = [glue.label_named(name) or name for name in names]
    if sorted(names) != sorted(task.labels):
        return None
    return np.array([names.index(label) for label in task.labels], np.int32)


def _are_numbers(labels: tuple[str, ...]) -> bool:
    return all(name in (str(i), f"LABEL_{i}") for i, name in enumerate(labels))
