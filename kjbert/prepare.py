"""`kjbert prepare`: write data as TFRecords and metadata that Model Garden can read."""

import dataclasses
import sys

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.config.settings import Stages
from kjbert.errors import InputError
from kjbert.flag import Flag

_SUMMARY = (
    "Tokenize a GLUE task or a table, and write train.tf_record, eval.tf_record and meta_data."
)
_FLAGS = (
    Flag("output_dir", "path", "Where the files are written.", topic="output", required=True),
    model_flags.from_train("overwrite", "output", help="Replace files of those names."),
)
_TRAIN_FLAGS = (
    *("initial_checkpoint", "bert_config_file", "vocab_file", "do_lower_case"),
    *("data", "tables", "seed"),
)


def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parsed = parse_command(argv, "prepare", _SUMMARY, _FLAGS, _TRAIN_FLAGS)
    from kjbert.data.load import load_job_data
    from kjbert.data.tfrecord.export import check_output, write_job_records
    from kjbert.model.spec import Architecture
    from kjbert.weights.source import open_source
    from kjbert.weights.tokenizers.vocabulary import read_tokens, settle_vocabulary

    settings, folder = parsed.settings, parsed.values["output_dir"]
    check_output(folder, parsed.values["overwrite"])
    flags = dataclasses.replace(settings.data, recipe="classic")
    if flags.truncation == "windows":
        raise InputError("A record cannot hold --truncation=windows. Train on the table itself.")
    has_train = bool(flags.task_name or flags.tfds_name or flags.train_dataset_path)
    stages = Stages(train=has_train, predict=bool(flags.test_dataset_path))
    model = settings.model
    if model.initial_checkpoint or model.bert_config_file:
        source = open_source(model)
        architecture, vocabulary = source.architecture, source.vocabulary
    elif model.vocab_file:
        tokens = read_tokens(model.vocab_file)
        size = len(tokens.tokens)
        # Without a model, only the vocabulary's size is known, and no length is too long.
        architecture = Architecture(size, 0, 0, 0, 0, max_position_embeddings=sys.maxsize)
        vocabulary = settle_vocabulary(tokens, size, None, model.do_lower_case)
    else:
        raise InputError(
            "Tokenizing needs a vocabulary. Give --vocab_file, or a model that has one, such as "
            "--initial_checkpoint=google-bert/bert-base-uncased."
        )
    data = load_job_data(
        flags,
        stages,
        architecture=architecture,
        vocabulary=vocabulary,
        trained_task=None,
        seed=settings.training.seed,
    )
    write_job_records(data, folder)


if __name__ == "__main__":
    cli.run(main)
