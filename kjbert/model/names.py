"""The names and shapes of weights, in kjbert and in the formats that it reads and writes.

kjbert names a weight by its layer and its part, as in `layer_3/query/kernel`. An embedding table
has no part: `embeddings/word`. A dense layer's kernel is [inputs, outputs].
"""

import re
from collections.abc import Mapping

Shapes = dict[str, tuple[int, ...]]
# For each format, what it calls each layer or embedding table. The formats are:
# - "huggingface": a module of transformers' model;
# - "keras": a layer of the Keras model, followed by its inner layers;
# - "preset": a group in a KerasNLP preset's .weights.h5 file;
# - "tf1" and "tf2": a scope in a checkpoint of google-research/bert, and of Model Garden.
# "layer" is the prefix for all that lies in a transformer layer, with {} for the layer's number.
Names = Mapping[str, Mapping[str, str]]

WORD_EMBEDDINGS = "embeddings/word"


def renamed(names: Names, prefix: str, **changes: Mapping[str, str]) -> Names:
    """Derive a variant's names from BERT's, with `changes` for each format.

    `prefix` is what transformers calls the encoder. TensorFlow's formats are left out.
    """
    huggingface = {k: re.sub(r"^bert\.", f"{prefix}.", v) for k, v in names["huggingface"].items()}
    tables = {"huggingface": huggingface, "keras": names["keras"], "preset": names["preset"]}
    return {name: {**table, **changes.get(name, {})} for name, table in tables.items()}


def dense_shapes(name: str, inputs: int, outputs: int) -> Shapes:
    """Return the shapes of the weights of a dense layer."""
    return {f"{name}/kernel": (inputs, outputs), f"{name}/bias": (outputs,)}


def norm_shapes(name: str, width: int) -> Shapes:
    """Return the shapes of the weights of a LayerNorm."""
    return {f"{name}/gamma": (width,), f"{name}/beta": (width,)}
