"""A whole model as one Keras layer, for sentence encoders and the families that KerasNLP lacks."""

from dataclasses import asdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kjbert.kernels.jax_ops import JaxOps
from kjbert.model.context import ModelInputs
from kjbert.model.dropout import Array
from kjbert.model.forward import ForwardPass
from kjbert.model.heads import head_of
from kjbert.model.ops import RowLayout
from kjbert.model.spec import Architecture
from kjbert.model.weights import weight_shapes
from kjbert.runtime.keras_import import import_keras

keras = import_keras()


@keras.saving.register_keras_serializable("kjbert")
class ForwardLayer(keras.layers.Layer):  # type: ignore[name-defined]
    """Owns a model's variables, and runs kjbert's forward pass on examples padded at their end.

    `architecture` has the fields of an `Architecture`.
    """

    def __init__(self, architecture: dict[str, Any], num_outputs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.architecture, self.num_outputs = Architecture(**architecture), num_outputs
        self.frozen = 0  # see `ForwardContext.frozen`
        self.seed_generator = keras.random.SeedGenerator()
        for name, shape in weight_shapes(self.architecture, num_outputs).items():
            self.add_weight(shape, "zeros", name=name.replace("/", "."))
        self.built = True

    def variables_by_name(self) -> dict[str, Any]:
        """Return the variables under the names of `weight_shapes`."""
        return {variable.name.replace(".", "/"): variable for variable in self.weights}

    def new_inputs(self) -> dict[str, Any]:
        """Return the symbolic inputs that a KerasNLP backbone would have."""
        segments = ["segment_ids"] if self.architecture.type_vocab_size else []
        names = ("token_ids", *segments, "padding_mask")
        return {name: keras.Input((None,), dtype="int32", name=name) for name in names}

    def call(self, inputs: dict[str, Array], training: bool = False) -> Array:
        arch, ids = self.architecture, inputs["token_ids"]
        weights = {name: variable.value for name, variable in self.variables_by_name().items()}
        per_token = head_of(arch).per_token

        def one_example(ids: Array, segments: Array, length: Array, keys: Array) -> Array:
            rows = RowLayout(length, keys, 1, jnp.stack([0, length]))
            head_rows = rows if per_token else RowLayout(1, keys[:1], 1, np.arange(2))
            example = ModelInputs(ids, np.arange(len(ids)), segments, rows, head_rows, len(ids))
            logits = ForwardPass(arch, JaxOps(), weights, example, training, self.frozen).logits()
            return logits if per_token else logits[0]

        keys = jnp.zeros_like(ids)
        if training:
            keys = keras.random.randint(ids.shape, 0, 2**31 - 1, seed=self.seed_generator)
        segments, lengths = inputs.get("segment_ids", ids), inputs["padding_mask"].sum(1)
        return jax.vmap(one_example)(ids, segments, lengths, keys.astype(np.uint32))

    def compute_output_spec(self, inputs: dict[str, Any], training: bool = False) -> Any:
        head = head_of(self.architecture)
        axes = (None, None) if head.per_token else (None,)
        return keras.KerasTensor((*axes, head.logit_count(self.architecture, self.num_outputs)))

    def get_config(self) -> dict[str, Any]:
        config = {"architecture": asdict(self.architecture), "num_outputs": self.num_outputs}
        return super().get_config() | config
