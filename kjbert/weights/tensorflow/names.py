"""Finds BERT's weights among the keys of google-research/bert (TF1) and Model Garden (TF2)."""

import itertools
import re
from collections.abc import Collection

from kjbert.model.heads import PRETRAINED_HEADS, head_of
from kjbert.model.spec import Architecture
from kjbert.model.weights import name_in_format, weight_shapes

_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
_NUMBERED = "layer_with_weights-"


def map_names(keys: Collection[str]) -> dict[str, str]:
    """kjbert's name -> the checkpoint's key. Optimizer state and other heads are left out."""
    root = _tf2_root(keys)
    found = {_usual(key, root): key for key in keys}
    queries = (_spellings(root, i + 1)[f"layer_{i}/query/kernel"] for i in itertools.count())
    layers = next(i for i, query in enumerate(queries) if query not in found)
    mapped = {
        name: key
        for name, usual in _spellings(root, layers).items()
        if (key := found.get(usual) or found.get(name))
    }
    # SQuAD's span head stands where a classifier's would, in a model that has no pooler.
    return {n: key for n, key in mapped.items() if "pooler/kernel" in mapped or "head/" not in n}


def spell(name: str, keys: Collection[str], num_layers: int) -> str:
    """The key that a weight would have in a checkpoint with these keys."""
    return _spellings(_tf2_root(keys), num_layers)[name]


def _spellings(root: str | None, num_layers: int) -> dict[str, str]:
    """The usual key of each weight, whatever the model's sizes."""
    arch = Architecture(0, 0, num_layers, 0, 0)
    keys, numbers = dict[str, str](), dict[str, int]()
    for head in PRETRAINED_HEADS if root is None else ():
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
    """The encoder's place: model/, encoder/, or model/layer_with_weights-0/ in a classifier."""
    ending = f"{_NUMBERED}3/gamma{_VALUE}"
    roots = [key.removesuffix(ending) for key in keys if key.endswith(ending)]
    return min(roots, key=len, default=None)


def _usual(key: str, root: str | None) -> str:
    """A key as `_spellings` has it, or kjbert's name for a weight outside the encoder's place."""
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
