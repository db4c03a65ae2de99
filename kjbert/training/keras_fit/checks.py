"""Refuses arguments of `compile()` and `fit()` that kjbert's step would silently get wrong."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from kjbert.data.examples import Examples
from kjbert.errors import InputError
from kjbert.keras_bridge.classifier import Classifier, keras
from kjbert.model.dropout import Array
from kjbert.model.weights import weight_shapes

_MEANS = ("sum_over_batch_size", "mean")
_PLAIN_KERAS = "For that, train keras.Model(model.input, model.output), which is plain Keras."


def check_compiled(model: Classifier) -> None:
    """Raise InputError if the model's loss, optimizer or layers need what the step lacks."""
    loss, optimizer = model.loss, model.optimizer
    if loss is None or optimizer is None:
        raise InputError("Training needs an optimizer and a loss. Give compile() both.")
    reduction = getattr(loss, "reduction", _MEANS[0])
    config = loss.get_config() if isinstance(loss, keras.Loss) else {}
    layers = (model, *model.layers, *getattr(model.backbone, "layers", ()))
    for what, is_used in {
        "a list or dict of losses": keras.tree.is_nested(loss),
        f"a loss with reduction={reduction!r}": reduction not in _MEANS,
        "a loss with ignore_class": config.get("ignore_class") is not None,
        "loss scaling": isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        or optimizer.loss_scale_factor,
        "run_eagerly=True or jit_compile=False": model.run_eagerly or not model.jit_compile,
        "a regularizer": any(variable.regularizer for variable in model.weights)
        or any(layer.activity_regularizer for layer in layers),
        "LoRA or quantized weights": len(model.weights)
        != len(weight_shapes(model.architecture, model.num_outputs)),
    }.items():
        if is_used:
            raise InputError(f"kjbert's step cannot train with {what}. {_PLAIN_KERAS}")


def check_separable(model: Classifier, labels: Array, losses: Callable[..., Array]) -> None:
    """Raise InputError unless a batch's loss is the mean of its examples' `losses`.

    The step computes the loss one example at a time, and so cannot couple the examples.
    """
    logits = np.random.default_rng(0).uniform(0.1, 0.9, (len(labels), model.num_outputs))

    def both(labels: Array, logits: Array) -> tuple[Array, Array]:
        return model.compute_loss(None, labels, logits), losses((labels, True), logits).mean()

    whole, mean = jax.jit(both)(labels, logits.astype(np.float32))
    if not np.isclose(whole, mean, rtol=1e-4, atol=1e-6, equal_nan=True):
        raise InputError(
            "kjbert's step cannot train with a loss that is not the mean of each example's own. "
            + _PLAIN_KERAS
        )


def unpadded_examples(model: Classifier, x: Any, y: Any, sample_weight: Any) -> Examples:
    """Check a padded batch and return its examples. JAX would not notice an id out of range."""
    has_inputs = isinstance(x, dict) and x.keys() >= model.input.keys()
    if not has_inputs or y is None or keras.tree.is_nested(y):
        raise InputError(
            f"fit() takes a dict of {', '.join(model.input)}, as model.tokenize gives it, and an "
            "array of labels."
        )
    real, arch, y = np.asarray(x["padding_mask"], bool), model.architecture, np.asarray(y)
    if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
        raise InputError("Each row of padding_mask must start with a token. Pad on the right.")
    ids = np.asarray(x["token_ids"])[real]
    segments = np.asarray(x["segment_ids"])[real] if arch.type_vocab_size else np.zeros_like(ids)
    for name, values, limit in (
        ("token id", ids, arch.vocab_size),
        ("segment id", segments, arch.type_vocab_size or 1),
        ("position", real.sum(1) - 1, arch.max_position_embeddings),
    ):
        if not 0 <= values.min() <= values.max() < limit:
            raise InputError(f"A {name} is not between 0 and {limit - 1}. Use model.tokenize.")
    if _is_sparse(model.loss) and not np.isin(y, range(model.num_outputs)).all():
        raise InputError(
            f"A label is not a whole number between 0 and {model.num_outputs - 1}. Correct it, or "
            "raise num_labels."
        )
    weights = None if sample_weight is None else np.asarray(sample_weight, np.float32).reshape(-1)
    if weights is not None and len(weights) != len(real):
        raise InputError("sample_weight must hold one number for each example.")
    return Examples(ids, segments, np.append(0, np.cumsum(real.sum(1))), y, weights)


def _is_sparse(loss: Any) -> bool:
    function = keras.losses.sparse_categorical_crossentropy
    named = loss in (function, function.__name__)
    return named or isinstance(loss, keras.losses.SparseCategoricalCrossentropy)
