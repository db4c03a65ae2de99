"""Finds out how a model embeds a text, from its head or its sentence-transformers files."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kjbert.errors import InputError
from kjbert.model.heads import head_of
from kjbert.storage import paths
from kjbert.weights.hubs import SENTENCE_FILES, fetch_sentence_files
from kjbert.weights.source import Source
from kjbert.weights.textfiles import read_json, read_optional_json, read_text

_MODULES, _TRANSFORMER, _POOLING, _PROMPTS = SENTENCE_FILES
_OLD_MODES = {"pooling_mode_cls_token": "cls", "pooling_mode_mean_tokens": "mean"}


@dataclass(frozen=True)
class Embedding:
    """The settings by which a text becomes one vector."""

    pooling: str  # of the last layer: "cls" or "mean"
    max_seq_length: int
    truncation: str = "head"
    normalize: bool = False
    lower_case: bool = False  # before the tokenizer, whatever that does
    unsupported: str | None = None  # what the model's own embeddings need, and kjbert lacks

    def __str__(self) -> str:
        scaled = "scaled to length 1" if self.normalize else "not scaled"
        return f"{self.pooling} pooling of up to {self.max_seq_length:,} tokens, {scaled}"

    def changed(self, **given: Any) -> "Embedding":
        """Return these settings with the fields that the user gave. None changes nothing."""
        if self.unsupported and not given.get("pooling"):
            raise InputError(
                f"This sentence encoder has {self.unsupported}, which kjbert lacks. Set pooling "
                "to mean or cls for other embeddings than its own."
            )
        if given.get("pooling") not in (None, *_OLD_MODES.values()):
            raise InputError(f"pooling={given['pooling']!r}, but it must be 'mean' or 'cls'.")
        given = {name: value for name, value in given.items() if value is not None}
        return replace(self, **given, unsupported=None)


def own_embedding(source: Source, given: str) -> Embedding:
    """Return a model's default embedding. `given` is the name or path that opened `source`."""
    architecture, task = source.architecture, source.head_task
    if task and source.head_trained:
        if head_of(architecture.for_task(task)).per_token:
            return Embedding("mean", task.max_seq_length)
        return Embedding(architecture.pooling, task.max_seq_length, task.truncation)
    plain = Embedding("mean", architecture.max_position_embeddings)
    if source.kind != "huggingface":
        return plain
    folder = fetch_sentence_files(source.pinned) if source.pinned else paths.local(given)
    if not (folder / _MODULES).is_file():
        if (folder / _TRANSFORMER).is_file() or (folder / _POOLING).is_file():
            raise InputError(
                f"{given} is a sentence encoder without its {_MODULES}, which says how its vectors "
                "are made. Copy the whole model."
            )
        return plain
    try:
        return _read_modules(folder, plain)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The sentence-transformers files of {given} are damaged ({error}). Copy it again."
        ) from None


def _read_modules(folder: Path, plain: Embedding) -> Embedding:
    modules = [each["type"].rpartition(".")[2] for each in json.loads(read_text(folder / _MODULES))]
    transformer, prompts = (read_optional_json(folder / file) for file in (_TRANSFORMER, _PROMPTS))
    tokenizer = read_optional_json(folder / "tokenizer_config.json")
    limit = plain.max_seq_length
    length = transformer.get("max_seq_length") or tokenizer.get("model_max_length", limit)
    mode, unsupported = "mean", None
    if modules not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        unsupported = f"the modules {', '.join(modules)}"
    elif (mode := _mode(read_json(folder / _POOLING))) not in _OLD_MODES.values():
        unsupported = f"the pooling {mode}"
    elif prompts.get("prompts", {}).get(prompts.get("default_prompt_name")):
        unsupported = "a default prompt"
    elif prompts.get("truncate_dim"):
        unsupported = "a truncate_dim"
    return Embedding(
        mode,
        min(int(length), limit),
        normalize="Normalize" in modules,
        lower_case=bool(transformer.get("do_lower_case")),
        unsupported=unsupported,
    )


def _mode(config: dict[str, Any]) -> str:
    """Return the mode in a Pooling module's config. Older versions have a switch for each."""
    old = [_OLD_MODES.get(k, k) for k, on in config.items() if k.startswith("pooling_mode_") and on]
    modes = config.get("pooling_mode") or old or "mean"
    return modes if isinstance(modes, str) else " and ".join(modes)
