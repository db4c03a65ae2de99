"""A sentence encoder's training step in this process."""

from kjbert.config.settings import TrainingSettings
from kjbert.model.weights import weight_shapes
from kjbert.runtime.planning.plan import CorePlan
from kjbert.training.learner import Learner
from kjbert.training.schedule import Schedule
from tests.steps import ALONE, DROPPING, Run
from tests.toys import random_weights


class EncoderRun(Run):
    """Trains on `data` in batches of 12 rows."""

    def __init__(self, data, devices, group=ALONE, **settings):
        usual = {"train_batch_size": 12, "learning_rate": 2e-3, "precision": "float32"}
        usual |= {"gradients": "exact", "max_steps": 4}
        self.schedule = Schedule(TrainingSettings(**usual | settings), data.epoch_size)
        arch = DROPPING.for_task(data.task)
        self.initial = random_weights(arch, data.task.num_outputs)
        assert self.initial.keys() == weight_shapes(arch, data.task.num_outputs).keys()
        self.learner = Learner(self.schedule, arch, data, CorePlan(2, devices, devices), 32, group)
        self.state, self.batches = self.learner.state, self.learner.batches
        self.learner.load({name: a.copy() for name, a in self.initial.items()})
        self.learner.compile()
