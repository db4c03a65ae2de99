"""The Keras model that kjbert trains: its `fit()` runs kjbert's step."""

import dataclasses
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from kjbert.data.examples import Examples
from kjbert.data.packing import Capacity, balance
from kjbert.errors import InputError
from kjbert.kernels.choice import choose_form, choose_precision, make_ops
from kjbert.kernels.dropout import Array
from kjbert.model.classifier import Classifier, keras
from kjbert.model.encoder import PackedEncoder
from kjbert.runtime.mesh import local_mesh
from kjbert.runtime.start import running_plan
from kjbert.training.batches import make_batch, plan_capacity
from kjbert.training.optimizers import KerasUpdate
from kjbert.training.step import Recipe, State, Step


@keras.saving.register_keras_serializable("kjbert", "Classifier")
class Trainable(Classifier):
    """It takes the backbone's inputs and returns logits. Only training is packed and split."""

    kernels, precision, num_devices = "auto", "auto", 0
    tokenize: Callable[..., dict[str, np.ndarray]]

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:  # type: ignore[has-type]
            self.train_function = _TrainFunction(self).__call__

    def names_of(self, variables: Sequence[Any]) -> list[str | None]:
        """None for a variable that is no weight."""
        names = {id(variable): name for name, variable in self.variables_by_name().items()}
        return [names.get(id(variable)) for variable in variables]


class _TrainFunction:
    """Takes Keras's state and batches, with the model's own loss, metrics and optimizer."""

    def __init__(self, model: Trainable) -> None:
        if model.loss is None:
            raise InputError("The model was compiled without a loss. Give compile() one.")
        plan, form = running_plan(), choose_form(model.kernels)
        plan = dataclasses.replace(plan, devices=model.num_devices or plan.devices)
        self._model, self._mesh = model, local_mesh(plan.devices)
        self._loss = keras.losses.get(model.loss)
        self._ops = make_ops(form, choose_precision(model.precision, form), plan.threads_a_device)
        self._weights: Any = model.names_of(model.trainable_variables)
        self._others = model.names_of(model.non_trainable_variables)
        self._slots = [str(i) for i in range(len(model.optimizer.variables))]
        self._seed, self._calls = random.randrange(2**31), 0  # keras.utils.set_random_seed sets it
        self._most = (0, 0, 0)  # a device's tokens and examples, and the longest, so far
        self._update_metrics = jax.jit(self._with_batch)

    def __call__(self, keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        weights, others, slots, metrics = keras_state
        named = zip(self._weights, weights, strict=True)
        state = State(dict(named), dict(zip(self._slots, slots, strict=True)))
        frozen = {name: value for name, value in zip(self._others, others, strict=True) if name}
        logs = None
        for data in iterator:  # as many as `steps_per_execution`
            x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
            examples = _packed(self._model, x, y, sample_weight)
            shares = balance(np.arange(len(examples)), examples.lengths, self._mesh.size)
            self._make_room(state, len(shares[0]), np.shape(x["token_ids"])[1])
            self._calls += 1
            batch, places = make_batch(
                examples, shares, self._capacity, self._seed, self._calls, 1 / len(examples)
            )
            state, outcome = self._step(state, frozen, batch)
            loss, logits = np.asarray(outcome.losses).sum(), np.asarray(outcome.logits)[places >= 0]
            logits = logits[np.argsort(places[places >= 0])]
            logs, metrics = self._update_metrics(metrics, loss, y, logits, sample_weight)
        if logs is None:
            raise StopIteration
        weights, slots = (
            [state.weights[n] for n in self._weights],
            [state.slots[n] for n in self._slots],
        )
        return logs, (weights, others, slots, metrics)

    def _make_room(self, state: State, examples: int, length: int) -> None:
        """Compile anew only for a batch that is larger or longer than all before."""
        examples, length = max(examples, self._most[1]), max(length, self._most[2])
        if self._most != (most := (examples * length, examples, length)):
            model, self._most = self._model, most
            self._capacity: Capacity = plan_capacity(model.architecture, *most)
            encoder = PackedEncoder(model.architecture, self._ops, length)
            update = KerasUpdate(model.optimizer, self._weights, self._slots)
            self._step = Step(Recipe(self._mesh, encoder, self._losses, update), state)

    def _losses(self, labels: Array, logits: Array) -> Array:
        return jax.vmap(lambda y, x: self._loss(y[None], x[None]).mean())(labels, logits)

    def _with_batch(self, values: Any, loss: Array, y: Array, logits: Array, weights: Any) -> Any:
        model, variables = self._model, self._model.metrics_variables
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            tracker = next(metric for metric in model.metrics if metric.name == "loss")
            tracker.update_state(loss, sample_weight=len(logits))
            logs = model.compute_metrics(None, y, logits, weights)
            return logs, [variable.value for variable in variables]


def _packed(model: Trainable, x: Any, y: Any, sample_weight: Any) -> Examples:
    """A padded batch without its padding. JAX would not notice an id that has no embedding."""
    if not isinstance(x, dict) or y is None:
        raise InputError(
            "fit() takes a dict of token_ids, segment_ids and padding_mask, as model.tokenize "
            "gives it, and labels."
        )
    real, arch = np.asarray(x["padding_mask"], bool), model.architecture
    if not real[:, 0].all() or (real[:, 1:] > real[:, :-1]).any():
        raise InputError("Each row of padding_mask must start with a token. Pad on the right.")
    ids, segments = np.asarray(x["token_ids"])[real], np.asarray(x["segment_ids"])[real]
    for name, values, limit in (
        ("token id", ids, arch.vocab_size),
        ("segment id", segments, arch.type_vocab_size),
        ("position", real.sum(1) - 1, arch.max_position_embeddings),
    ):
        if not 0 <= values.min() <= values.max() < limit:
            raise InputError(f"A {name} is not between 0 and {limit - 1}. Use model.tokenize.")
    weights = None if sample_weight is None else np.asarray(sample_weight, np.float32).reshape(-1)
    return Examples(ids, segments, np.append(0, np.cumsum(real.sum(1))), np.asarray(y), weights)
