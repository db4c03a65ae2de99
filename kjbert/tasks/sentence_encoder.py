"""How a model turns a text into one vector, and how two such vectors are compared.

These are the settings that sentence-transformers stores beside a model's weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from kjbert.errors import FlagName, InputError

# By their names in sentence-transformers, and in the order of kernels/c/pooling.c.
POOLING_MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # the first that a model has is used
_SCORES_AT_A_TIME = 1 << 22


class Dense(NamedTuple):
    """A dense layer that follows the pooling."""

    width: int  # of its output
    activation: str = "tanh"  # or "identity", "relu" or "gelu"
    bias: bool = True
    residual: bool = False  # whether its input is added to its output


@dataclass(frozen=True)
class SentenceEncoder:
    """The steps around a transformer that make it a sentence encoder."""

    token_width: int = 0  # the transformer's hidden size
    poolings: tuple[str, ...] = ("mean",)  # `POOLING_MODES`, whose results are concatenated
    include_prompt: bool = True  # If not, the pooling skips [CLS] and the tokens of a prompt.
    dense: tuple[Dense, ...] = ()
    normalize: bool = False
    truncate_dim: int | None = None  # how many numbers of a vector are kept, after normalizing
    lower_case: bool = False  # before the tokenizer, whatever that does
    prompts: tuple[tuple[str, str], ...] = ()  # each prompt's name, and the prefix that it adds
    default_prompt: str | None = None  # a name in `prompts`
    similarity: str = "cosine"  # one of `SIMILARITIES`
    unsupported: str | None = None  # what the model's own vectors need, and kjbert lacks

    def __post_init__(self) -> None:
        # JSON turns the tuples into lists.
        object.__setattr__(self, "poolings", tuple(self.poolings))
        object.__setattr__(self, "dense", tuple(Dense(*layer) for layer in self.dense))
        object.__setattr__(self, "prompts", tuple(map(tuple, self.prompts)))

    @classmethod
    def of(cls, stored: "SentenceEncoder | Mapping[str, Any]") -> "SentenceEncoder":
        """Return an encoder as it is, or rebuild one from its fields in JSON."""
        return stored if isinstance(stored, SentenceEncoder) else cls(**stored)

    def __str__(self) -> str:
        steps = [f"{' and '.join(self.poolings)} pooling"]
        steps += [f"a dense layer of {layer.width}" for layer in self.dense]
        return ", ".join([*steps, "scaled to length 1" if self.normalize else "not scaled"])

    @property
    def width(self) -> int:
        """The width of the head's output, which is what `finish` takes."""
        return self.dense[-1].width if self.dense else len(self.poolings) * self.token_width

    @property
    def dimensions(self) -> int:
        """The width of a finished vector."""
        return min(self.width, self.truncate_dim or self.width)

    def changed(
        self, pooling: str | None = None, normalize: bool | None = None
    ) -> "SentenceEncoder":
        """Apply the user's options, of which None changes nothing, or refuse an unsupported model.

        A `pooling` asks for the transformer's own output, and so leaves the dense layers out.
        """
        encoder = self if normalize is None else replace(self, normalize=normalize)
        if pooling is None:
            if self.unsupported:
                raise InputError(
                    f"This sentence encoder has {self.unsupported}, which kjbert cannot run. Set "
                    "pooling to mean or cls for other embeddings than its own."
                )
            return encoder
        if pooling not in ("mean", "cls"):
            raise InputError(f"pooling={pooling!r}, but it must be 'mean' or 'cls'.")
        kept = ("token_width", "normalize", "lower_case", "prompts", "similarity")
        return SentenceEncoder(poolings=(pooling,), **{n: getattr(encoder, n) for n in kept})

    # Prompts

    def prefix(self, prompt: str | None) -> str:
        """Return the prefix for a prompt's name, or for None the default one.

        Any other `prompt` is itself the prefix, unless it is one bare word, as a mistyped name is.
        """
        prompts = dict(self.prompts)
        if prompt is None:
            return prompts.get(self.default_prompt or "", "")
        if prompt == "query":
            return self.query_prompt
        if prompt in _DOCUMENT_PROMPTS:
            return prompts.get(prompt) or self.document_prompt
        if prompt.isidentifier() and prompt.isascii() and prompt not in prompts:
            names = ", ".join(dict.fromkeys(["query", "document", *prompts]))
            raise InputError(
                FlagName("prompt"),
                f": the model has no prompt named {prompt!r}. Choose from {names}, or give a "
                f"prefix with its separator, such as '{prompt}: '.",
            )
        return prompts.get(prompt, prompt)

    @property
    def query_prompt(self) -> str:
        """The prefix of a query."""
        return dict(self.prompts).get("query", self.prefix(None))

    @property
    def document_prompt(self) -> str:
        """The prefix of a document."""
        prompts = dict(self.prompts)
        return next((prompts[n] for n in _DOCUMENT_PROMPTS if n in prompts), self.prefix(None))

    def with_prompts(
        self, query: str | None = None, document: str | None = None
    ) -> "SentenceEncoder":
        """Return this encoder with other prefixes for queries or documents. None keeps its own."""
        given = {"query": query, "document": document}
        prompts = dict(self.prompts) | {n: text for n, text in given.items() if text is not None}
        return replace(self, prompts=tuple(prompts.items()))

    # Vectors

    def finish(self, outputs: np.ndarray) -> np.ndarray:
        """Turn the head's outputs [texts, width] into the model's vectors, as float32."""
        vectors = unit_length(outputs) if self.normalize else outputs
        return np.ascontiguousarray(vectors[:, : self.dimensions], np.float32)

    def similarities(self, queries: np.ndarray, documents: np.ndarray) -> np.ndarray:
        """Score each pair of vectors, as [queries, documents]. A distance is negated."""
        if self.similarity == "cosine":
            return unit_length(queries) @ unit_length(documents).T
        if self.similarity == "dot":
            return queries @ documents.T
        order = 2 if self.similarity == "euclidean" else 1
        distances = [np.linalg.norm(documents - query, order, axis=1) for query in queries]
        return -np.reshape(distances, (len(queries), len(documents)))

    def nearest(
        self, queries: np.ndarray, documents: np.ndarray, k: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the `k` most similar documents for each query, by exact search.

        Returns their indices and their scores, both [queries, k] with the best first, or narrower
        if there are fewer documents. A tie goes to the lower index.
        """
        if self.similarity == "cosine":  # so that the documents are normalized only once
            by_dot = replace(self, similarity="dot")
            return by_dot.nearest(unit_length(queries), unit_length(documents), k)
        k = min(k, len(documents))
        indices, best = np.zeros((len(queries), k), int), np.zeros((len(queries), k), np.float32)
        step = max(1, _SCORES_AT_A_TIME // max(1, len(documents)))
        for start in range(0, len(queries) if k else 0, step):
            block = self.similarities(queries[start : start + step], documents)
            for row, scores in enumerate(block, start):
                candidates = np.flatnonzero(scores >= np.partition(scores, -k)[-k])
                indices[row] = candidates[np.argsort(-scores[candidates], kind="stable")[:k]]
                best[row] = scores[indices[row]]
        return indices, best


def unit_length(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to length 1. A row of zeros stays as it is."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
