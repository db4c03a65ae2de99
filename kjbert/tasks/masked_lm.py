"""Masked language modelling: the model predicts the tokens that were hidden from it."""

import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from kjbert.errors import InputError
from kjbert.tasks.review import MISTAKES_SHOWN, Review, top_indices
from kjbert.tasks.special_tokens import special_tokens
from kjbert.tasks.task import LOSS, Array, log_softmax
from kjbert.tasks.tokens import (
    COUNTED,
    UNREAD,
    Passage,
    TaskTokenizer,
    TokenTask,
    WindowedExample,
    object_array,
    window_starts,
)

_MASKED, _SWAPPED = 0.8, 0.1  # shares of the selected tokens. The others stay unchanged.
_RIGHT = COUNTED + 1
_HARDEST = 200  # how many texts mistakes.csv lists


@dataclass(frozen=True, eq=False)
class Text(Passage):
    """An unlabelled text, with the tokens that validation hides."""

    hidden: np.ndarray  # their ids

    @property
    def truth(self) -> None:
        return None


@dataclass(frozen=True)
class MaskedLm(TokenTask):
    """Trains on plain text, with new masks in each epoch.

    Logits over the vocabulary would be too large to keep. So the head returns two numbers for each
    masked position instead: its loss, and whether the prediction was right.
    """

    problem_type, head, transformers_class = "masked_lm", "words", "ForMaskedLM"
    prediction_key, baseline, description = "", "the common pieces", "hidden pieces of its text"
    metric_names = ("loss", "perplexity", "accuracy")
    selected_share, masks_each_epoch, needs_labels = 0.15, True, False
    _columns = _RIGHT + 1

    mask_id: int = 0
    pieces: int = 0  # the size of the vocabulary

    @classmethod
    def of_data(cls, passages: Sequence[None], tokens: Sequence[str], **fields: Any) -> Self:
        mask = special_tokens(tokens).get("mask_token")
        if mask is None:
            raise InputError(
                "masked_lm needs [MASK] or <mask>, and the vocabulary has neither. Choose another "
                "model or --vocab_file."
            )
        return cls(mask_id=tokens.index(mask), pieces=len(tokens), **fields)

    def describe_labels(self, labels: np.ndarray) -> str:
        return f"No labels: {self.selected_share:.0%} of the pieces are hidden, afresh each epoch."

    def to_windows(
        self, tokenizer: TaskTokenizer, texts: tuple[str, ...], passage: None
    ) -> WindowedExample:
        """Choose masks that depend on the text alone, so that all validations are comparable."""
        ids, room = tokenizer.of_text(texts[0]), self._room(tokenizer.start, tokenizer.end)
        parts = (ids[start : start + room] for start in window_starts(len(ids), room, room))
        inputs = (np.concatenate([tokenizer.start, part, tokenizer.end]) for part in parts)
        windows = [self._masked(window, [zlib.crc32(window.tobytes())]) for window in inputs]
        return WindowedExample(windows, Text(np.concatenate([t[t != UNREAD] for _, t in windows])))

    def epoch_inputs(
        self, ids: np.ndarray, targets: np.ndarray, offsets: np.ndarray, seed: int, epoch: int
    ) -> tuple[np.ndarray, np.ndarray]:
        ids, targets = np.where(targets == UNREAD, ids, targets), targets.copy()
        for number, part in enumerate(map(slice, offsets, offsets[1:])):
            ids[part], targets[part] = self._masked(ids[part], [seed, epoch, number])
        return ids, targets

    def losses(self, labels: Array, logits: Array) -> Array:
        return logits[:, 0]

    def of_exported_logits(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        true = np.arange(len(labels)), labels
        return np.stack([-log_softmax(logits)[true], logits[true] >= logits.max(-1)], axis=-1)

    def position_metrics(self, labels: np.ndarray, logits: np.ndarray) -> np.ndarray:
        return logits[:, 1]

    def baseline_scores(
        self, known: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, float]:
        seen = np.concatenate([text.hidden for text in known])
        counts = np.bincount(seen, minlength=self.pieces) + 0.5
        is_commonest = np.arange(len(counts)) == counts.argmax()
        by_token = np.column_stack([np.log(counts.sum() / counts), is_commonest])
        logits = (by_token.take(text.hidden, 0, mode="clip") for text in labels)
        return self.score(self.outcomes(labels, object_array(logits)), labels)

    def review(self, labels: np.ndarray, outcomes: np.ndarray) -> Review:
        losses = outcomes[:, LOSS] / np.maximum(outcomes[:, COUNTED], 1)
        worst = top_indices(losses, _HARDEST)
        return Review(worst, {"Loss": losses[worst[:MISTAKES_SHOWN]].tolist()})

    def answer_texts(self, labels: np.ndarray, outcomes: np.ndarray) -> Iterable[tuple[str, str]]:
        return ((f"{row[COUNTED]:.0f} hidden", f"{row[_RIGHT]:.0f} right") for row in outcomes)

    def check_predicts(self) -> None:
        raise InputError(
            "A masked_lm model predicts no answers. Give it as --initial_checkpoint to "
            "`kjbert train` with labelled data, and predict with that job."
        )

    def _masked(self, window: np.ndarray, seed: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Mask a window as BERT's pretraining does, and return its new ids and its targets."""
        rng, inner = np.random.default_rng(seed), len(window) - 2
        positions = 1 + rng.permutation(inner)[: max(1, round(self.selected_share * inner))]
        draws = rng.random(len(positions))
        random_ids = rng.integers(self.pieces, size=len(positions))
        inputs, targets = window.copy(), np.full(len(window), UNREAD, np.int32)
        targets[positions] = window[positions]
        conditions = [draws < _MASKED, draws < _MASKED + _SWAPPED]
        inputs[positions] = np.select(conditions, [self.mask_id, random_ids], window[positions])
        return inputs, targets

    def _outcome(self, passage: Text, logits: np.ndarray) -> Sequence[float]:
        loss, right = logits.sum(0)
        return [loss, np.exp(-loss), len(logits), right]

    def _measure(self, sums: np.ndarray, examples: int) -> dict[str, Any]:
        loss, right = sums[[LOSS, _RIGHT]] / max(sums[COUNTED], 1)
        return {"perplexity": np.exp(min(loss, 700)), "accuracy": right}
