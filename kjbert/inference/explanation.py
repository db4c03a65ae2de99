"""`predict --explain`: finds the words that mattered most, by predicting again without them."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.tokenizers.tokenizer import Tokenizer
from kjbert.tasks import Task
from kjbert.tasks.sentences import WORDS

_SHOWN = 5  # words for each row
# A text with more different words than `_TRIED` loses them in that many groups. The groups that
# matter most are then divided into `_PARTS` each, until single words are left.
_TRIED, _PARTS = 32, 4
_WORD = WORDS["punctuation"]
_JOINED = re.compile(rf"(?:{_WORD.pattern})(?:(?<=\w)['’]\w+)?")  # "can't" is one word

Row = tuple[str, ...]
_Word = tuple[int, str]  # which text of a pair has it, and its spelling without case


@dataclass(frozen=True)
class Explainer:
    """Explains the predictions of a model that gives one answer for a whole row."""

    task: Task
    tokenizer: Tokenizer
    logits: Callable[[Examples], np.ndarray]

    def explain(self, row: Row, prediction: dict[str, Any]) -> list[dict[str, Any]]:
        """Return the `word` and `weight` of the words that mattered most, the strongest first.

        A weight is how far the log-odds of the predicted labels, or a regression's score, fall
        without that word. A classifier lists only the words that speak for its answer.
        """
        answer = prediction[self.task.prediction_key]
        columns = [0]
        if self.task.labels:
            # A model that abstained has no answer to explain.
            names = [answer] if isinstance(answer, str) else answer or []
            columns = [self.task.labels.index(name) for name in names]
        # Otherwise a removed word would make room for text that the model did not read.
        row = self.tokenizer.text_read(row)
        spellings: dict[_Word, str] = {}
        for side, text in enumerate(row):
            for word in _JOINED.findall(text):
                spellings.setdefault((side, word.casefold()), word)
        if not (columns and spellings):
            return []
        whole, weights = self._values([row], columns)[0], dict[_Word, float]()
        groups = _divided(list(spellings), _TRIED)
        while groups:
            falls = whole - self._values((_without(row, group) for group in groups), columns)
            ranked = sorted(zip(groups, falls.tolist(), strict=True), key=self._rank)
            weights |= {group[0]: fall for group, fall in ranked if len(group) == 1}
            larger = [group for group, _ in ranked if len(group) > 1][: _TRIED // _PARTS]
            groups = [part for group in larger for part in _divided(group, _PARTS)]
        best = [pair for pair in sorted(weights.items(), key=self._rank) if self._rank(pair) < 0]
        return [{"word": spellings[word], "weight": float(f"{w:.3g}")} for word, w in best[:_SHOWN]]

    def _rank(self, weighted: tuple[Any, float]) -> float:
        return -weighted[1] if self.task.labels else -abs(weighted[1])

    def _values(self, rows: Iterable[Row], columns: Sequence[int]) -> np.ndarray:
        """Return for each row the summed log-odds of the labels in `columns`, or its score."""
        examples = self.tokenizer.encode(rows).examples
        values = self.task.probabilities(self.logits(examples))[:, columns]
        if self.task.labels:
            values = values.clip(1e-15, 1 - 1e-15)
            values = np.log(values / (1 - values))
        return values.sum(1)


def _divided(words: list[_Word], parts: int) -> list[list[_Word]]:
    pieces = np.array_split(np.arange(len(words)), min(parts, len(words)))
    return [words[piece[0] : piece[-1] + 1] for piece in pieces]


def _without(row: Row, words: list[_Word]) -> Row:
    """Return the row with every occurrence of `words` removed."""

    def shortened(side: int, text: str) -> str:
        removed = {word for owner, word in words if owner == side}
        rest = _JOINED.sub(lambda match: "\0" if match[0].casefold() in removed else match[0], text)
        # A word takes one space with it, as some tokenizers have a token for each further space.
        return re.sub(r"(?<!\S)\0+ | \0+(?!\w)|\0", "", rest)

    return tuple(shortened(side, text) for side, text in enumerate(row))
