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
    Flag("prompt", "string", "Put a prefix before each text: the model's prompt of this name, such "
         "as query or document, or else this text itself.",
         default_text="the model's default prompt, else none", topic="vectors"),
    Flag("pooling", "choice", "Take the mean of the last layer's tokens, or its first token, in "
         "place of the model's own pooling and dense layers.",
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
    from kjbert.inference.embedding import Embedder
    from kjbert.inference.files.predict import PredictRequest, check_request, stream
    from kjbert.inference.predictor import Predictor, open_model
    from kjbert.inference.runners.ranks import on_all_ranks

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
        prompt = overrides.pop("prompt")
        task = source.embedding_task(overrides.pop("pooling"), overrides.pop("normalize"))
        task = replace(task, **{name: value for name, value in overrides.items() if value})
        encoder, prefix = task.encoder, task.encoder.prefix(prompt)
        predictor = Predictor.of(source, task, parsed.settings.cores, precision)
        embedder = Embedder(predictor, task, prefix)
        log.info(
            f"Each vector has {encoder.dimensions} numbers, from up to {task.max_seq_length:,} "
            f"tokens: {encoder}."
        )
        if prefix:
            log.info("Each text follows the prompt %r.", prefix)
        elif prompt is None and (encoder.query_prompt or encoder.document_prompt):
            log.info("For search, this model needs --prompt=query or --prompt=document.")
        work = partial(stream, embedder.tokenizer, embedder.vectors, embedder, request, file_format)
        on_all_ranks(group, predictor, None, work)


if __name__ == "__main__":
    cli.run(main)
