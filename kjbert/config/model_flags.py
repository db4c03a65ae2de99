"""Declares the flags shared by the commands that open a trained model."""

from dataclasses import replace
from typing import Any

from kjbert.config.table import TRAIN_FLAGS
from kjbert.flag import Flag

PREDICTION_FORMATS = ("jsonl", "csv", "tsv", "parquet")
# For `errors.renaming`: what these commands call the flag that names the model.
RENAMED = {"initial_checkpoint": "--model"}
# The names of flags that these commands take from `train` unchanged.
CORES = ("num_cores", "num_devices", "intra_op_parallelism_threads", "log_device_placement")
TABLE_READING = (
    *("text_columns", "label_column", "id_column", "label_separator"),
    *("skip_bad_rows", "encoding", "sheet"),
)


def from_train(name: str, topic: str, **changes: Any) -> Flag:
    """Return a flag of `train` for another command, under `topic` and with other wording."""
    return replace(TRAIN_FLAGS[name], topic=topic, **changes)


# fmt: off
MODEL = Flag("model", "source", "A job directory, a model's folder or a Hugging Face name.",
             required=True, topic="model")
PRECISION = Flag("precision", "choice", "The operand type of the large matmuls. The integer types "
                 "are faster, and lossy.", choices=("float32", "int16", "int8"), default="float32",
                 topic="model")
MAX_SEQ_LENGTH = from_train("max_seq_length", "model", default_text="the model's own")
SELECTION = (
    Flag("top_k", "integer", "Keep the probabilities of this many labels, the likeliest first.",
         minimum=1, default_text="all", topic="answers"),
    Flag("min_confidence", "float", "Abstain where the confidence is below this.", minimum=0,
         maximum=1, topic="answers"),
    Flag("max_unfamiliarity", "float", "Abstain where the text is more unfamiliar than this. 0.95 "
         "keeps about 95% of the texts that are like the training rows.", minimum=0, maximum=1,
         topic="answers"),
)
INPUT = Flag("input", "path", "A table in any format of train, or a folder; - is standard input.",
             topic="files")
INPUT_OPTIONS = (
    from_train("encoding", "files"),
    from_train("sheet", "files"),
    from_train("text_columns", "columns", default_text="the job's"),
    from_train("id_column", "columns", default_text="the job's"),
    Flag("keep_columns", "list", "Columns to copy to the output.", default=(), topic="columns"),
    from_train("skip_bad_rows", "columns",
               help="Give a bad row an error in the output, rather than stop."),
)


def output(formats: tuple[str, ...]) -> tuple[Flag, ...]:
    """Return the flags that name an output file in one of `formats`."""
    endings = f".{', .'.join(formats[:-1])} or .{formats[-1]}"
    return (
        Flag("output", "path", f"A file that ends in {endings}; - is standard output.", default="-",
             topic="files"),
        Flag("output_format", "choice", "The format, where the output's name does not show it.",
             choices=formats, default_text="by the ending; jsonl for -", topic="files"),
        from_train("overwrite", "files", help="Replace the output if it exists."),
    )
# fmt: on
