"""The Keras model that kjbert trains: its `fit()` runs kjbert's step."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from kjbert.data.examples import Examples
from kjbert.distributed.group import ProcessGroup
from kjbert.keras_bridge.classifier import Classifier, keras
from kjbert.kernels.build import library_path
from kjbert.kernels.choice import (
    choose_gradients,
    choose_instruction_set,
    choose_precision,
    sampling_for,
)
from kjbert.kernels.library import Team
from kjbert.model.dropout import Array
from kjbert.model.weights import weight_shapes
from kjbert.runtime.mesh import REPLICATED, local_mesh
from kjbert.runtime.start import running_plan
from kjbert.training.batches import BatchLayout, make_batch
from kjbert.training.keras_fit.checks import check_compiled, check_separable, packed
from kjbert.training.steps.common import Arrays, Objective, State, slot_spec
from kjbert.training.steps.native_gradient import NativeGradient, NativeModelSpec
from kjbert.training.steps.optimizers import KerasUpdate
from kjbert.training.steps.xla import DeviceGradient, PackedEncoder, XlaStep, autodiff_gradient


@keras.saving.register_keras_serializable("kjbert", "Classifier")
class Trainable(Classifier):
    """It takes the backbone's inputs and returns logits. Only training is packed and split."""

    kernels, precision, gradients, num_devices = "auto", "auto", "auto", 0
    tokenize: Callable[..., dict[str, np.ndarray]]

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:  # type: ignore[has-type]
            self.train_function = _TrainFunction(self).__call__

    def names_of(self, variables: Sequence[Any]) -> list[Any]:
        """None for a variable that is no weight."""
        names = {id(variable): name for name, variable in self.variables_by_name().items()}
        return [names.get(id(variable)) for variable in variables]

    def get_config(self) -> dict[str, Any]:
        own = {"kernels": self.kernels, "precision": self.precision, "gradients": self.gradients}
        return super().get_config() | own

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        chosen = config.pop("kernels"), config.pop("precision"), config.pop("gradients", "exact")
        model = super().from_config(config)
        model.kernels, model.precision, model.gradients = chosen
        return model


