"""`kjbert search`: find the best rows of a corpus for each query."""

import logging
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

from kjbert import cli
from kjbert.config import model_flags
from kjbert.config.parse import parse_command
from kjbert.config.settings import ModelSettings
from kjbert.errors import InputError, renaming
from kjbert.flag import Flag
from kjbert.wording import count

log = logging.getLogger("kjbert.search")

_SUMMARY = (
    "Find the best rows of a corpus for each query, by exact search with a sentence encoder. A "
    "reranker can then put them in a better order."
)
_from_train = model_flags.from_train
# fmt: off
_FLAGS = (
    model_flags.MODEL, model_flags.PRECISION, model_flags.MAX_SEQ_LENGTH,
    _from_train("query_prompt", "model"), _from_train("document_prompt", "model"),
    Flag("query", "string", "A text to search for.", repeatable=True, topic="search"),
    replace(model_flags.INPUT, topic="search",
            help="A table of queries, in place of --query; - is standard input."),
    Flag("query_column", "string", "The column of --input that holds the queries.",
         default_text="detected", topic="search"),
    Flag("top_k", "integer", "How many documents to give for each query.", minimum=1, default=10,
         topic="search"),
    Flag("reranker", "source", "A model that scores the best documents again, each together with "
         "its query.", topic="search"),
    _from_train("rerank_depth", "search", default=None, default_text="30, or --top_k if more"),
    Flag("corpus", "path", "The documents: a table in any format of train, or a folder in BEIR's "
         "layout.", required=True, topic="corpus"),
    _from_train("text_columns", "corpus", help="The columns of text, which are joined."),
    _from_train("id_column", "corpus"),
    Flag("keep_columns", "list", "Columns to copy to the output.", default=(), topic="corpus"),
    _from_train("sheet", "corpus"),
    _from_train("encoding", "files"),
    _from_train("skip_bad_rows", "files", help="Leave bad rows out, rather than stop."),
    *model_flags.output(model_flags.PREDICTION_FORMATS),
)
# fmt: on


@renaming(model_flags.RENAMED)
def main(argv: list[str]) -> None:
    """Run the command with the arguments that follow its name."""
    parsed = parse_command(argv, "search", _SUMMARY, _FLAGS, model_flags.CORES)
    flags, cores = parsed.values, parsed.settings.cores
    from kjbert.data.corpus import HIT_KEYS, Corpus, TableOptions, read_documents, read_queries
    from kjbert.inference.files.hits import hit_pieces
    from kjbert.inference.files.output import output_format, write_output
    from kjbert.inference.predictor import Predictor, open_model
    from kjbert.inference.search import CorpusVectors, check_encoder, check_options, check_reranker

    _check_request(flags)
    output, top_k, depth = flags["output"], flags["top_k"], flags["rerank_depth"]
    file_format = output_format(output, flags["output_format"], model_flags.PREDICTION_FORMATS)
    options = TableOptions(**{each.name: flags[each.name] for each in fields(TableOptions)})
    queries = Corpus("--query", range(1, len(flags["query"]) + 1), flags["query"])
    if flags["input"]:
        column = (flags["query_column"],) if flags["query_column"] else ()
        reading = TableOptions(
            column, skip_bad_rows=options.skip_bad_rows, encoding=options.encoding
        )
        try:
            queries = read_queries(flags["input"], reading)
        except InputError as error:
            raise InputError(str(error).replace("--text_columns", "--query_column")) from None
    corpus = read_documents(flags["corpus"], options)

    source, reranker = open_model(ModelSettings(initial_checkpoint=flags["model"])), None
    if flags["reranker"]:
        with renaming({"initial_checkpoint": "--reranker"}):
            second = open_model(ModelSettings(initial_checkpoint=flags["reranker"]))
        check_reranker(second.head_task if second.head_trained else None)
        reranker = Predictor.load(flags["reranker"], cores, flags["precision"], source=second)
    check_encoder(source.task)
    check_options(top_k, depth, reranks=bool(reranker))
    if not source.is_sentence_encoder:
        log.warning("%s is no sentence encoder, so its vectors may rank badly.", flags["model"])
    task = source.embedding_task()
    encoder = task.encoder.with_prompts(flags["query_prompt"], flags["document_prompt"])
    length = flags["max_seq_length"] or task.max_seq_length
    task = replace(task, encoder=encoder, max_seq_length=length)
    predictor = Predictor.of(source, task, cores, flags["precision"])

    def results() -> Iterator[list[dict[str, Any]]]:  # It runs once the output can be written.
        log.info("Embedding %s.", count(len(corpus.texts), "document"))
        found = CorpusVectors(predictor, task, corpus).search(queries.texts, top_k, reranker, depth)
        for id_, text, hits in zip(queries.ids, queries.texts, found, strict=True):
            yield [{"query_id": id_, "query": text, **hit} for hit in hits]

    write_output(output, hit_pieces(file_format, [*HIT_KEYS, *corpus.kept], results()))
    if output != "-":
        log.info(
            "Wrote the results of %s to %s.", count(len(queries.ids), "query", "queries"), output
        )


def _check_request(flags: dict[str, Any]) -> None:
    """Refuse flags that are wrong for any model."""
    from kjbert.inference.files.output import check_output
    from kjbert.storage import paths

    if bool(flags["query"]) == bool(flags["input"]):
        raise InputError("Give either --query=TEXT, or --input with a table of queries.")
    if not all(map(str.strip, flags["query"])):
        raise InputError("--query is empty. Give a text to search for.")
    if flags["query_column"] and not flags["input"]:
        raise InputError("--query_column needs --input. Leave it out.")
    if flags["input"] == flags["corpus"] == "-":
        raise InputError("--input and --corpus cannot both be standard input. Give one as a file.")
    for name in ("corpus", "input"):
        if (path := flags[name]) not in (None, "-") and not paths.exists(path):
            raise InputError(f"--{name}={path} does not exist. Check the path.")
        check_output(flags["output"], path, flags["overwrite"])


if __name__ == "__main__":
    cli.run(main)
