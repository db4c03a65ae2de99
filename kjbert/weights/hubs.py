"""Turns the name of a model into a folder on this machine, downloading it once."""

import contextlib
import glob
import hashlib
import logging
import re
from collections.abc import Iterable
from pathlib import Path

from kjbert.errors import FlagName, InputError
from kjbert.model.families import FAMILIES, family_of_backbone, parse_architecture
from kjbert.runtime.keras_import import import_keras_nlp
from kjbert.scratch import cache_dir
from kjbert.storage.downloads import short_http_timeouts
from kjbert.weights.description import DESCRIPTION_FILE
from kjbert.weights.huggingface import (
    INDEX_FILE,
    WEIGHTS_FILE,
    refuse_other_weights,
    shard_names,
)
from kjbert.weights.preset import ASSETS
from kjbert.weights.sentence_encoder import SENTENCE_CONFIG, SENTENCE_FILES
from kjbert.weights.textfiles import read_json
from kjbert.weights.tokenizers.files import FURTHER_FILES, VOCABULARY_FILES

log = logging.getLogger(__name__)

_OFFLINE = (
    "To work offline, download the model on another machine, copy its folder here, "
    "and give that folder in place of the name."
)
_VOCABULARIES = [f"{place}{file}" for place in ("", f"{ASSETS}/") for file in VOCABULARY_FILES]
_TASK_FILES = ("task.json", "task.weights.h5", DESCRIPTION_FILE)
# Few models have these, so they count as missing only if the cache lists them for the model.
_RARE_FILES = ("tokenizer.json", "added_tokens.json", *_TASK_FILES)
_SMALL_FILES = (*FURTHER_FILES, *SENTENCE_FILES, *_TASK_FILES, f"{ASSETS}/merges.txt", INDEX_FILE)
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w.-]*(/\w[\w.-]*)*)?", re.ASCII)
_COMMIT = re.compile(r"[0-9a-f]{40}")
_PRESET_NAME = re.compile(r"[a-z0-9]+(_[a-z0-9.]+)+")
_FILE_NAME = re.compile(r"(ckpt(-\d+)?|\.(index|json|h5|bin|safetensors))$")


def fetch(name: str) -> Path:
    """Return the folder of a KerasNLP preset name, a `kaggle://` handle or a Hugging Face name.

    The last may end in `@` and a branch, a tag or a commit.
    """
    is_preset = name.startswith("kaggle://") or _PRESET_NAME.fullmatch(name)
    if is_preset and not _FILE_NAME.search(name):
        return _fetch_preset(name)
    repo, _, revision = name.removeprefix("hf://").partition("@")
    if not _HUB_NAME.fullmatch(name.removeprefix("hf://")) or _FILE_NAME.search(repo):
        raise InputError(
            FlagName("initial_checkpoint"),
            f": {name} does not exist. Give a model's folder, a TensorFlow "
            "checkpoint's prefix, or a name such as google-bert/bert-base-uncased.",
        )
    return _fetch_from_hub(repo, revision or "main")


def pinned_name(name: str, fetched: Path) -> str | None:
    """Return a Hugging Face name with the commit that `fetch` gave. None for other models."""
    return f"{name.partition('@')[0]}@{fetched.name}" if _COMMIT.fullmatch(fetched.name) else None


def fetch_files(pinned: str, folder: Path, files: Iterable[str]) -> None:
    """Add those of `files` that a `pinned_name` has to the `folder` that `fetch` gave for it.

    Another program, such as transformers, may have filled the cache without them.
    """
    _complete(pinned.removeprefix("hf://").partition("@")[0], folder, files)


def _fetch_preset(name: str) -> Path:
    # Remembering the folder spares later runs both the network and the import of KerasNLP.
    record = cache_dir("presets") / f"v1-{hashlib.sha256(name.encode()).hexdigest()[:32]}"
    if record.is_file() and (known := record.read_text()) and Path(known, "config.json").is_file():
        return Path(known)
    handle = name
    if not name.startswith("kaggle://"):
        models = import_keras_nlp().models
        listed = [family.keras_nlp for family in FAMILIES.values() if family.keras_nlp]
        backbones = [getattr(models, classes.backbone_class) for classes in listed]
        presets = {key: preset for kind in backbones for key, preset in kind.presets.items()}
        if name not in presets:
            prefixes = tuple(f"{classes.module}_" for classes in listed)
            raise InputError(
                FlagName("initial_checkpoint"),
                f": {name} is neither a folder nor one of KerasNLP's "
                f"presets ({', '.join(key for key in presets if key.startswith(prefixes))}).",
            )
        handle = presets[name]["kaggle_handle"]
    import kagglehub

    log.info("Downloading %s from Kaggle.", name)
    try:
        with short_http_timeouts():
            folder = Path(kagglehub.model_download(handle.removeprefix("kaggle://")))
    except Exception as error:  # kagglehub's errors have no common base
        raise InputError(f"{name} could not be downloaded ({_reason(error)}). {_OFFLINE}") from None
    record.write_text(str(folder))
    return folder


def _fetch_from_hub(repo: str, revision: str) -> Path:
    folder = _cached_snapshot(repo, revision)
    if not (folder and _knows_vocabulary(folder)):
        folder = _try_download(repo, revision, folder)
    config = read_json(folder / "config.json")
    needed = [] if "class_name" in config else ["tokenizer_config.json"]  # a preset has none
    if isinstance(labels := config.get("id2label"), dict) and len(labels) == 1:
        needed.append(SENTENCE_CONFIG)  # which may hold a cross-encoder's activation
    _complete(repo, folder, [*needed, *sorted(set(_RARE_FILES) & (_listing(folder) or set()))])
    return folder