class _TrainFunction:
    """Takes Keras's state and batches, with the model's own loss, metrics and optimizer."""

    def __init__(self, model: Trainable) -> None:
        check_compiled(model)
        plan, instruction_set = running_plan(), choose_instruction_set(model.kernels)
        plan = dataclasses.replace(plan, devices=model.num_devices or plan.devices)
        self._model, self._mesh = model, local_mesh(plan.devices)
        self._library, self._precision = (
            instruction_set and library_path(instruction_set),
            choose_precision(model.precision, instruction_set),
        )
        self._sampling = sampling_for(choose_gradients(model.gradients, instruction_set))
        self._team = self._library and Team(self._library, plan.devices, plan.threads_per_device)
        self._weights: Any = model.names_of(model.trainable_variables)
        self._others = model.names_of(model.non_trainable_variables)
        self._slots = [str(i) for i in range(len(model.optimizer.variables))]
        self._seed, self._calls = random.randrange(2**31), 0  # keras.utils.set_random_seed sets it
        self._most = (0, 0)  # examples of a batch, and tokens of an example, so far
        self._separable = False  # whether the loss is known to be
        self._update_metrics = jax.jit(self._with_batch)

    def __call__(self, keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        try:
            given = itertools.islice(iterator, self._model.steps_per_execution - 1)
            batches = [self._checked(data) for data in (next(iterator), *given)]
        except BaseException:
            self._give_back(keras_state)
            raise
        weights, others, slots, metrics = keras_state
        # An optimizer's moving average ends as the weight's own array, and XLA crashes when it is
        # given one array twice to use up.
        taken = set(map(id, weights))
        slots = [jnp.copy(array) if id(array) in taken else array for array in slots]
        # A callback or Keras itself may have assigned values that lie elsewhere.
        mesh = self._mesh
        weights, others = jax.device_put((weights, others), NamedSharding(mesh, REPLICATED))
        slots = jax.device_put(
            slots, [NamedSharding(mesh, slot_spec(a.shape, mesh)) for a in slots]
        )
        named = zip(self._weights, weights, strict=True)
        state = State(dict(named), dict(zip(self._slots, slots, strict=True)))
        frozen = {name: value for name, value in zip(self._others, others, strict=True) if name}
        for examples, length in batches:
            state, logits = self._train(state, frozen, examples, length)
            logs, metrics = self._update_metrics(metrics, examples.labels, logits, examples.weights)
        weights = [state.weights[name] for name in self._weights]
        return logs, (weights, others, [state.slots[name] for name in self._slots], metrics)

    def _checked(self, data: Any) -> tuple[Examples, int]:
        """The examples, and the length that they were padded to."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        examples = packed(self._model, x, y, sample_weight)
        if not self._separable and len(examples) > 1:
            check_separable(self._model, examples.labels, self._losses)
            self._separable = True
        return examples, np.shape(x["token_ids"])[1]

    def _give_back(self, keras_state: Any) -> None:
        """`fit()` empties the variables, and an error in its first step would leave them so."""
        model = self._model
        variables = (
            *(model.trainable_variables, model.non_trainable_variables),
            *(model.optimizer.variables, model.metrics_variables),
        )
        for variable, value in zip(
            itertools.chain(*variables), itertools.chain(*keras_state), strict=True
        ):
            variable.assign(value)

    def _train(
        self, state: State, frozen: Arrays, examples: Examples, length: int
    ) -> tuple[State, Array]:
        """The next state, and the logits."""
        count = len(examples)
        self._make_room(state, count, length)
        self._calls += 1
        batch, owners = make_batch(
            examples,
            np.arange(count),
            self._layout,
            slice(None),
            self._seed,
            self._calls,
            1 / count,
        )
        real = owners >= 0
        targets = batch.targets._replace(labels=(batch.targets.labels, real))
        state, result = self._step(state, frozen, batch._replace(targets=targets))
        if self._team:
            self._team.check()
        return state, np.asarray(result.logits)[real][np.argsort(owners[real])]

    def _make_room(self, state: State, examples: int, length: int) -> None:
        """Compile anew only for a batch that is larger or longer than all before."""
        examples, length = most = max(examples, self._most[0]), max(length, self._most[1])
        if self._most == most:
            return
        model, self._most, arch = self._model, most, self._model.architecture
        sizes = {"tokens": examples * length, "examples": examples, "longest": length}
        engine, objective = "native" if self._team else "xla", Objective(self._losses)
        self._layout: BatchLayout = BatchLayout.plan(arch, None, engine, self._mesh.size, **sizes)
        encoder = PackedEncoder(arch, self._precision, length)
        gradient: DeviceGradient = partial(
            autodiff_gradient, encoder, objective, self._layout.tile, model.num_outputs
        )
        if self._library and self._team:
            shapes = weight_shapes(arch, model.num_outputs)
            how = self._precision, self._sampling
            spec = NativeModelSpec(self._library, arch, shapes, self._weights, *how)
            gradient = NativeGradient(spec, objective, self._layout, self._team)
        update = KerasUpdate(model.optimizer, self._weights, self._slots)
        self._step = XlaStep(gradient, update, self._mesh, state, ProcessGroup())

    def _losses(self, labels: tuple[Array, Array], logits: Array) -> Array:
        """The labels come with whether each place is real: an empty one's loss may be NaN."""
        given, real = labels
        each = jax.vmap(lambda y, x: self._model.compute_loss(None, y[None], x[None]))
        return jnp.where(real, each(given, logits), 0)

    def _with_batch(self, values: Any, y: Array, logits: Array, weights: Any) -> Any:
        model, variables = self._model, self._model.metrics_variables
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            tracker = next(metric for metric in model.metrics if metric.name == "loss")
            tracker.update_state(
                model.compute_loss(None, y, logits, weights), sample_weight=len(logits)
            )
            logs = model.compute_metrics(None, y, logits, weights)
            return logs, [variable.value for variable in variables]
