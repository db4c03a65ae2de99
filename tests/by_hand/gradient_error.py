"""Measures how far int8 and sampling move a real model's gradient from the exact one in int16.

Usage: python -m tests.by_hand.gradient_error FLAGS_OF_A_JOB

The error is the squared norm of the difference over that of the gradient, on the job's first two
batches, as a mean over the encoder's dense layers. Sampling's error is variance, and has no bias.
"""

import sys
from dataclasses import replace

import numpy as np

from kjbert.config.parse import parse_train
from kjbert.runtime.start import start_runtime
from kjbert.studies.step_timer import read_job
from kjbert.training.schedule import Schedule
from kjbert.weights.source import open_source


def gradients_of(job, cores, precision, gradients):
    """Return each dense layer's gradients for both batches, at every seventh weight."""
    from kjbert.training.learner import Learner  # only now may JAX load

    training = replace(job.settings.training, precision=precision, gradients=gradients)
    schedule = Schedule(training, len(job.data.training_examples))
    learner = Learner(schedule, job.architecture, job.data, cores, 32)
    learner.compile()
    learner.load(open_source(job.settings.model).load(job.data.task, training.seed))
    ops = learner.step.gradient.ops
    layers = {name: [] for name in ops.packed_weights if min(ops.shapes[name]) > 100}
    for step in (1, 2):
        learner.train(learner.batches.make(step), 0.0)
        for name, samples in layers.items():
            samples.append(ops.gradient_of(name).ravel()[::7].astype(float))
    learner.end_training()
    return [np.concatenate(samples) for samples in layers.values()]


def main(flags):
    job = read_job(parse_train([*flags, "--job-dir=unused"]))
    batch_size = job.settings.training.train_batch_size
    cores = start_runtime(job.settings.cores, job.architecture, batch_size)
    exact = gradients_of(job, cores, "int16", "exact")
    for arithmetic in (("int8", "exact"), ("int8_backward", "exact"), ("int16", "sampled")):
        pairs = zip(gradients_of(job, cores, *arithmetic), exact, strict=True)
        error = np.mean([np.sum((ours - true) ** 2) / np.sum(true**2) for ours, true in pairs])
        print(*arithmetic, f"{error:.3f}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
