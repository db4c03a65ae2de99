"""The Keras model that kjbert trains: its `fit()` runs kjbert's step."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from kjbert.data.examples import Examples
from kjbert.distributed.group import ProcessGroup
from kjbert.keras_bridge.classifier import Classifier, keras
from kjbert.kernels import choice
from kjbert.kernels.backward import TrainingOps
from kjbert.kernels.build import library_path
from kjbert.kernels.library import Team
from kjbert.model.dropout import Array
from kjbert.model.weights import weight_shapes
from kjbert.runtime.mesh import REPLICATED, local_mesh
from kjbert.runtime.start import running_plan
from kjbert.training.batches import BatchLayout, make_batch
from kjbert.training.keras_fit.checks import check_compiled, check_separable, unpadded_examples
from kjbert.training.steps.common import Arrays, Objective, StepState, slot_spec
from kjbert.training.steps.native_gradient import NativeGradient
from kjbert.training.steps.optimizers import KerasUpdate
from kjbert.training.steps.xla import AutodiffGradient, DeviceGradient, PackedEncoder, XlaStep


@keras.saving.register_keras_serializable("kjbert", "Classifier")
class Trainable(Classifier):
    """A Keras model from the backbone's inputs to logits, which `fit()` trains without padding."""

    kernels, precision, gradients, num_devices = "auto", "auto", "auto", 0
    tokenize: Callable[..., dict[str, np.ndarray]]

    def make_train_function(self, force: bool = False) -> None:
        if self.train_function is None or force:  # type: ignore[has-type]
            self.train_function = _TrainFunction(self).__call__

    def names_of(self, variables: Sequence[Any]) -> list[Any]:
        """Return kjbert's name for each of the model's `variables`, or None if it is no weight."""
        names = {id(variable): name for name, variable in self.variables_by_name().items()}
        return [names.get(id(variable)) for variable in variables]

    def get_config(self) -> dict[str, Any]:
        names = "kernels", "precision", "gradients"
        return super().get_config() | {name: getattr(self, name) for name in names}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        chosen = config.pop("kernels"), config.pop("precision"), config.pop("gradients", "exact")
        model = super().from_config(config)
        model.kernels, model.precision, model.gradients = chosen
        return model


