"""The model as XLA compiles it, for where a program of native kernels cannot run."""

from functools import partial

from kjbert.data.tokenizer import MOST_WINDOWED_TOKENS
from kjbert.inference.gathering import Runner
from kjbert.inference.scorer import Forward, Scorer, packed_capacity
from kjbert.kernels.ops import Ops
from kjbert.kernels.plain import PlainOps
from kjbert.model.encoder import PackedEncoder
from kjbert.model.stock import StockEncoder
from kjbert.model.windows import encoder_for
from kjbert.runtime.mesh import local_mesh
from kjbert.spec import TrainedModel


class CompiledModel:
    """Without `ops`, the logits are those of the stock backbone."""

    def __init__(self, model: TrainedModel, ops: Ops | None, devices: int, batch_size: int) -> None:
        arch, task, self._mesh = model.architecture, model.task, local_mesh(devices)
        longest = MOST_WINDOWED_TOKENS if task.window else task.max_seq_length
        self._capacity = packed_capacity(longest, batch_size)
        packed = partial(PackedEncoder, arch, ops or PlainOps("float32"))
        encoder = self._packed = encoder_for(task, longest, packed)
        if ops is None:
            from kjbert.model.classifier import Classifier

            stock = Classifier.without_values(arch, task.num_outputs)
            encoder = encoder_for(task, longest, partial(StockEncoder, stock))
        self._scorer = Scorer(task, encoder, self._mesh, longest, batch_size)
        self._weights = self._scorer.placed(model.weights)

    def runner(self, pooling: str | None, halved: bool = False) -> Runner:
        """As `NativeModel`'s. XLA shares its threads out by itself."""
        if pooling is None:
            return self._scorer.runner(self._weights)
        vectors = partial(self._packed.vectors, pooling=pooling)
        return Forward(vectors, self._mesh, self._capacity).runner(self._weights)
