"""The flags that the commands on a trained model share."""

from dataclasses import replace
from typing import Any

from kjbert.config.flag import Flag
from kjbert.config.settings import DataSettings
from kjbert.config.table import TRAIN_FLAGS

PREDICTION_FORMATS = ("jsonl", "csv", "tsv", "parquet")

# fmt: off
MODEL = Flag("model", "source", "A job directory, a model's folder or a Hugging Face name.",
             required=True, topic="model")
PRECISION = Flag("precision", "choice", "Of the large matmuls. The integers are faster, and lossy.",
                 choices=("float32", "int16", "int8"), default="float32", topic="model")
MAX_SEQ_LENGTH = replace(TRAIN_FLAGS["max_seq_length"], default_text="the model's own",
                         help="The most tokens that the model reads at once.", topic="model")
SELECTION = (
    Flag("top_k", "integer", "Keep the probabilities of this many labels, the likeliest first.",
         minimum=1, default_text="all", topic="answers"),
    Flag("min_confidence", "float", "Abstain where the confidence is below this.", minimum=0,
         maximum=1, topic="answers"),
)
INPUT = (
    Flag("input", "path", "A table in any format of train, or a folder; - is standard input.",
         topic="files"),
    Flag("encoding", "string", "Of the input's text, such as utf-8 or cp1252.",
         default_text="utf-8", topic="files"),
    replace(TRAIN_FLAGS["sheet"], topic="files"),
    Flag("text_columns", "list", "The columns of text, by name or position from 1.",
         default=(), default_text="the job's", topic="columns"),
    Flag("id_column", "string", "The column of ids.", default_text="the job's", topic="columns"),
    Flag("keep_columns", "list", "Columns to copy to the output.", default=(), topic="columns"),
    Flag("skip_bad_rows", "boolean", "Give a bad row an error in the output, rather than stop.",
         default=False, topic="columns"),
)
# fmt: on


def output(formats: tuple[str, ...]) -> tuple[Flag, ...]:
    file = (
        f"A file that ends in .{', .'.join(formats[:-1])} or .{formats[-1]}; - is standard output."
    )
    # fmt: off
    return (
        Flag("output", "path", file, default="-", topic="files"),
        Flag("output_format", "choice", "The format, where the output's name does not show it.",
             choices=formats, default_text="by the ending; jsonl for -", topic="files"),
        Flag("overwrite", "boolean", "Replace the output if it exists.", default=False,
             topic="files"),
    )
    # fmt: on


# Of train, by name.
CORES = ("num_cores", "num_devices", "intra_op_parallelism_threads", "log_device_placement")
_OF_TRAINING = ("teacher", "unlabelled_dataset_path")
# `tasks.TASK_FLAGS`, which --help cannot wait for NumPy to learn.
OF_TASKS = tuple(
    name for name, flag in TRAIN_FLAGS.items() if flag.topic == "tasks" and name not in _OF_TRAINING
)
OF_READING = (
    *("text_columns", "label_column", "id_column", "label_separator"),
    *("skip_bad_rows", "encoding", "sheet"),
)


def of_task(settings: DataSettings) -> dict[str, Any]:
    """Those of `OF_TASKS` that were given."""
    return {name: value for name in OF_TASKS if (value := getattr(settings, name)) is not None}