class _TrainFunction:
    """Replaces Keras's train function. It uses the model's own loss, metrics and optimizer."""

    _layout: BatchLayout

    def __init__(self, model: Trainable) -> None:
        check_compiled(model)
        plan, instruction_set = running_plan(), choice.choose_instruction_set(model.kernels)
        plan = dataclasses.replace(plan, devices=model.num_devices or plan.devices)
        self._model, self._mesh = model, local_mesh(plan.devices)
        self._precision = choice.choose_precision(
            model.precision, instruction_set, model.architecture
        )
        self._gradients = choice.choose_gradients(
            model.gradients, instruction_set, model.architecture
        )
        self._library = instruction_set and library_path(instruction_set)
        self._team = self._library and Team(self._library, plan.devices, plan.threads_per_device)
        self._weights: Any = model.names_of(model.trainable_variables)
        self._untrained = model.names_of(model.non_trainable_variables)
        self._slots = [str(i) for i in range(len(model.optimizer.variables))]
        self._seed, self._calls = random.randrange(2**31), 0  # keras.utils.set_random_seed sets it
        self._largest = (0, 0)  # the largest batch size and the longest padded length so far
        self._separable = False  # whether `check_separable` has passed
        self._update_metrics = jax.jit(self._metrics_after)

    def __call__(self, keras_state: Any, iterator: Iterator[Any]) -> tuple[dict[str, Any], Any]:
        try:
            more = itertools.islice(iterator, self._model.steps_per_execution - 1)
            batches = [self._checked(data) for data in (next(iterator), *more)]
        except BaseException:
            self._restore_variables(keras_state)
            raise
        weights, untrained, slots, metrics = keras_state
        # An optimizer's moving average ends as the weight's own array, and XLA crashes when it is
        # donated one array twice.
        taken = set(map(id, weights))
        slots = [jnp.copy(array) if id(array) in taken else array for array in slots]
        # A callback or Keras itself may have assigned values with another sharding.
        mesh = self._mesh
        weights, untrained = jax.device_put((weights, untrained), NamedSharding(mesh, REPLICATED))
        shardings = [NamedSharding(mesh, slot_spec(slot.shape, mesh)) for slot in slots]
        slots = jax.device_put(slots, shardings)
        named = zip(self._weights, weights, strict=True)
        state = StepState(dict(named), dict(zip(self._slots, slots, strict=True)))
        frozen = {
            name: value for name, value in zip(self._untrained, untrained, strict=True) if name
        }
        for examples, length in batches:
            state, logits = self._train(state, frozen, examples, length)
            logs, metrics = self._update_metrics(metrics, examples.labels, logits, examples.weights)
        weights = [state.weights[name] for name in self._weights]
        return logs, (weights, untrained, [state.slots[name] for name in self._slots], metrics)

    def _checked(self, data: Any) -> tuple[Examples, int]:
        """Return a batch's examples, and the length that they were padded to."""
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
        examples = unpadded_examples(self._model, x, y, sample_weight)
        if not self._separable and len(examples) > 1:
            check_separable(self._model, examples.labels, self._losses)
            self._separable = True
        return examples, np.shape(x["token_ids"])[1]

    def _restore_variables(self, keras_state: Any) -> None:
        """`fit()` empties the variables, and an error in its first step would leave them so."""
        model = self._model
        variables = [*model.trainable_variables, *model.non_trainable_variables]
        variables += [*model.optimizer.variables, *model.metrics_variables]
        for variable, value in zip(variables, itertools.chain(*keras_state), strict=True):
            variable.assign(value)

    def _train(
        self, state: StepState, frozen: Arrays, examples: Examples, length: int
    ) -> tuple[StepState, Array]:
        """Take one step, and return the next state and the logits in the examples' order."""
        count = len(examples)
        self._build_step(state, count, length)
        self._calls += 1
        indices, all_devices = np.arange(count), slice(None)
        batch, owners = make_batch(
            examples, indices, self._layout, all_devices, self._seed, self._calls, 1 / count
        )
        real = owners >= 0
        targets = batch.targets._replace(labels=(batch.targets.labels, real))
        state, result = self._step(state, frozen, batch._replace(targets=targets))
        if self._team:
            self._team.check()
        return state, np.asarray(result.logits)[real][np.argsort(owners[real])]

    def _build_step(self, state: StepState, examples: int, length: int) -> None:
        """Build the step anew if this batch is larger or longer than all before it."""
        examples, length = max(examples, self._largest[0]), max(length, self._largest[1])
        if self._largest == (examples, length):
            return
        model, arch, self._largest = self._model, self._model.architecture, (examples, length)
        sizes = {"tokens": examples * length, "examples": examples, "longest": length}
        engine, objective = "native" if self._team else "xla", Objective(self._losses)
        self._layout = layout = BatchLayout.plan(arch, None, engine, self._mesh.size, **sizes)
        gradient: DeviceGradient
        if (library := self._library) and (team := self._team):
            shapes, capacity = weight_shapes(arch, model.num_outputs), layout.whole._asdict()
            sampling, threads = choice.sampling_for(self._gradients, arch), team.all_threads
            ops = TrainingOps(
                library, self._precision, shapes, self._weights, capacity, sampling, threads
            )
            gradient = NativeGradient(ops, team, layout, arch, objective)
        else:
            encoder = PackedEncoder(arch, self._precision, length)
            gradient = AutodiffGradient(encoder, objective, layout.tile, model.num_outputs)
        update = KerasUpdate(model.optimizer, self._weights, self._slots)
        self._step = XlaStep(gradient, update, self._mesh, state, ProcessGroup())

    def _losses(self, labels: tuple[Array, Array], logits: Array) -> Array:
        """Return each label's loss. `labels` comes with a mask, since padding may give NaN."""
        given, real = labels
        each = jax.vmap(lambda y, x: self._model.compute_loss(None, y[None], x[None]))
        return jnp.where(real, each(given, logits), 0)

    def _metrics_after(self, values: Any, y: Array, logits: Array, weights: Any) -> Any:
        """Return the logs and the metrics' variables after one more batch."""
        model, variables = self._model, self._model.metrics_variables
        with keras.StatelessScope(list(zip(variables, values, strict=True))):
            tracker = next(metric for metric in model.metrics if metric.name == "loss")
            loss = model.compute_loss(None, y, logits, weights)
            tracker.update_state(loss, sample_weight=len(logits))
            logs = model.compute_metrics(None, y, logits, weights)
            return logs, [variable.value for variable in variables]
