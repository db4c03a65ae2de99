"""The routes of a sentence encoder and of a reranker, in the forms that existing clients speak.

Those are the forms of Hugging Face's text-embeddings-inference (TEI), of OpenAI and of Cohere.
"""

import base64
import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from kjbert.errors import InputError
from kjbert.inference.search import sigmoid
from kjbert.serving.outputs import Output, OutputModel, Row
from kjbert.serving.routes import (
    TEXT,
    Call,
    Route,
    Schema,
    array_of,
    check_count,
    object_with,
    unknown_field,
)
from kjbert.tasks.sentence_encoder import SentenceEncoder, unit_length
from kjbert.tasks.task import rounded
from kjbert.wording import listing, shorten

_NUMBER, _INTEGER = {"type": "number"}, {"type": "integer"}
_ON, _OFF = ({"type": "boolean", "default": value} for value in (True, False))
_TRUNCATION: dict[str, Schema] = {
    "truncate": _ON,
    "truncation_direction": {"enum": ["right", "left", "Right", "Left"], "default": "right"},
}
_TEI_ERRORS = {500: "Backend", 503: "Overloaded"}


class _TeiRoute(Route):
    """A route whose requests have texts, and options that one table both checks and describes."""

    model: OutputModel
    options: dict[str, Schema]  # each has an "enum", or the "type" boolean, integer or string

    def error(self, status: int, message: str) -> dict[str, Any]:
        return {"error": message, "error_type": _TEI_ERRORS.get(status, "Validation")}

    def _read(self, content: Any, *required: str) -> dict[str, Any]:
        """Return the request's fields, with each option checked or else at its default."""
        if not (isinstance(content, dict) and content.keys() >= set(required)):
            raise InputError(f"The body must be an object such as {json.dumps(self.example)}.")
        fields = {name: schema.get("default") for name, schema in self.options.items()}
        for name, value in content.items():
            if name in required:
                fields[name] = value
            elif value is None or (name, value) == ("parameters", {}):
                continue
            elif name not in self.options:
                raise unknown_field(name)
            elif wanted := _what_is_wanted(value, self.options[name]):
                raise InputError(f"{name} is {shorten(json.dumps(value))}. It must be {wanted}.")
            else:
                fields[name] = value
        return fields

    def _schema(self, **required: Schema) -> Schema:
        return object_with(**required) | {"properties": required | self.options}

    def _values(self, outputs: Sequence[Output], may_truncate: bool = True) -> np.ndarray:
        """Return the outputs as [rows, width]. Refuse cut texts, unless the request allows them."""
        for index, output in enumerate(outputs):
            if output.truncated and not may_truncate:
                raise InputError(
                    f"Text {index} does not fit the model's {self.model.task.max_seq_length:,} "
                    "tokens. Shorten it, or set truncate to true."
                )
        return np.array([output.values for output in outputs])


class _EncoderRoute(_TeiRoute):
    """A route of a sentence encoder. `prompt` is the prefix for requests that name no prompt."""

    gives_vectors = True

    def __init__(self, model: OutputModel, encoder: SentenceEncoder, prompt: str) -> None:
        self.model, self._encoder, self._prompt = model, encoder, prompt
        names = dict.fromkeys(["query", "document", *dict(encoder.prompts)])
        self._prompt_name: Schema = {"enum": list(names)}
        widths = {"minimum": 1, "maximum": encoder.width, "default": encoder.dimensions}
        self._dimensions: Schema = _INTEGER | widths
        self.options = self._options()

    def _options(self) -> dict[str, Schema]:
        return {"prompt_name": self._prompt_name, **_TRUNCATION}

    def _rows(self, texts: Sequence[str], fields: dict[str, Any]) -> list[Row]:
        name = fields.get("prompt_name")
        prompt = self._prompt if name is None else self._encoder.prefix(name)
        return [Row((text,), prompt, _keeps_end(fields)) for text in texts]


class SimilarityRoute(_EncoderRoute):
    """TEI's /similarity, which compares one text with several."""

    name, description = "similarity", "The model's similarity to each of the sentences, in order."
    example = {"inputs": {"source_sentence": "a text", "sentences": ["another"]}}  # noqa: RUF012

    def parse(self, content: Any, limit: int) -> Call:
        fields = self._read(content, "inputs")
        inputs = fields["inputs"]
        if not (isinstance(inputs, dict) and inputs.keys() == {"source_sentence", "sentences"}):
            raise InputError("inputs must be an object with source_sentence and sentences.")
        source = _text(inputs["source_sentence"], "source_sentence")

        def answer(outputs: list[Output]) -> np.ndarray:
            vectors = self._encoder.finish(self._values(outputs, fields["truncate"]))
            return self._encoder.similarities(vectors[:1], vectors[1:])[0]

        texts = [source, *_texts(inputs["sentences"], "sentences", limit)]
        return Call(self._rows(texts, fields), answer)

    def request_schema(self, limit: int) -> Schema:
        inputs = object_with(source_sentence=TEXT, sentences=_texts_schema(limit))
        return self._schema(inputs=inputs)

    def response_schema(self, example: Any) -> Schema:
        return array_of(_NUMBER)


