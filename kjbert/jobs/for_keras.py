"""Opens a pretrained model as the Keras model that `kjbert.keras_model` returns."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kjbert import tasks
from kjbert.config.settings import JobSettings
from kjbert.data.checks.given_texts import text_rows
from kjbert.data.checks.model import check_length
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.errors import InputError
from kjbert.kernels.choice import choose_arithmetic
from kjbert.model.spec import Architecture, Vocabulary
from kjbert.runtime.start import start_runtime
from kjbert.weights.source import open_source

_SHORTEST = 5  # as for --max_seq_length


def open_keras_model(settings: JobSettings, num_labels: int) -> Any:
    """Return a Keras classifier with the pretrained weights, and with a `tokenize` method."""
    training, source = settings.training, open_source(settings.model)
    choose_arithmetic(training, source.architecture)  # to refuse early
    task = source.task
    if task is None or task.per_token or task.num_outputs != num_labels:
        task = tasks.numbered(num_labels)
    weights = source.load(task, training.seed)
    cores = start_runtime(settings.cores, source.architecture, training.train_batch_size)

    from kjbert.training.keras_fit.model import Trainable

    model = Trainable.without_values(source.architecture, num_labels)
    model.assign(weights)
    model.kernels, model.precision = training.kernels, training.precision
    model.gradients, model.num_devices = training.gradients, cores.devices
    model.tokenize = _Tokenize(source.architecture, source.vocabulary)
    return model


class _Tokenize:
    def __init__(self, architecture: Architecture, vocabulary: Vocabulary | None) -> None:
        self._architecture, self._vocabulary = architecture, vocabulary
        self._tokenizer: Tokenizer | None = None  # a large one takes a second to make

    def __call__(
        self, texts: Iterable[str | Sequence[str]], max_seq_length: int | None = None
    ) -> dict[str, np.ndarray]:
        """Return the model's inputs for texts or pairs of texts, padded to the longest."""
        if self._vocabulary is None:
            raise InputError(
                "The model has no vocabulary. Open one that has its tokenizer's files."
            )
        length = max_seq_length or min(128, self._architecture.max_position_embeddings)
        if length < _SHORTEST:
            raise InputError(f"max_seq_length={length}, but it must be at least {_SHORTEST}.")
        check_length(length, self._architecture)
        rows = text_rows(texts, None, "tokenize")
        if not self._tokenizer or self._tokenizer.max_seq_length != length:
            self._tokenizer = Tokenizer(self._vocabulary, length, "head")
        examples = self._tokenizer.encode(rows).examples
        is_real = np.arange(examples.lengths.max(initial=1)) < examples.lengths[:, None]
        ids, segments = np.zeros((2, *is_real.shape), np.int32)
        ids[is_real], segments[is_real] = examples.token_ids, examples.segment_ids
        pairs = {"segment_ids": segments} if self._architecture.type_vocab_size else {}
        return {"token_ids": ids, **pairs, "padding_mask": is_real.astype(np.int32)}
