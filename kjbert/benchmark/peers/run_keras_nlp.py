"""Fine-tune stock KerasNLP on JAX with `fit`, on batches padded to the full length."""

import os
from typing import Any

import grain
import keras
import keras_nlp
import numpy as np
from peer_job import ProgressFile, read_job, read_rows, scores


class KerasProgress(keras.callbacks.Callback):
    """Writes a progress line after each step. `tokens` has the real tokens of each step."""

    def __init__(self, progress: ProgressFile, tokens: list[int]) -> None:
        super().__init__()
        self.progress, self.tokens, self.step = progress, tokens, 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        loss = float(logs["loss"])  # waits for the step
        self.step += 1
        self.progress.write(step=self.step, loss=loss, tokens=self.tokens[self.step - 1])


def _stock_class(job: dict[str, Any], kind: str) -> Any:
    return getattr(keras_nlp.models, job["class_prefix"] + kind)


def _build_classifier(job: dict[str, Any]) -> Any:
    backbone = _stock_class(job, "Backbone").from_preset(job["model"])
    classifier = _stock_class(job, "TextClassifier")(backbone, num_classes=job["num_outputs"])
    # Keras has no linear decay with a warm-up; the shape of the decay costs no time.
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0,
        decay_steps=max(job["steps"] - job["warmup_steps"], 1),
        warmup_target=job["learning_rate"],
        warmup_steps=max(job["warmup_steps"], 1),
    )
    optimizer = keras.optimizers.AdamW(
        schedule,
        weight_decay=job["weight_decay"],
        epsilon=1e-6,
        global_clipnorm=job["max_grad_norm"] or None,
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    classes = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    loss = "mse" if job["num_outputs"] == 1 else classes
    classifier.compile(optimizer=optimizer, loss=loss, metrics=[], jit_compile=True)
    return classifier


def _shuffled_batches(examples: int, job: dict[str, Any]) -> list[np.ndarray]:
    random, size = np.random.default_rng(job["seed"]), job["train_batch_size"]
    batches: list[np.ndarray] = []
    while len(batches) < job["steps"]:
        batches += np.split(random.permutation(examples), range(size, examples, size))
    return batches[: job["steps"]]


def _main() -> None:
    job = read_job()
    keras.utils.set_random_seed(job["seed"])
    if os.path.isfile(words := os.path.join(job["model"], "vocab.txt")):
        tokenizer = _stock_class(job, "Tokenizer")(words, lowercase=job["lower_case"])
    else:
        tokenizer = _stock_class(job, "Tokenizer").from_preset(job["model"])
    preprocessor = _stock_class(job, "TextClassifierPreprocessor")(
        tokenizer, sequence_length=job["max_seq_length"]
    )

    # Tokenized once, where an attached preprocessor would do it again in every epoch.
    def examples(path: str) -> tuple[dict[str, np.ndarray], np.ndarray]:
        columns, labels = read_rows(path)
        features = preprocessor(x=tuple(columns) if len(columns) == 2 else columns[0])
        arrays = {name: np.asarray(value) for name, value in features.items()}
        return arrays, np.asarray(labels, "float32" if job["num_outputs"] == 1 else "int32")

    x, y = examples(job["train"])
    evals = [examples(path) for path in job["evals"]]
    classifier = _build_classifier(job)
    batches = _shuffled_batches(len(y), job)
    progress = ProgressFile(job["progress"])
    reporter = KerasProgress(progress, [int(x["padding_mask"][rows].sum()) for rows in batches])
    for end in sorted({*job["validation_steps"], job["steps"]}):
        data = grain.MapDataset.source(batches[reporter.step : end])
        data = data.map(lambda rows: ({name: value[rows] for name, value in x.items()}, y[rows]))
        classifier.fit(data, callbacks=[reporter], shuffle=False, verbose=0)
        if end in job["validation_steps"]:
            size = job["eval_batch_size"]
            results = [scores(classifier.predict(a, size, verbose=0), b) for a, b in evals]
            progress.write(step=end, eval=results[0])
    classifier.preprocessor = preprocessor
    classifier.save_to_preset(job["output"])


if __name__ == "__main__":
    _main()
