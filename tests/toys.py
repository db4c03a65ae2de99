"""Tiny models for tests."""

import dataclasses
import string

import numpy as np

from kjbert.model.spec import Architecture, TrainedModel, Vocabulary
from kjbert.model.weights import weight_shapes
from kjbert.tasks import Regression
from kjbert.tasks.embedding import Embedding
from kjbert.tasks.sentence_encoder import SentenceEncoder


def toy_vocabulary():
    """Spells any lower-case English text, a letter at a time, and knows a few words."""
    letters = string.ascii_lowercase + string.digits
    words = ["good", "great", "bad", "awful", "red", "green", "blue", "the", "is", "was", "film"]
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    pieces = [*letters, *(f"##{c}" for c in letters), *string.punctuation]
    return Vocabulary((*special, *words, *pieces), lower_case=True)


def toy_architecture(**changes):
    arch = Architecture(len(toy_vocabulary().tokens), 16, 3, 2, 32, max_position_embeddings=128)
    return dataclasses.replace(arch, **changes)


def random_weights(arch, num_outputs=None, seed=0):
    """No weight is 0 or 1, and all are large, so that a mistake anywhere shows in the logits."""
    rng = np.random.default_rng(seed)
    return {
        name: (rng.normal(0, 0.2, shape) + name.endswith("gamma")).astype(np.float32)
        for name, shape in weight_shapes(arch, num_outputs).items()
    }


def toy_encoder(**fields):
    """A sentence encoder of one layer that reads 16 tokens, with these fields."""
    task = Embedding(encoder=SentenceEncoder(16, **fields), max_seq_length=16)
    arch = toy_architecture(num_hidden_layers=1).for_task(task)
    return TrainedModel(arch, random_weights(arch, task.num_outputs), task, toy_vocabulary())


def toy_reranker():
    """A cross-encoder of one layer that reads 32 tokens, and ends in a sigmoid."""
    arch = toy_architecture(num_hidden_layers=1)
    task = Regression(activation="sigmoid", num_texts=2, max_seq_length=32)
    return TrainedModel(arch, random_weights(arch, 1), task, toy_vocabulary())
