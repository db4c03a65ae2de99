"""A classifier that is made of a sentence encoder and the names of the classes."""

import heapq
import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from kjbert.config.settings import CoreSettings, ModelSettings
from kjbert.data.examples import Examples
from kjbert.errors import FlagName, InputError
from kjbert.inference.embedding import Embedder
from kjbert.inference.predictor import Predictor, open_model
from kjbert.inference.zero_shot.centroids import Centroids, fit_centroids
from kjbert.tasks import SingleLabel
from kjbert.tasks.sentence_encoder import unit_length
from kjbert.wording import count

log = logging.getLogger(__name__)

_FITTED_ROWS = 10_000  # The centroids are fitted to a sample of this size, to bound the memory.
# Some encoders, such as E5, put all texts close together, so that their cosines hardly differ. The
# mean vector of unrelated texts is then longer than this, and subtracting it restores the scale.
_CROWDED = 0.6
# fmt: off
_UNRELATED = (
    "kettle", "Tuesday", "granite", "violin", "whisper", "triangle", "walrus", "seventeen",
    "boiled rice", "a wooden ladder", "northern lights", "ancient pottery", "wet paint",
    "the long division", "a purple scarf", "bees and clover", "She folded the map twice.",
    "Moss grows on the shaded side of the wall.", "Who left this umbrella here?",
    "The ferry leaves at dawn.", "Stir until the sugar has dissolved.", "Jupiter has many moons.",
    "He was born in a village by the river, and never learnt to swim.", "Mind the step!",
)
# fmt: on


def check_sentence_encoder(is_sentence_encoder: bool) -> None:
    """Refuse --labels for a model whose vectors were not trained to show what a text means."""
    if not is_sentence_encoder:
        raise InputError(
            FlagName("labels"),
            " needs a sentence encoder, such as sentence-transformers/all-MiniLM-L6-v2, and this "
            "model is none. Give such a model, or for a trained classifier leave the labels out.",
        )


def open_sentence_encoder(
    path: str, cores: CoreSettings, precision: str, max_seq_length: int | None
) -> Predictor:
    """Open the model of `predict --labels`, or refuse one that is no sentence encoder."""
    source = open_model(ModelSettings(initial_checkpoint=path))
    check_sentence_encoder(source.is_sentence_encoder)
    task = source.embedding_task()
    task = replace(task, max_seq_length=max_seq_length or task.max_seq_length)
    return Predictor.of(source, task, cores, precision)


class ZeroShotClassifier:
    """Gives each row the class that is nearest in meaning.

    `encoder` runs a sentence encoder, and `classes` is from `read_classes`.
    """

    def __init__(self, encoder: Predictor, classes: Mapping[str, str]) -> None:
        assert encoder.task.sentence_encoder
        # Names and rows get the same prompt, since a row is not a document that answers a name.
        prompt = encoder.task.sentence_encoder.changed().query_prompt
        self._embedder = embedder = Embedder(encoder, encoder.task, prompt)
        self.tokenizer = embedder.tokenizer
        length, truncation = embedder.task.max_seq_length, embedder.task.truncation
        self.task = SingleLabel(tuple(classes), max_seq_length=length, truncation=truncation)
        names = self.tokenizer.encode([(text,) for text in classes.values()]).examples
        first_with: dict[bytes, str] = {}
        for name, key in zip(classes, _keys(names), strict=True):
            if (other := first_with.setdefault(key, name)) != name:
                raise InputError(
                    FlagName("labels"),
                    f": this model reads {other!r} and {name!r} as the same tokens. Describe them "
                    "in other words, or choose a model that knows their language.",
                )
        shared = unit_length(embedder.embed([(text,) for text in _UNRELATED])).mean(0)
        self._shared = shared * (np.linalg.norm(shared) > _CROWDED)
        self._known: dict[bytes, np.ndarray] = {}  # so that no fitted row is embedded twice
        self._names = self._vectors(names)
        self._centroids = Centroids(self._names)

    def fit(self, texts: Iterable[tuple[str, ...]]) -> None:
        """Move the classes towards these unlabelled rows, or towards a sample of them."""
        rng = np.random.default_rng(0)
        sample = heapq.nsmallest(_FITTED_ROWS, texts, key=lambda _: rng.random())
        log.info("Embedding %s, to find where the classes lie.", count(len(sample), "row"))
        examples = self.tokenizer.encode(sample).examples
        # A text that is repeated counts once, since its copies say nothing new about its class.
        self._known = dict(zip(_keys(examples), self._vectors(examples), strict=True))
        rows = np.reshape([*self._known.values()], (-1, self._names.shape[1]))
        self._centroids, size = fit_centroids(self._names, rows), count(len(rows), "different row")
        if self._centroids.updates:
            log.info("Moved the classes from their names towards %s.", size)
        else:
            log.info("Sorting by the names alone: %s cannot improve on them.", size)

    def logits(self, examples: Examples) -> np.ndarray:
        """Return the logits [examples, classes]."""
        return self._centroids.logits(self._vectors(examples))

    def outputs(self, examples: Examples, halved: bool = False) -> np.ndarray:
        """Return the same as `logits`. Unlike a `Predictor`, this adds no unfamiliarity."""
        return self.logits(examples)

    def _vectors(self, examples: Examples) -> np.ndarray:
        keys, vectors = _keys(examples), np.zeros((len(examples), len(self._shared)), np.float32)
        is_known = np.array([key in self._known for key in keys], bool)
        for i in np.flatnonzero(is_known):
            vectors[i] = self._known[keys[i]]
        if not is_known.all():
            new = self._embedder.vectors(examples.take(np.flatnonzero(~is_known)))
            vectors[~is_known] = unit_length(unit_length(new) - self._shared)
        return vectors


def _keys(examples: Examples) -> list[bytes]:
    return [ids.tobytes() for ids in np.split(examples.token_ids, examples.offsets[1:])[:-1]]
