"""Finds BERT's weights among the keys of google-research/bert (TF1) and Model Garden (TF2)."""

import itertools
import re
from collections.abc import Collection

from kjbert.model.heads import PRETRAINED_HEADS, head_of, output_layer
from kjbert.model.spec import Architecture
from kjbert.model.weights import name_in_format, weight_shapes

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_NUMBERED = "layer_with_weights-"


def map_names(keys: Collection[str]) -> dict[str, str]:
    """Map kjbert's weight names to a checkpoint's keys. Optimizer state is left out."""
    root = _tf2_root(keys)
    by_key = {_normalized(key, root): key for key in keys}
    queries = (_usual_keys(root, i + 1)[f"layer_{i}/query/kernel"] for i in itertools.count())
    layers = next(i for i, query in enumerate(queries) if query not in by_key)
    mapped = {
        name: key
        for name, usual in _usual_keys(root, layers).items()
        if (key := by_key.get(usual) or by_key.get(name))
    }
    # SQuAD's span head stands where a classifier's would, in a model that has no pooler.
    ignored = () if "pooler/kernel" in mapped else output_layer.WEIGHTS
    return {name: key for name, key in mapped.items() if name not in ignored}


def spell(name: str, keys: Collection[str], num_layers: int) -> str:
    """Return the key that a weight would have in a checkpoint with these keys."""
    return _usual_keys(_tf2_root(keys), num_layers)[name]


def _usual_keys(root: str | None, num_layers: int) -> dict[str, str]:
    """Return the usual key of each weight. `root` is that of `_tf2_root`, and None for TF1."""
    arch = Architecture(0, 0, num_layers, 0, 0)
    keys, numbers = dict[str, str](), dict[str, int]()
    if root is None:
        for head in PRETRAINED_HEADS:
            keys.update(head.tf1_variables)
    for name in weight_shapes(arch, 0):
        layer, part = name_in_format(arch, name, "tf1" if root is None else "tf2")
        if variable := head_of(arch).tf1_variables.get(name):
            keys[name] = variable if root is None else name
        elif root is None:
            keys[name] = layer if part == "embeddings" else f"{layer}/{part}"
        else:
            # TF2 numbers the layers in their order. A transformer layer counts as one.
            outer = name.split("/")[0] if layer else name.removesuffix(f"/{part}")
            number = numbers.setdefault(outer, len(numbers))
            keys[name] = "/".join(filter(None, [f"{root}{_NUMBERED}{number}", layer, part]))
    return keys


def _tf2_root(keys: Collection[str]) -> str | None:
    """Return the encoder's prefix in a TF2 checkpoint, such as model/, or None for TF1."""
    ending = f"{_NUMBERED}3/gamma{_VALUE}"
    roots = [key.removesuffix(ending) for key in keys if key.endswith(ending)]
    return min(roots, key=len, default=None)


def _normalized(key: str, root: str | None) -> str:
    """Return a key as `_usual_keys` has it, or kjbert's name for a weight outside `root`."""
    if root is None:
        return key
    # Later releases moved the output projection into the attention layer.
    path = key.replace("_attention_layer/_output_dense", "_attention_output_dense")
    # One of the published encoders reaches its pooler through the pre-training head.
    path = re.sub(r"^(.+/)?next_sentence\.\.pooler_dense/", "pooler/", path)
    if root.endswith(f"{_NUMBERED}0/"):
        head = re.escape(root.removesuffix("0/")) + rf"1/({_NUMBERED}0/|out_proj/)?"
        path = re.sub(f"^{head}", "head/", path)
    return path.removesuffix(_VALUE)
