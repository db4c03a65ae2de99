"""Finds TF1 and TF2 checkpoints, and converts each one once into a cached safetensors file."""

import dataclasses
import glob
import hashlib
import logging
import os
import re

from kjbert import scratch
from kjbert.errors import FlagName, InputError
from kjbert.extras import require
from kjbert.model.families import family_of, parse_architecture
from kjbert.model.heads import head_of
from kjbert.storage import paths
from kjbert.weights.stored import StoredModel
from kjbert.weights.tensorflow import names as tf_names
from kjbert.weights.tensorflow.process import run_with_tensorflow
from kjbert.weights.tensors import Tensor, open_safetensors
from kjbert.weights.textfiles import read_json, read_text
from kjbert.weights.tokenizers.vocabulary import read_tokens

log = logging.getLogger(__name__)

CACHE_VERSION = 2


def as_prefix(path: str) -> str | None:
    """Return the prefix of the checkpoint that `path` names, itself or by one of its files."""
    prefix = re.sub(r"\.(index|meta|data-\d+-of-\d+)$", "", path)
    return prefix if paths.exists(f"{prefix}.index") else None


def find_in_folder(folder: str) -> str | None:
    """Return the prefix that the folder's `checkpoint` file names, or else the latest one."""
    state = paths.join(folder, "checkpoint")
    if paths.exists(state) and not paths.is_dir(state):
        match = re.search(r'^model_checkpoint_path:\s*"(.+)"', read_text(state), re.MULTILINE)
        # The file may hold the path from where it was written, so only the last part counts.
        if match and (prefix := as_prefix(paths.join(folder, re.split(r"[/\\]", match[1])[-1]))):
            return prefix
    indexes = paths.glob(paths.join(glob.escape(folder), "*.index"))
    prefixes = [index.removesuffix(".index") for index in indexes]
    if len({re.sub(r"\d+", "", prefix) for prefix in prefixes}) > 1:
        raise InputError(
            FlagName("initial_checkpoint"),
            f": {folder} holds several checkpoints. Give one of them: {', '.join(prefixes)}.",
        )
    return max(prefixes, key=lambda p: [int(n) for n in re.findall(r"\d+", p)], default=None)


def read_checkpoint(prefix: str, config_file: str | None) -> StoredModel:
    """Open a checkpoint of BERT, with `config_file` or else the config that lies beside it."""
    folder = paths.parent(prefix)
    config_file = config_file or _beside(folder, "bert_config.json", "config.json")
    if config_file is None:
        raise InputError(
            f"{prefix} is a TensorFlow checkpoint, and there is no bert_config.json beside it. "
            "Give its config with --bert_config_file."
        )
    config = read_json(config_file)
    arch = parse_architecture(config, config_file)
    if "tf1" not in (family := family_of(arch)).names:
        raise InputError(
            f"{config_file} describes {family.title}, and kjbert reads TensorFlow checkpoints of "
            "BERT only. Give the model's Hugging Face name or folder, or its KerasNLP preset."
        )
    stored = _converted(prefix)
    # Google's classifier stores its kernel as [labels, hidden].
    transposed = [key for name, key in head_of(arch).tf1_variables.items() if "kernel" in name]
    tensors = {
        name: dataclasses.replace(stored[key], transposed=key in transposed)
        for name, key in tf_names.map_names(stored).items()
    }
    # Google's default is 16 and everyone else's 2, so the tensor decides.
    if "type_vocab_size" not in config and (segments := tensors.get("embeddings/segment")):
        arch = dataclasses.replace(arch, type_vocab_size=segments.shape[0])
    vocabulary = _beside(folder, "vocab.txt")
    return StoredModel(
        "tensorflow",
        prefix,
        arch,
        config_file,
        tensors,
        key_of=lambda name: tf_names.spell(name, stored, arch.num_hidden_layers),
        tokenizer=read_tokens(vocabulary) if vocabulary else None,
    )


def _beside(folder: str, *names: str) -> str | None:
    return next((path for name in names if paths.exists(path := paths.join(folder, name))), None)


def _converted(prefix: str) -> dict[str, Tensor]:
    """List the tensors of the cached copy, which is made first if there is none."""
    shards = paths.glob(f"{glob.escape(prefix)}.data-?????-of-?????")
    if not shards:
        raise InputError(
            f"{prefix}.index is there, but not its weights ({prefix}.data-00000-of-00001). "
            "Copy all of the checkpoint's files."
        )
    index = paths.local(f"{prefix}.index")
    # The index holds a checksum of every tensor, so it stands for the whole content.
    digest = hashlib.sha256(index.read_bytes()).hexdigest()
    cached = scratch.cache_dir("checkpoints") / f"v{CACHE_VERSION}-{digest}.safetensors"
    if cached.is_file():
        try:
            return open_safetensors(cached)
        except InputError:
            log.info("The cached copy of %s is damaged.", prefix)
    require("tensorflow", "tensorflow", f"Reading the TensorFlow checkpoint {prefix}")
    log.info("Converting %s with TensorFlow. Later runs use the cached copy.", prefix)
    on_disk = str(paths.local_files([f"{prefix}.index", *shards])[0]).removesuffix(".index")
    with scratch.temporary_folder(cached.parent, cached.name) as folder:
        result = folder / "converted.safetensors"
        run_with_tensorflow("convert", os.path.abspath(on_disk), str(result), prefix)
        os.replace(result, cached)
    return open_safetensors(cached)
