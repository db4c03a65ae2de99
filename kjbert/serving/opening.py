"""Opens the model to serve, and chooses its routes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from kjbert.config.settings import JobSettings, ModelSettings
from kjbert.errors import InputError
from kjbert.inference.predictor import Predictor, open_model
from kjbert.inference.search import is_reranker
from kjbert.inference.selection import Selection
from kjbert.jobs.quality.quantization_check import report_precision
from kjbert.serving.instances import Service
from kjbert.serving.outputs import EmbeddingService, OutputModel
from kjbert.serving.routes import Route
from kjbert.serving.search_routes import encoder_routes, reranker_routes
from kjbert.weights.source import Source


def open_service(
    path: str, flags: Mapping[str, Any], settings: JobSettings
) -> tuple[Service, dict[str, Route]]:
    """Return the service behind /predict, and the model's further routes by their paths.

    `flags` are the values of the flags of `kjbert serve`.
    """
    source = open_model(ModelSettings(initial_checkpoint=path))
    if source.is_sentence_encoder:
        return _open_encoder(source, flags, settings)
    for name in ("prompt", "query_prompt", "document_prompt"):
        if flags[name] is not None:
            raise InputError(
                f"--{name} is for a sentence encoder, and {path} is none. Leave it out."
            )
    predictor = Predictor.load(
        path, settings.cores, flags["precision"], flags["max_seq_length"], source
    )
    task_flags = settings.data.task_flags
    selection = Selection.of(predictor.task, flags["top_k"], flags["min_confidence"], task_flags)
    selection = selection.for_model(predictor, flags["max_unfamiliarity"])
    report_precision(path, predictor)
    routes = reranker_routes(OutputModel(predictor)) if is_reranker(predictor.task) else {}
    return Service(predictor, selection), routes


def _open_encoder(
    source: Source, flags: Mapping[str, Any], settings: JobSettings
) -> tuple[Service, dict[str, Route]]:
    given = {name: flags[name] for name in ("top_k", "min_confidence", "max_unfamiliarity")}
    for name, value in (*given.items(), *settings.data.task_flags.items()):
        if value is not None:
            raise InputError(f"--{name} has no meaning for a sentence encoder. Leave it out.")
    task = source.embedding_task()
    encoder = task.encoder.with_prompts(flags["query_prompt"], flags["document_prompt"])
    prompt = encoder.prefix(flags["prompt"])
    length = flags["max_seq_length"] or task.max_seq_length
    task = replace(task, encoder=encoder, max_seq_length=length)
    predictor = Predictor.of(source, task, settings.cores, flags["precision"])
    model = OutputModel(predictor)
    return EmbeddingService(predictor, model, prompt), encoder_routes(model, encoder, prompt)
