"""Builds the OpenAPI description of one served model."""

from typing import Any

from kjbert import __version__
from kjbert.data.annotations import line_is
from kjbert.serving.instances import Prediction, Service
from kjbert.serving.options import BODY_SECONDS, METRICS_ROUTE, Options

_TEXT = {"type": "string"}
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}


def describe(service: Service, options: Options, predictions: list[Prediction]) -> dict[str, Any]:
    """Return the OpenAPI document. `predictions` is the model's answer to `service.example`."""
    inputs = dict(type="array", maxItems=options.max_instances, items=_instance_schema(service))
    outputs = {"type": "array", "items": _prediction_schema(predictions[0])}
    errors = {
        400: "The body is not JSON, or an instance has the wrong shape.",
        **({401: "The token is missing or wrong."} if options.token else {}),
        408: f"The body did not arrive within {BODY_SECONDS} s.",
        413: f"Over {options.max_request_bytes:,} bytes or {options.max_instances:,} instances.",
        500: "The model failed.",
        503: "The model is warming up, or the queue is full.",
    }
    predict = {
        "operationId": "predict",
        "requestBody": {"required": True, **_json_body("instances", inputs, [service.example])},
        "responses": {
            "200": {
                "description": "A prediction for each instance, in order.",
                **_json_body("predictions", outputs, predictions),
            },
            **{str(status): _error(text) for status, text in errors.items()},
        },
    }
    health = {
        "operationId": "health",
        "security": [],
        "responses": {
            "200": {"description": "The model is warm.", **_json_body("status", _TEXT, "ok")},
            "503": _error("The model is warming up."),
        },
    }
    metrics = {
        "operationId": "metrics",
        "responses": {"200": {"description": "For Prometheus.", "content": {"text/plain": {}}}},
    }
    paths = {options.predict_route: {"post": predict}, METRICS_ROUTE: {"get": metrics}}
    paths.setdefault(options.health_route, {})["get"] = health
    about = f"Predicts {service.task.description}."
    document: dict[str, Any] = {
        "openapi": "3.1.0",
        "info": {"title": "kjbert", "version": __version__, "description": about},
        "paths": paths,
    }
    if options.token:
        document["components"] = {
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}
        }
        document["security"] = [{"token": []}]
    return document


def _instance_schema(service: Service) -> dict[str, Any]:
    texts = service.task.num_texts
    forms: list[dict[str, Any]] = [] if texts == 2 else [_TEXT]
    sizes = {"minItems": texts or 1, "maxItems": texts or 2}
    takes_words = line_is(service.task.problem_type) == "word"
    forms.append({"type": "array", "items": _TEXT, **({} if takes_words else sizes)})
    forms.append({"type": "object", "properties": dict.fromkeys(service.columns, _TEXT)})
    return {"anyOf": forms}


def _prediction_schema(example: Prediction) -> dict[str, Any]:
    """Infer the schema from an example. Any field may be null, as when the model abstains."""
    types = {name: _TYPES.get(type(value), "object") for name, value in example.items() if value}
    fields = {name: {"type": [types[name], "null"]} if name in types else {} for name in example}
    optional = {"id": {"type": ["string", "integer"]}, "truncated": {"type": "boolean"}}
    return {"type": "object", "properties": {**fields, **optional}}


def _json_body(name: str, schema: dict[str, Any], example: Any) -> dict[str, Any]:
    """Describe a JSON object that has one field."""
    body = {"type": "object", "required": [name], "properties": {name: schema}}
    return {"content": {"application/json": {"schema": body, "example": {name: example}}}}


def _error(description: str) -> dict[str, Any]:
    return {"description": description, **_json_body("error", _TEXT, description)}
