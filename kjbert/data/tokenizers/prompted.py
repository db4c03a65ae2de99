"""Tokenizes texts for a sentence encoder, which may put a prompt before each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from kjbert.data.tokenizers.splitter import ID_BYTES
from kjbert.data.tokenizers.tokenizer import KEEP_END, Encoded, Tokenizer
from kjbert.errors import InputError
from kjbert.model.spec import Vocabulary
from kjbert.tasks.embedding import Embedding
from kjbert.wording import shorten


class PromptedTokenizer(Tokenizer):
    """Puts the prefix `prompt` before each row, and cuts rows as `task` says.

    If the encoder leaves prompts out of its pooling, the examples have `prompt_lengths`.
    """

    def __init__(self, vocabulary: Vocabulary, task: Embedding, prompt: str = "") -> None:
        super().__init__(vocabulary, task.max_seq_length, task.truncation)
        self._encoder, self._prompt, self._prompt_length = task.encoder, prompt, 0
        if not prompt:
            return
        if task.window:
            raise InputError(
                "A prompt would be only in a text's first window. Use another --truncation."
            )
        if task.truncation == KEEP_END:
            raise InputError("Truncating on the left would cut the prompt off. Do so on the right.")
        start, _, end, _ = self.splitter.marks
        prompt_ids = next(self.splitter.split(iter([self._cased(prompt)])))
        self._prompt_length = len(start + prompt_ids) // ID_BYTES
        if self._prompt_length + len(end) // ID_BYTES >= task.max_seq_length:
            raise InputError(
                f"The prompt {shorten(prompt)!r} leaves no room for a text in "
                f"{task.max_seq_length} tokens. Shorten it, or raise --max_seq_length."
            )

    def encode(self, rows: Iterable[Sequence[str]]) -> Encoded:
        prompted = ([self._prompt + first, *rest] for first, *rest in rows)
        encoded = super().encode(list(map(self._cased, row)) for row in prompted)
        if self._encoder.include_prompt or not self._prompt:
            return encoded
        # The last token is always pooled, even where a prompt has merged with a short text.
        lengths = np.minimum(self._prompt_length, encoded.examples.lengths - 1).astype(np.int32)
        return replace(encoded, examples=replace(encoded.examples, prompt_lengths=lengths))

    def _cased(self, text: str) -> str:
        return text.lower() if self._encoder.lower_case else text