class EmbedRoute(_EncoderRoute):
    """TEI's /embed. Like TEI's root, it passes a request to compare texts on to /similarity."""

    name, description = "embed", "A vector for each text, in order."
    example = {"inputs": ["a text"]}  # noqa: RUF012

    def __init__(self, model: OutputModel, encoder: SentenceEncoder, prompt: str) -> None:
        super().__init__(model, encoder, prompt)
        self.similarity = SimilarityRoute(model, encoder, prompt)

    def _options(self) -> dict[str, Schema]:
        own = {"normalize": _ON, "dimensions": self._dimensions}
        return super()._options() | own | {"encoding_format": {"enum": ["float"]}}

    def parse(self, content: Any, limit: int) -> Call:
        fields = self._read(content, "inputs")
        if isinstance(fields["inputs"], dict):
            return self.similarity.parse(content, limit)

        def answer(outputs: list[Output]) -> list[np.ndarray]:
            values = self._values(outputs, fields["truncate"])
            return _vectors(values, fields["dimensions"], fields["normalize"])

        return Call(self._rows(_texts(fields["inputs"], "inputs", limit), fields), answer)

    def request_schema(self, limit: int) -> Schema:
        return self._schema(inputs=_texts_schema(limit))

    def response_schema(self, example: Any) -> Schema:
        return array_of(array_of(_NUMBER))


class OpenAiRoute(_EncoderRoute):
    """OpenAI's /v1/embeddings."""

    name, description = "openai_embeddings", "A vector for each text, as OpenAI gives them."
    example = {"input": ["a text"], "model": "kjbert"}  # noqa: RUF012

    def _options(self) -> dict[str, Schema]:
        return {
            "model": TEXT | {"default": "kjbert", "description": "Repeated in the response."},
            "user": TEXT,
            "encoding_format": {"enum": ["float", "base64"], "default": "float"},
            "dimensions": self._dimensions,
            "prompt_name": self._prompt_name,
        }

    def parse(self, content: Any, limit: int) -> Call:
        fields = self._read(content, "input")
        if _starts_with_token_id(fields["input"]):
            raise InputError(
                "input holds token ids, which mean nothing in this model's vocabulary. Send texts. "
                "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
            )
        # OpenAI's vectors have length 1. But that would change any ranking other than the cosine's.
        normalize = self._encoder.normalize or self._encoder.similarity == "cosine"

        def encoded(vector: np.ndarray) -> np.ndarray | str:
            if fields["encoding_format"] == "float":
                return vector
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        def answer(outputs: list[Output]) -> dict[str, Any]:
            vectors = _vectors(self._values(outputs), fields["dimensions"], normalize)
            data = [
                {"object": "embedding", "index": index, "embedding": encoded(vector)}
                for index, vector in enumerate(vectors)
            ]
            tokens = sum(output.tokens for output in outputs)
            usage = {"prompt_tokens": tokens, "total_tokens": tokens}
            return {"object": "list", "data": data, "model": fields["model"], "usage": usage}

        return Call(self._rows(_texts(fields["input"], "input", limit), fields), answer)

    def request_schema(self, limit: int) -> Schema:
        return self._schema(input=_texts_schema(limit))

    def response_schema(self, example: Any) -> Schema:
        vector = {"anyOf": [array_of(_NUMBER), TEXT]}
        data = array_of(object_with(object=TEXT, index=_INTEGER, embedding=vector))
        usage = object_with(prompt_tokens=_INTEGER, total_tokens=_INTEGER)
        return object_with(object=TEXT, data=data, model=TEXT, usage=usage)

    def error(self, status: int, message: str) -> dict[str, Any]:
        kind = "server_error" if status >= 500 else "invalid_request_error"
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}


class _RerankerRoute(_TeiRoute):
    """A route that orders the texts in the field `texts_field` by their relevance to a query."""

    texts_field: str

    def __init__(self, model: OutputModel) -> None:
        self.model = model
        self.example = {"query": "a query", self.texts_field: ["a text", "another text"]}

    def parse(self, content: Any, limit: int) -> Call:
        fields = self._read(content, "query", self.texts_field)
        query = _text(fields["query"], "query")
        texts = _texts(fields[self.texts_field], self.texts_field, limit)

        def answer(outputs: list[Output]) -> Any:
            logits = self._values(outputs, fields["truncate"])[:, 0]
            scores = logits if fields.get("raw_scores") else sigmoid(logits)
            order = np.argsort(-logits, kind="stable").tolist()
            return self._response([(i, rounded(scores[i]), texts[i]) for i in order], fields)

        rows = [Row((query, text), keeps_end=_keeps_end(fields)) for text in texts]
        return Call(rows, answer, repeated_bytes=len(query) * (len(texts) - 1))

    def request_schema(self, limit: int) -> Schema:
        return self._schema(query=TEXT, **{self.texts_field: _texts_schema(limit)})

    @abstractmethod
    def _response(self, ranked: list[tuple[int, float, str]], fields: dict[str, Any]) -> Any:
        """Return the response's JSON, given each text's index, score and text, best first."""


