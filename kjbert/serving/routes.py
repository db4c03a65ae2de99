"""What every route that runs the model provides, and AI Platform's prediction route."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple

from kjbert.data.annotations import line_is
from kjbert.errors import InputError
from kjbert.serving.batcher import BatchedModel
from kjbert.serving.instances import Prediction, Service
from kjbert.wording import shorten

Schema = dict[str, Any]  # a JSON Schema
TEXT = {"type": "string"}

_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
# The protocol's fields other than "instances" are accepted only with these default values.
_DEFAULT_FIELDS = {"parameters": (None, {}), "signature_name": (None, "serving_default")}


class HttpError(Exception):
    """Ends a request with this status and message."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


class Call(NamedTuple):
    """A checked request."""

    rows: Sequence[Any]  # for the route's model
    answer: Callable[[list[Any]], Any]  # makes the response's JSON from the result of each row
    repeated_bytes: int = 0  # how much larger than the body the rows are, as when a query repeats


class Route(ABC):
    """One form of POST request and of its response."""

    name: str  # its operationId in OpenAPI
    description: str  # of its response
    model: BatchedModel
    example: Any  # a request's JSON
    gives_vectors = False  # If so, its responses take long to write.

    @abstractmethod
    def parse(self, content: Any, limit: int) -> Call:
        """Check a request's JSON, which may have at most `limit` instances."""

    @abstractmethod
    def request_schema(self, limit: int) -> Schema:
        """Describe the requests that `parse` takes."""

    @abstractmethod
    def response_schema(self, example: Any) -> Schema:
        """Describe the responses, given the one to this route's `example`."""

    def error(self, status: int, message: str) -> dict[str, Any]:
        """Return the JSON of a response that refuses a request."""
        return {"error": message}


class PredictRoute(Route):
    """Takes {"instances": [...]}, and gives {"predictions": [...]}."""

    name, description = "predict", "A prediction for each instance, in order."

    def __init__(self, service: Service) -> None:
        self.model = self._service = service
        self.example = {"instances": [service.example]}
        self.gives_vectors = not service.task.has_head

    def parse(self, content: Any, limit: int) -> Call:
        instances = content.get("instances") if isinstance(content, dict) else None
        if not isinstance(instances, list):
            raise InputError(
                'The body must be an object with a list, as in {"instances": ["a text"]}.'
            )
        for name, value in content.items():
            if name != "instances" and value not in _DEFAULT_FIELDS.get(name, ()):
                raise unknown_field(name)
        check_count(instances, limit)

        def answer(predictions: list[Prediction]) -> dict[str, Any]:
            return {"predictions": self._service.with_ids(instances, predictions)}

        return Call(self._service.rows(instances), answer)

    def request_schema(self, limit: int) -> Schema:
        task, texts = self._service.task, self._service.task.num_texts
        forms: list[Schema] = [] if texts == 2 else [TEXT]
        sizes = {"minItems": texts or 1, "maxItems": texts or 2}
        forms.append(array_of(TEXT) | ({} if line_is(task.problem_type) == "word" else sizes))
        forms.append({"type": "object", "properties": dict.fromkeys(self._service.columns, TEXT)})
        return object_with(instances=array_of({"anyOf": forms}) | {"maxItems": limit})

    def response_schema(self, example: Any) -> Schema:
        """Infer it from the example. Any field may be null, as when the model abstains."""
        [prediction] = example["predictions"]
        types = {n: _TYPES.get(type(value), "object") for n, value in prediction.items() if value}
        fields = {n: {"type": [types[n], "null"]} if n in types else {} for n in prediction}
        optional = {"id": {"type": ["string", "integer"]}, "truncated": {"type": "boolean"}}
        items = {"type": "object", "properties": {**fields, **optional}}
        return object_with(predictions=array_of(items))


def check_count(instances: Sized, limit: int) -> None:
    """Refuse a request with more instances than --max_instances."""
    if len(instances) > limit:
        message = f"{len(instances):,} instances are over the {limit:,} of --max_instances."
        raise HttpError(413, f"{message} Send fewer.")


def unknown_field(name: str) -> InputError:
    """Return the error for a field that would otherwise be ignored."""
    return InputError(f"This server has no use for {shorten(name)!r}. Leave it out.")


def array_of(items: Schema) -> Schema:
    """Describe a JSON array."""
    return {"type": "array", "items": items}


def object_with(**fields: Schema) -> Schema:
    """Describe a JSON object that has all of these fields."""
    return {"type": "object", "required": list(fields), "properties": fields}
