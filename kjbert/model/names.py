"""The names and shapes of weights, in kjbert and in the formats that it reads and writes.

kjbert names a weight by its layer and its part, as in `layer_3/query/kernel`. An embedding table
has no part: `embeddings/word`. A dense layer's kernel is [inputs, outputs].
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

Shapes = dict[str, tuple[int, ...]]

WORD_EMBEDDINGS = "embeddings/word"


class Names(NamedTuple):
    """What each format calls one layer that has weights. An empty name means that it has none."""

    huggingface: str
    keras: str = (
        ""  # a layer of the model, and the end of its variables' paths if it has inner layers
    )
    preset: str = ""  # the group in a KerasNLP preset's .weights.h5 file
    tf1: str = ""  # in a checkpoint of google-research/bert
    tf2: str = ""  # in a checkpoint of Model Garden


def renamed(names: Mapping[str, Names], column: str, **changes: str) -> dict[str, Names]:
    """Return the table with other names in one column. Give `embeddings/word` as `word`."""
    return {
        key: row._replace(**{column: changes.get(key.split("/")[-1], getattr(row, column))})
        for key, row in names.items()
    }


def prefixed(names: Mapping[str, Names], prefix: str) -> dict[str, Names]:
    """Return BERT's table for a model of transformers that calls its encoder `prefix`."""
    return {
        key: row._replace(huggingface=re.sub(r"^bert\.", f"{prefix}.", row.huggingface))
        for key, row in names.items()
    }


def dense_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    """Return the weights of a dense layer."""
    return {f"{name}/kernel": (inputs, outputs), f"{name}/bias": (outputs,)}


def norm_shapes(name: str, width: int) -> Shapes:
    """Return the weights of a LayerNorm."""
    return {f"{name}/gamma": (width,), f"{name}/beta": (width,)}


def keras_shape(name: str, shape: tuple[int, ...], heads: int) -> tuple[int, ...]:
    """Return a weight's shape in Keras, where attention's weights have an axis for the heads."""
    layer, part = name.split("/")[-2:]
    if layer in ("query", "key", "value"):
        return (*shape[:-1], heads, shape[-1] // heads)
    if layer == "attention_output" and part == "kernel":
        return (heads, shape[0] // heads, shape[1])
    return shape