class RerankRoute(_RerankerRoute):
    """TEI's /rerank."""

    name, description, texts_field = "rerank", "The texts' indices and scores, best first.", "texts"
    options = {"raw_scores": _OFF, "return_text": _OFF, **_TRUNCATION}  # noqa: RUF012

    def _response(self, ranked: list[tuple[int, float, str]], fields: dict[str, Any]) -> Any:
        keys = ("index", "score", "text") if fields["return_text"] else ("index", "score")
        return [dict(zip(keys, result, strict=False)) for result in ranked]

    def response_schema(self, example: Any) -> Schema:
        return array_of(object_with(index=_INTEGER, score=_NUMBER))


class CohereRoute(_RerankerRoute):
    """The /v1/rerank of Cohere and Jina."""

    name, description = "cohere_rerank", "The documents' indices and scores, best first."
    texts_field = "documents"
    options = {  # noqa: RUF012
        "model": TEXT,
        "top_n": _INTEGER | {"minimum": 1},
        "return_documents": _OFF,
        **_TRUNCATION,
    }

    def _response(self, ranked: list[tuple[int, float, str]], fields: dict[str, Any]) -> Any:
        results = [
            {"index": index, "relevance_score": score}
            | ({"document": {"text": text}} if fields["return_documents"] else {})
            for index, score, text in ranked[: fields["top_n"]]
        ]
        return {"results": results}

    def response_schema(self, example: Any) -> Schema:
        return object_with(results=array_of(object_with(index=_INTEGER, relevance_score=_NUMBER)))


def encoder_routes(model: OutputModel, encoder: SentenceEncoder, prompt: str) -> dict[str, Route]:
    """Return a sentence encoder's routes by their paths. `prompt` is the default prefix."""
    model.tokenizer(prompt, False)  # to refuse a prompt that is too long now
    embed, openai = EmbedRoute(model, encoder, prompt), OpenAiRoute(model, encoder, prompt)
    return {"/embed": embed, "/": embed, "/similarity": embed.similarity, "/v1/embeddings": openai}


def reranker_routes(model: OutputModel) -> dict[str, Route]:
    """Return a reranker's routes by their paths."""
    return {"/rerank": RerankRoute(model), "/v1/rerank": CohereRoute(model)}


def _what_is_wanted(value: Any, schema: Schema) -> str | None:
    """Return None if `value` fits an option's schema, or else words for what would."""
    if "enum" in schema:
        return None if value in schema["enum"] else f"one of {listing(schema['enum'], most=20)}"
    if schema["type"] == "boolean":
        return None if isinstance(value, bool) else "true or false"
    if schema["type"] == "string":
        return None if isinstance(value, str) else "a string"
    if type(value) is int and schema["minimum"] <= value <= schema.get("maximum", value):
        return None
    upper = f" to {schema['maximum']}" if "maximum" in schema else " on"
    return f"a whole number from {schema['minimum']}{upper}"


def _text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{name} is {shorten(json.dumps(value))}. It must be a string.")
    return value


def _texts(value: Any, name: str, limit: int) -> list[str]:
    """Check a field that holds a text, or a list of them."""
    texts = [value] if isinstance(value, str) else value
    if not (isinstance(texts, list) and texts):
        raise InputError(f"{name} must be a string, or a list of one or more strings.")
    check_count(texts, limit)
    return [_text(text, f"Item {index} of {name}") for index, text in enumerate(texts)]


def _texts_schema(limit: int) -> Schema:
    return {"anyOf": [TEXT, array_of(TEXT) | {"minItems": 1, "maxItems": limit}]}


def _starts_with_token_id(value: Any) -> bool:
    first = value
    while isinstance(first, list) and first:
        first = first[0]
    return isinstance(value, list) and type(first) is int


def _keeps_end(fields: dict[str, Any]) -> bool:
    return fields.get("truncation_direction") in ("left", "Left")


def _vectors(values: np.ndarray, dimensions: int, normalize: bool) -> list[np.ndarray]:
    """Cut the vectors, and only then normalize them, as TEI and OpenAI do."""
    values = values[:, :dimensions]
    return list((unit_length(values) if normalize else values).astype(np.float32))
