"""Builds the OpenAPI description of one served model."""

from collections.abc import Mapping
from typing import Any

from kjbert import __version__
from kjbert.serving.options import BODY_SECONDS, METRICS_ROUTE, Options
from kjbert.serving.routes import TEXT, Route, Schema, object_with


def describe(
    about: str, routes: Mapping[str, Route], options: Options, answers: Mapping[Route, Any]
) -> dict[str, Any]:
    """Return the OpenAPI document. `answers` has the response to each route's `example`."""
    paths: dict[str, Any] = {}
    for route, answer in answers.items():  # A route with several paths is listed under its first.
        path = next(path for path in routes if routes[path] is route)
        paths[path] = {"post": _operation(route, answer, options)}
    metrics = {"200": {"description": "For Prometheus.", "content": {"text/plain": {}}}}
    paths[METRICS_ROUTE] = {"get": {"operationId": "metrics", "responses": metrics}}
    warming = "The model is warming up."
    paths.setdefault(options.health_route, {})["get"] = {
        "operationId": "health",
        "security": [],
        "responses": {
            "200": _response("The model is warm.", {"status": "ok"}),
            "503": _response(warming, {"error": warming}),
        },
    }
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


def _operation(route: Route, answer: Any, options: Options) -> dict[str, Any]:
    errors = {
        400: "The body is not JSON, or a field or an instance has the wrong shape.",
        **({401: "The token is missing or wrong."} if options.token else {}),
        408: f"The body did not arrive within {BODY_SECONDS} s.",
        413: f"Over {options.max_request_bytes:,} bytes or {options.max_instances:,} instances.",
        500: "The model failed.",
        503: "The model is warming up, or the queue is full.",
    }
    request = _json_body(route.request_schema(options.max_instances), route.example)
    success = _json_body(route.response_schema(answer), answer)
    return {
        "operationId": route.name,
        "requestBody": {"required": True, **request},
        "responses": {
            "200": {"description": route.description, **success},
            **{
                str(code): _response(text, route.error(code, text)) for code, text in errors.items()
            },
        },
    }


def _json_body(schema: Schema, example: Any) -> dict[str, Any]:
    return {"content": {"application/json": {"schema": schema, "example": example}}}


def _response(description: str, example: dict[str, Any]) -> dict[str, Any]:
    """Describe a response whose fields are texts or objects, by an example."""
    fields = {n: TEXT if isinstance(v, str) else {"type": "object"} for n, v in example.items()}
    return {"description": description, **_json_body(object_with(**fields), example)}