def _try_download(repo: str, revision: str, cached: Path | None) -> Path:
    """Download a model. Without a network, one that is `cached` serves without its vocabulary."""
    try:
        return _download(repo, revision)
    except InputError:
        raise
    except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
        if cached:
            return cached
        what = "model" if revision == "main" else f"model with the revision {revision}"
        absent = f"there is no such {what}, or it needs a token"
        reason = absent if _is_absent(error) else _reason(error)
        raise InputError(
            FlagName("initial_checkpoint"),
            f": {repo} is not a folder here, and could not be fetched from "
            f"Hugging Face ({reason}). Check the name. {_OFFLINE}",
        ) from None


def _cached_snapshot(repo: str, revision: str) -> Path | None:
    """Look in Hugging Face's cache by its documented layout; its client is slow to import."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / revision
    folder = root / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    choices = [[WEIGHTS_FILE], ["model.weights.h5"]]
    if (folder / INDEX_FILE).is_file():
        choices.append(shard_names(folder / INDEX_FILE))
    whole = any(all((folder / f).is_file() for f in ["config.json", *files]) for files in choices)
    return folder if whole else None


def _knows_vocabulary(snapshot: Path) -> bool:
    """Return whether the cache holds the vocabulary, or a note that the model has none."""
    has_one = any((snapshot / file).is_file() for file in _VOCABULARIES)
    return has_one or _absence_note(snapshot, "vocab.txt").exists()


def _absence_note(snapshot: Path, file: str) -> Path:
    """Return the empty file by which Hugging Face's cache remembers that a model lacks `file`."""
    return snapshot.parent.parent / ".no_exist" / snapshot.name / file


def _listing(snapshot: Path) -> set[str] | None:
    """Return the names of all the model's files, if Hugging Face's client has cached them."""
    try:
        return set(read_json(snapshot.parent.parent / "trees" / f"{snapshot.name}.json")["files"])
    except (InputError, KeyError, TypeError):
        return None


def _complete(repo: str, snapshot: Path, files: Iterable[str]) -> None:
    """Download those `files` that the cache neither holds nor knows to be absent from the model.

    Each changes the model's answers, so it is an error if Hugging Face cannot be asked for one.
    """
    listed = _listing(snapshot)
    for file in files:
        note = _absence_note(snapshot, file)
        is_absent = note.exists() if listed is None else file not in listed
        if is_absent or (snapshot / file).is_file():
            continue
        import huggingface_hub as hub

        try:
            _request_metadata(repo, file, snapshot.name)
            hub.hf_hub_download(repo, file, revision=snapshot.name)
        except Exception as error:  # the HTTP client's own errors pass through huggingface_hub
            # A model that needs a token is "not found" too, and that says nothing of the file.
            is_hidden = isinstance(error, hub.errors.RepositoryNotFoundError)
            if listed or is_hidden or not _is_absent(error):
                hint = "" if listed else f" If the model has no such file, give {snapshot} instead."
                raise InputError(
                    f"The cached copy of {repo} lacks {file}, which can change its results, and "
                    f"Hugging Face could not be asked for it ({_reason(error)}). Run the command "
                    f"once with a network, or give a whole copy of the model's folder.{hint}"
                ) from None
            with contextlib.suppress(OSError):  # a cache that is read-only only costs a request
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()


def _request_metadata(repo: str, file: str, revision: str) -> None:
    """Make one short request for a file. Without a network, a download would retry for minutes."""
    import huggingface_hub as hub

    timeout = min(hub.constants.HF_HUB_ETAG_TIMEOUT, 15)
    hub.get_hf_file_metadata(hub.hf_hub_url(repo, file, revision=revision), timeout=timeout)


def _download(repo: str, revision: str) -> Path:
    import huggingface_hub as hub

    _request_metadata(repo, "config.json", revision)
    log.info("Downloading %s from Hugging Face.", repo)
    config_file = Path(hub.hf_hub_download(repo, "config.json", revision=revision))
    commit = config_file.parent.name  # for all other files, since a branch may move meanwhile

    def download(*files: str) -> Path:
        # config.json is always there. The client warns if no file matches.
        patterns = [glob.escape(file) for file in ("config.json", *files)]
        return Path(str(hub.snapshot_download(repo, revision=commit, allow_patterns=patterns)))

    config = read_json(config_file)
    is_preset = "class_name" in config
    # These refuse another kind of model before its weights arrive.
    if is_preset:
        family_of_backbone(config["class_name"], repo)
    else:
        parse_architecture(config, repo)
    if not _knows_vocabulary(download(*_VOCABULARIES, *_SMALL_FILES)):
        with contextlib.suppress(hub.errors.EntryNotFoundError):
            hub.hf_hub_download(repo, "vocab.txt", revision=commit)  # the cache notes its absence
    # Weights come last, so that a snapshot that has them is complete.
    folder = download("model.weights.h5" if is_preset else WEIGHTS_FILE)
    if is_preset or (folder / WEIGHTS_FILE).is_file():
        return folder
    if not (folder / INDEX_FILE).is_file():
        files = hub.HfApi().list_repo_files(repo, revision=commit)
        refuse_other_weights(repo, files.__contains__)
        raise InputError(f"{repo} has no {WEIGHTS_FILE}. Choose a model that has one.")
    return download(*shard_names(folder / INDEX_FILE))


def _is_absent(error: Exception) -> bool:
    """Return whether the hub said that it lacks the model, as opposed to not answering."""
    from huggingface_hub import errors

    # A mirror's 404 lacks the hub's own headers, so the client does not tell what is missing.
    return isinstance(error, errors.RepositoryNotFoundError) or (
        isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404
    )


def _reason(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:200].rstrip(".")
