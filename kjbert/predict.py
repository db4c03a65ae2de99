"""`kjbert predict`: label the rows of a file with a trained model."""

from kjbert import cli
from kjbert.config.flag import Flag
from kjbert.config.parse import parse_command

_SUMMARY = "Label the rows of a file with a trained model: one row out for each row in, in order."
# fmt: off
_FLAGS = (
    Flag("model", "path", "A job directory, or the model folder in it.", required=True,
         topic="files"),
    Flag("input", "path", "A table in any format of train, or a folder; - is standard input.",
         topic="files"),
    Flag("encoding", "string", "Of the input's text, such as utf-8 or cp1252.",
         default_text="found", topic="files"),
    Flag("sheet", "string", "Of a workbook, by name or position.", default_text="found",
         topic="files"),
    Flag("output", "path", "A file that ends in .jsonl, .csv or .tsv; - is standard output.",
         default="-", topic="files"),
    Flag("output_format", "choice", "The format, where the output's name does not show it.",
         choices=("jsonl", "csv", "tsv"), default_text="by the ending; jsonl for -", topic="files"),
    Flag("glue_submission", "boolean", "Write the TSV file that GLUE's leaderboard takes.",
         default=False, topic="files"),
    Flag("overwrite", "boolean", "Replace the output if it exists.", default=False, topic="files"),
    Flag("text_columns", "list", "The columns of text, by name or position from 1.",
         default=(), default_text="the job's", topic="columns"),
    Flag("label_column", "string", "A column of true labels to score against.",
         default_text="the job's", topic="columns"),
    Flag("label_separator", "string", "What stands between the labels of a multi-label row.",
         default_text="the job's", topic="columns"),
    Flag("id_column", "string", "The column of ids.", default_text="the job's", topic="columns"),
    Flag("keep_columns", "list", "Columns to copy to the output.", default=(), topic="columns"),
    Flag("skip_bad_rows", "boolean", "Give a bad row an error in the output, rather than stop.",
         default=False, topic="columns"),
    Flag("tfds_name", "string", "A TensorFlow Datasets text set, in place of input.", topic="tfds"),
    Flag("tfds_data_dir", "path", "Where TensorFlow Datasets keeps it.", topic="tfds"),
    Flag("tfds_split", "string", "Its split.", default_text="test", topic="tfds"),
)
# fmt: on
_CORE_FLAGS = ("num_cores", "num_devices", "intra_op_parallelism_threads", "log_device_placement")


def main(argv: list[str]) -> None:
    parsed = parse_command(
        argv, name="predict", summary=_SUMMARY, flags=_FLAGS, train_flags=_CORE_FLAGS
    )
    # Only now, so that --help and flag mistakes answer at once.
    from kjbert.data.tables.columns import ColumnFlags
    from kjbert.inference.predict_file import Request, check_request, predict_file

    values = dict(parsed.values)
    model = values.pop("model")
    columns = ColumnFlags(*map(values.pop, ("text_columns", "label_column", "id_column")))
    request = Request(columns=columns, **values)
    check_request(request)

    from kjbert.inference.predictor import Predictor
    from kjbert.runtime.signals import Stop

    with Stop("raise", command=True):  # leaving by an exception removes the unfinished output
        predict_file(Predictor.load(model, parsed.settings.cores), request)


if __name__ == "__main__":
    cli.run(main)
