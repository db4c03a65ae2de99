"""job.json: which run a job directory holds, and how far it has come."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import xxhash

from kjbert.config.defaults import DECIDING, FIRST_DEFAULTS, current_defaults
from kjbert.config.render import flag_values
from kjbert.config.settings import JobSettings
from kjbert.config.table import SECTION_OF
from kjbert.data.examples import Examples, JobData
from kjbert.model.heads import output_layer
from kjbert.model.spec import Architecture, TrainedModel, Weights

VALIDATION = "the validation data"

# A resume keeps what `auto` first chose for these flags, on whatever processor it runs.
ARITHMETIC = ("precision", "gradients")
# These flags are compared by the content that they lead to, so that files may move.
_INPUTS = [n for n, of in SECTION_OF.items() if of in ("data", "model") and n not in DECIDING]

# What the fingerprints hash, in order. Stored jobs and the names of trials depend on it, so
# anything new may be hashed only where it differs from what earlier jobs had.
_EXAMPLES = ("token_ids", "segment_ids", "offsets", "labels", "weights", "targets")
_ARCHITECTURE = (
    *("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"),
    *("intermediate_size", "max_position_embeddings", "type_vocab_size", "hidden_dropout_prob"),
    *("attention_probs_dropout_prob", "initializer_range"),
)
_EMBEDDINGS = ("word", "position", "segment", "norm/gamma", "norm/beta")
_LAYER = (
    *("query/kernel", "query/bias", "key/kernel", "key/bias", "value/kernel", "value/bias"),
    *("attention_output/kernel", "attention_output/bias"),
    *("attention_norm/gamma", "attention_norm/beta"),
    *("intermediate/kernel", "intermediate/bias", "output/kernel", "output/bias"),
    *("output_norm/gamma", "output_norm/beta"),
)
_POOLER = ("pooler/kernel", "pooler/bias")


@dataclass(frozen=True)
class JobRecord:
    """The content of job.json, which identifies a run by its flags and its inputs."""

    flags: dict[str, str]
    content: dict[str, str]  # fingerprints of the data and of the starting model
    precision: str = ""  # with `auto` resolved: see ARITHMETIC
    gradients: str = "exact"
    finished: bool = False
    predicted: str | None = None  # fingerprint of the data behind test_results.tsv
    written: list[str] = field(default_factory=list)  # exports that are of this run's model
    defaults: dict[str, str] = field(default_factory=current_defaults)  # when the run began
    chosen: dict[str, Any] = field(default_factory=dict)  # the flags that the recipe chose
    diverged: bool = False  # then it cannot go on, and any other run may replace it
    pinned: str | None = None  # the starting model's name on Hugging Face, with its commit
    legacy: bool = False  # see `JobSettings.as_legacy`
    to_label: str | None = None  # the checksum of to_label.csv, as the job wrote it

    @classmethod
    def of(
        cls, settings: JobSettings, architecture: Architecture, weights: Weights, data: JobData
    ) -> "JobRecord":
        """Return the record of a run that has not begun, given its initial `weights`."""
        values, task = flag_values(settings), data.task
        task_values = [getattr(task, flag) for flag in task.flag_names]
        task_values += [data.teacher] if data.teacher else []
        encoder_names = [f"embeddings/{name}" for name in _EMBEDDINGS]
        for layer in range(architecture.num_hidden_layers):
            encoder_names += [f"layer_{layer}/{name}" for name in _LAYER]
        encoder_names += _POOLER
        encoder_names += sorted(weights.keys() - {*encoder_names, *output_layer.WEIGHTS})
        config = [getattr(architecture, name) for name in _ARCHITECTURE]
        config += [architecture.pooling] if architecture.pooling != "cls" else []
        if architecture.family != Architecture.family:
            config += [architecture.family, architecture.embedding_size, *architecture.options]
        if architecture.head_dropout != architecture.hidden_dropout_prob:
            config.append({"classifier_dropout": architecture.head_dropout})
        config += [asdict(task.sentence_encoder)] if task.sentence_encoder else []
        content = {
            "the training data": fingerprint([data.train, data.tuning, data.unlabelled]),
            VALIDATION: validation_fingerprint(data.evals),
            "the labels": _checksum([_text(task.problem_type, *task.labels, *task_values)]),
            "the model's config": _checksum([_text(*config)]),
            "the initial weights": weights_checksum(weights, encoder_names),
            "the initial head": weights_checksum(weights, output_layer.WEIGHTS),
        }
        flags = {name: values.get(name, "") for name in (*DECIDING, *_INPUTS)}
        return cls(flags, content, legacy=settings.data.legacy)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "JobRecord":
        """Read a stored record. A flag that an older kjbert lacked gets its first default."""
        first = {n: text for n, text in FIRST_DEFAULTS.items() if n in (*DECIDING, *_INPUTS)}
        flags, defaults = first | stored["flags"], FIRST_DEFAULTS | stored.get("defaults", {})
        legacy = stored.get("legacy", True)
        return cls(**stored | {"flags": flags, "defaults": defaults, "legacy": legacy})

    @property
    def arithmetic(self) -> dict[str, str]:
        """The values that the flags in `ARITHMETIC` were resolved to."""
        return {name: getattr(self, name) for name in ARITHMETIC}

    @property
    def validated(self) -> bool:
        """Whether the run has validation data."""
        return self.content[VALIDATION] != fingerprint([])

    def started_from(self, checkpoint: str) -> bool:
        """Return whether this --initial_checkpoint names the model that the run began with."""
        pinned = [self.pinned, self.pinned.partition("@")[0]] if self.pinned else []
        return checkpoint in (self.flags.get("initial_checkpoint"), *pinned)

    def differences(self, earlier: "JobRecord", validates: bool = True) -> list[str]:
        """Describe each change that would make this run's result differ from the earlier one's."""

        def changed(names: Iterable[str]) -> list[str]:
            pairs = {name: (earlier.flags.get(name, ""), self.flags[name]) for name in names}
            return [
                f"--{name} was {old or 'not set'}, and is {new or 'not set'}"
                for name, (old, new) in pairs.items()
                if old != new
            ]

        explicit = {name for name, text in earlier.arithmetic.items() if self.flags[name] == text}
        flags = changed(name for name in DECIDING if name not in explicit)
        content = [n for n, new in self.content.items() if earlier.content.get(n, new) != new]
        if VALIDATION in content and earlier.finished and not (validates and earlier.validated):
            content.remove(VALIDATION)
        if "the initial head" in content and (flags or len(content) > 1):
            content.remove("the initial head")  # a new head follows from the seed and the labels
        inputs = changed(_INPUTS) if content else []
        return [*flags, *(f"{name} changed" for name in content), *inputs]


def fingerprint(splits: Iterable[Examples | None]) -> str:
    """Return a checksum of the tokens, labels and weights of the splits that are not None."""
    parts = (each for split in splits if split is not None for each in (split, split.documents))
    arrays = [getattr(part, name) for part in parts if part is not None for name in _EXAMPLES]
    present = (array for array in arrays if array is not None)
    return _checksum(_text(*(p.truth for p in a)) if a.dtype == object else a for a in present)


def model_fingerprint(model: TrainedModel) -> str:
    """Return a checksum of a model's weights, its labels and how it cuts texts."""
    task, weights = model.task, (model.weights[name] for name in sorted(model.weights))
    return _checksum([_text(task.labels, task.max_seq_length, task.truncation), *weights])


def validation_fingerprint(evals: Mapping[str, Examples]) -> str:
    """Return a checksum of the validation sets, in which unannotated labels count as absent."""
    splits = (evals[name] for name in sorted(evals))
    return fingerprint(
        replace(each, labels=each.truth.clip(0)) if each.truth.ndim == 2 else each
        for each in splits
    )


def weights_checksum(weights: Weights, names: Iterable[str]) -> str:
    """Return a checksum of those weights of `names` that exist, in that order."""
    return _checksum(weights[name] for name in names if name in weights)


def _text(*values: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(values).encode(), np.uint8)


def _checksum(arrays: Iterable[np.ndarray]) -> str:
    digest = xxhash.xxh3_128()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.hexdigest()
