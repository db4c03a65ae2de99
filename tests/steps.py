"""The training step in this process, on toy examples."""

from dataclasses import replace

import numpy as np

from kjbert.config.settings import TrainingSettings
from kjbert.data.examples import Examples, JobData
from kjbert.distributed.group import ProcessGroup
from kjbert.runtime.planning.plan import CorePlan
from kjbert.tasks import SingleLabel
from kjbert.training import batches
from kjbert.training.learner import Learner
from kjbert.training.schedule import Schedule
from kjbert.training.steps.optimizers import BETA_1
from tests.toys import random_weights, toy_architecture

TASK = SingleLabel(("a", "b", "c"))
LONGEST = 40
ALONE = ProcessGroup()
# No size is a multiple of a vector's length.
ODD = toy_architecture(
    hidden_size=21, num_attention_heads=3, intermediate_size=37, num_hidden_layers=2
)
DROPPING = replace(ODD, hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.3)
STILL = replace(ODD, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def random_examples(count, seed=0, words=60, task=TASK):
    """Pairs of 2 to LONGEST tokens, which use only the first `words` ids."""
    rng = np.random.default_rng(seed)
    lengths = np.append(rng.integers(2, 22, count - 1), LONGEST)
    segments = np.concatenate([np.arange(n) > n // 2 for n in lengths]).astype(np.int8)
    labels = {
        "single_label": rng.integers(3, size=count).astype(np.int32),
        "multi_label": rng.integers(2, size=(count, 3)).astype(np.float32),
        "regression": rng.normal(size=count).astype(np.float32),
    }[task.problem_type]
    ids = rng.integers(1, words, lengths.sum()).astype(np.int32)
    return Examples(ids, segments, np.append(0, np.cumsum(lengths)), labels)


def padded_inputs(examples, indices):
    """As the stock backbone takes them."""
    mask = np.arange(LONGEST) < examples.lengths[indices, None]
    source = np.where(mask, examples.offsets[indices, None] + np.arange(LONGEST), 0)
    return {
        "token_ids": examples.token_ids[source] * mask,
        "segment_ids": examples.segment_ids[source].astype(np.int32) * mask,
        "padding_mask": mask.astype(np.int32),
    }


def use_small_micro_batches(monkeypatch):
    """From now on, a batch takes several micro-batches, as it does with a large model."""
    monkeypatch.setattr(batches, "micro_batch_tokens", lambda architecture: LONGEST)


class Run:
    """It validates on its training examples. `saved` is a step, and a checkpoint's arrays."""

    def __init__(
        self,
        examples,
        arch=STILL,
        devices=2,
        threads=1,
        task=TASK,
        saved=(0, None),
        group=ALONE,
        initial=None,
        **settings,
    ):
        usual = {"train_batch_size": 12, "learning_rate": 2e-3, "precision": "float32"}
        usual |= {"gradients": "exact"}
        self.schedule = Schedule(TrainingSettings(**usual | settings), len(examples))
        self.initial = initial or random_weights(arch, task.num_outputs)
        data, cores = (
            JobData(task, examples, {"eval": examples}),
            CorePlan(2, devices, devices * threads),
        )
        self.learner = Learner(self.schedule, arch, data, cores, 32, group)
        self.state, self.batches = self.learner.state, self.learner.batches
        self.state.step, arrays = saved
        self.learner.load({name: a.copy() for name, a in self.initial.items()}, arrays)
        self.learner.compile()

    def train(self, steps=None):
        """The losses of the next steps, or of all that are left."""
        first = self.state.step + 1
        return [
            self.learner.train(self.batches.make(n), self.schedule.learning_rate(n)).loss
            for n in range(first, first + steps if steps else self.schedule.total + 1)
        ]

    def weights(self):
        return self.state.full_weights(self.state.snapshot())

    def arrays(self):
        """A copy of what a checkpoint would hold."""
        return {name: array.copy() for name, array in self.state.to_arrays().items()}

    def logits(self, weights=None):
        return self.learner.scorer.logits(
            weights or self.weights(), self.learner.data.evals["eval"]
        )


def first_step(examples, arch, **settings):
    """The run, and the loss and gradient of one step on all examples. Adam's moment has it."""
    run = Run(examples, arch, train_batch_size=len(examples), max_grad_norm=0.0, **settings)
    (loss,), arrays = run.train(1), run.arrays()
    gradient = {name: arrays[f"first_moment/{name}"] / (1 - BETA_1) for name in run.initial}
    words = np.zeros_like(run.initial["embeddings/word"])
    words[arrays["trained_words"]] = gradient["embeddings/word"]
    return run, loss, gradient | {"embeddings/word": words}


def without_key_biases(weights):
    """Softmax cancels them, so their gradient is rounding noise, which Adam amplifies."""
    return {name: array for name, array in weights.items() if not name.endswith("key/bias")}


def assert_close(found, expected, atol, rtol=0.0):
    assert found.keys() == expected.keys()
    for name, array in found.items():
        wanted = np.reshape(expected[name], array.shape)
        np.testing.assert_allclose(array, wanted, atol=atol, rtol=rtol, err_msg=name)
