"""`kjbert embed`: turn the rows of a file into vectors."""

import logging
from dataclasses import replace
from functools import partial

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.config.settings import ModelSettings
from kjbert.distributed.group import ProcessGroup
from kjbert.distributed.launch import joined
from kjbert.errors import InputError, renaming
from kjbert.flag import Flag

log = logging.getLogger("kjbert.embed")

_SUMMARY = "Turn the rows of a file into vectors: one row out for each row in, in order."
_FORMATS = ("jsonl", "parquet", "npy")
# fmt: off
_VECTOR_FLAGS = (
    Flag("pooling", "choice", "Take the mean of the last layer's tokens, or its first token.",
         choices=("mean", "cls"), default_text="the model's own, else mean", topic="vectors"),
    Flag("normalize", "boolean", "Scale each vector to length 1.",
         default_text="the model's own, else false", topic="vectors"),
    model_flags.from_train("max_seq_length", "vectors", default_text="the model's own"),
    model_flags.from_train("truncation", "vectors", default_text="the model's own"),
)
_FLAGS = (
    model_flags.MODEL, model_flags.PRECISION, replace(model_flags.INPUT, required=True),
    *model_flags.INPUT_OPTIONS, *model_flags.output(_FORMATS), *_VECTOR_FLAGS,
)
# fmt: on


@renaming(model_flags.RENAMED)
def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    with joined() as group:
        _embed(argv, group)


def _embed(argv: list[str], group: ProcessGroup) -> None:
    parsed = parse_command(argv, "embed", _SUMMARY, _FLAGS, model_flags.CORES)
    from kjbert.data.tables.columns.choice import ColumnFlags
    from kjbert.inference.embedding import Embedder, embedding_task
    from kjbert.inference.files.predict import PredictRequest, check_request, stream
    from kjbert.inference.predictor import Predictor, open_model
    from kjbert.inference.runners.ranks import on_all_ranks
    from kjbert.weights.sentence_encoder import own_embedding

    values = dict(parsed.values)
    model, precision = values.pop("model"), values.pop("precision")
    overrides = {flag.name: values.pop(flag.name) for flag in _VECTOR_FLAGS}
    columns = ColumnFlags(values.pop("text_columns"), id_column=values.pop("id_column"))
    request = PredictRequest(columns=columns, ranks=group.size, **values)
    file_format = check_request(request, _FORMATS) if group.leads else ""
    if file_format == "npy" and (columns.id_column or request.keep_columns):
        raise InputError(
            "An .npy file holds only the vectors. Leave --id_column and --keep_columns out, or "
            "write .parquet or .jsonl."
        )
    group.divide_cpus(parsed.settings.cores.num_cores)
    with group.stop("raise"):  # leaving by an exception removes the unfinished output
        source = open_model(ModelSettings(initial_checkpoint=model))
        embedding = own_embedding(source, model).changed(**overrides)
        task = embedding_task(source.task, embedding, source.architecture.hidden_size)
        predictor = Predictor.of(source, task, parsed.settings.cores, precision)
        embedder = Embedder(predictor, embedding)
        log.info("Each vector has %s numbers: %s.", task.num_outputs, embedding)
        work = partial(stream, embedder.tokenizer, embedder.vectors, embedder, request, file_format)
        on_all_ranks(group, predictor, embedding.pooling, work)


if __name__ == "__main__":
    cli.run(main)
