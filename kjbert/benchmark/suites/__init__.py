"""The table of suites and peers. It imports none of the suites, so that --help stays quick."""

from typing import NamedTuple


class Suite(NamedTuple):
    """One value of --suite."""

    function: str  # "module:name" within this package
    description: str  # for --help
    peers: tuple[str, ...] = ()  # what --programs may name besides kjbert
    flags: tuple[str, ...] = ()  # which of --variant, --cache, --rows and --trials it uses
    variants: tuple[str, ...] = ()  # what it compares unless --programs or --variant is given


PEER_SCRIPTS = {
    "keras_nlp": "run_keras_nlp.py",
    "hf_default": "run_trainer.py",
    "hf_grouped": "run_trainer.py",
    "st_trainer": "run_sentence_trainer.py",
    "hf_pipeline": "run_pipeline.py",
    "st_encode": "run_sentence_encoder.py",
}
_TRAINERS, _TRAINING_FLAGS = ("keras_nlp", "hf_default", "hf_grouped"), ("variant", "cache")
SUITES = {
    "train": Suite("training:train", "the job", _TRAINERS, _TRAINING_FLAGS),
    "long_texts": Suite(
        "training:long_texts", "the job on texts of up to 512 tokens", _TRAINERS, _TRAINING_FLAGS
    ),
    "validation": Suite(
        "training:validation",
        "the job with 5,000 validation rows four times an epoch",
        _TRAINERS,
        _TRAINING_FLAGS,
        variants=("--nooverlap_eval", "--overlap_eval"),
    ),
    "train_encoder": Suite(
        "encoder_training:train_encoder", "a sentence encoder's job", ("st_trainer",), ("variant",)
    ),
    "read": Suite("files:read", "reading large tables", flags=("rows",)),
    "predict": Suite("files:predict", "prediction", ("hf_pipeline",), ("rows",)),
    "embed": Suite("embedding:embed", "a sentence encoder's vectors", ("st_encode",), ("rows",)),
    "sweep": Suite("sweeps:sweep", "a sweep", ("hf_grouped",), ("trials",)),
    "search": Suite("sweeps:search", "an adaptive search beside a grid"),
    "onnxruntime": Suite(
        "runtimes:compare", "prediction beside onnxruntime and OpenVINO", ("openvino",), ("rows",)
    ),
    "serve": Suite("serving:serve", "the server", flags=("rows",)),
    "kernels": Suite("steps:kernels", "each kernel within a step"),
    "ranks": Suite("ranks:ranks", "the step and prediction as two MPI ranks", flags=("rows",)),
    "scaling": Suite("steps:scaling", "the step on two cores, with estimates for larger machines"),
}
