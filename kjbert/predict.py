"""`kjbert predict`: label the rows of a file with a trained model."""

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.distributed.group import ProcessGroup
from kjbert.distributed.launch import joined
from kjbert.errors import renaming
from kjbert.flag import Flag
from kjbert.task_flags import PREDICTION_FLAGS

_SUMMARY = "Label the rows of a file with a trained model: one row out for each row in, in order."
# fmt: off
_FLAGS = (
    model_flags.MODEL, model_flags.PRECISION, model_flags.MAX_SEQ_LENGTH,
    model_flags.INPUT, *model_flags.INPUT_OPTIONS,
    *model_flags.output(model_flags.PREDICTION_FORMATS), *model_flags.SELECTION,
    Flag("labels", "list", "For a sentence encoder, the classes to sort the rows into, each as "
         "name or name=description; or a .txt or .json file of them.", topic="answers"),
    Flag("explain", "boolean", "Add the words that mattered most to each answer.", default=False,
         topic="answers"),
    Flag("glue_submission", "boolean", "Write the TSV file that GLUE's leaderboard takes.",
         default=False, topic="files"),
    model_flags.from_train("label_column", "columns", default_text="the job's",
                           help="A column of true labels to score against."),
    model_flags.from_train("label_separator", "columns", default_text="the job's"),
    model_flags.from_train("tfds_name", "tfds"),
    model_flags.from_train("tfds_data_dir", "tfds"),
    Flag("tfds_split", "string", "The split to read.", default_text="test", topic="tfds"),
)
# fmt: on
_TRAIN_FLAGS = (*PREDICTION_FLAGS, *model_flags.CORES)


@renaming(model_flags.RENAMED)
def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    with joined() as group:
        _predict(argv, group)


def _predict(argv: list[str], group: ProcessGroup) -> None:
    parsed = parse_command(argv, "predict", _SUMMARY, _FLAGS, _TRAIN_FLAGS)
    from kjbert.data.tables.columns.choice import ColumnFlags
    from kjbert.inference.files.predict import PredictRequest, check_request, predict_file
    from kjbert.inference.zero_shot.classes import read_classes

    values = dict(parsed.values)
    model, precision, length = map(values.pop, ("model", "precision", "max_seq_length"))
    labels = values.pop("labels")
    classes = None if labels is None else read_classes(labels)
    columns = ColumnFlags(*map(values.pop, ("text_columns", "label_column", "id_column")))
    request = PredictRequest(
        columns=columns, task_flags=parsed.settings.data.task_flags, ranks=group.size, **values
    )
    if group.leads:
        check_request(request)
    group.divide_cpus(parsed.settings.cores.num_cores)

    from kjbert.inference.predictor import Predictor
    from kjbert.inference.runners.ranks import on_all_ranks
    from kjbert.inference.zero_shot.classifier import open_sentence_encoder
    from kjbert.jobs.quality.quantization_check import report_precision

    with group.stop("raise"):  # leaving by an exception removes the unfinished output
        if classes:
            predictor = open_sentence_encoder(model, parsed.settings.cores, precision, length)
        else:
            predictor = Predictor.load(model, parsed.settings.cores, precision, length)
            report_precision(model, predictor)
        on_all_ranks(
            group,
            predictor,
            predictor.output_name,
            lambda: predict_file(predictor, request, classes),
        )


if __name__ == "__main__":
    cli.run(main)
