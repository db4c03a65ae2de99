"""`kjbert predict`: label the rows of a file with a trained model."""

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.flag import Flag
from kjbert.config.parse import parse_command

_SUMMARY = "Label the rows of a file with a trained model: one row out for each row in, in order."
# fmt: off
_FLAGS = (
    model_flags.MODEL,
    model_flags.PRECISION,
    model_flags.MAX_SEQ_LENGTH,
    *model_flags.INPUT,
    *model_flags.output(model_flags.PREDICTION_FORMATS),
    *model_flags.SELECTION,
    Flag("glue_submission", "boolean", "Write the TSV file that GLUE's leaderboard takes.",
         default=False, topic="files"),
    Flag("label_column", "string", "A column of true labels to score against.",
         default_text="the job's", topic="columns"),
    Flag("label_separator", "string", "What stands between the labels of a multi-label row.",
         default_text="the job's", topic="columns"),
    Flag("tfds_name", "string", "A TensorFlow Datasets text set, in place of input.", topic="tfds"),
    Flag("tfds_data_dir", "path", "Where TensorFlow Datasets keeps it.", topic="tfds"),
    Flag("tfds_split", "string", "Its split.", default_text="test", topic="tfds"),
)
# fmt: on
_TRAIN_FLAGS = (*model_flags.OF_TASKS, *model_flags.CORES)


def main(argv: list[str]) -> None:
    parsed = parse_command(
        argv, name="predict", summary=_SUMMARY, flags=_FLAGS, train_flags=_TRAIN_FLAGS
    )
    # Only now, so that --help and flag mistakes answer at once.
    from kjbert.data.tables.columns.choice import ColumnFlags
    from kjbert.inference.files.predict import PredictRequest, check_request, predict_file

    values = dict(parsed.values)
    model, precision, length = map(values.pop, ("model", "precision", "max_seq_length"))
    columns = ColumnFlags(*map(values.pop, ("text_columns", "label_column", "id_column")))
    request = PredictRequest(
        columns=columns, task_flags=model_flags.of_task(parsed.settings.data), **values
    )
    check_request(request)

    from kjbert.inference.predictor import Predictor
    from kjbert.jobs.quality.quantization_check import report_precision
    from kjbert.runtime.signals import Stop

    with Stop("raise", command=True):  # leaving by an exception removes the unfinished output
        predictor = Predictor.load(model, parsed.settings.cores, precision, length)
        report_precision(model, predictor)
        predict_file(predictor, request)


if __name__ == "__main__":
    cli.run(main)
