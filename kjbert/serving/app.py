"""The ASGI application, which applies the same token, limits and metrics to every model's route."""

import asyncio
import functools
import hmac
import json
import logging
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from kjbert.errors import InputError, RunError
from kjbert.serving import options as limits
from kjbert.serving.batcher import Answer, Batcher
from kjbert.serving.instances import Service
from kjbert.serving.openapi import describe
from kjbert.serving.options import Options
from kjbert.serving.routes import HttpError, PredictRoute, Route
from kjbert.wording import listing, shorten

log = logging.getLogger(__name__)

_Handler = Callable[[Request], Awaitable[Response]]
# A call of Python code for each vector lets the event loop take the GIL from a thread that encodes.
_ENCODER = json.JSONEncoder(default=lambda vector: vector.tolist())
_RETRY = {"retry-after": "1"}
_CLIENT_GONE = 499  # nginx's status for a client that has disconnected
_FEW_VECTORS = 16  # The JSON of more is written in a thread, so that other requests need not wait.


class _Metrics:
    def __init__(self, queued: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        requests = Counter(
            "kjbert_requests", "Prediction requests, by status.", ["status"], registry=registry
        )
        self.requests = functools.cache(requests.labels)
        self.seconds = Histogram(
            "kjbert_request_seconds",
            "From a prediction request's headers to its answer.",
            buckets=[scale * 10.0**power for power in range(-3, 2) for scale in (1, 2.5, 5)],
            registry=registry,
        )
        self.batches = Histogram(
            "kjbert_batch_instances",
            "The instances in each run of the model.",
            buckets=[2**power for power in range(10)],
            registry=registry,
        )
        Gauge(
            "kjbert_queued_instances", "Instances of unanswered requests.", registry=registry
        ).set_function(queued)


class App:
    """Routes and answers requests. It has no middleware, which would slow a small model down.

    `service` answers /predict. `routes` has the model's further routes, by their paths.
    """

    def __init__(
        self, service: Service, options: Options, routes: Mapping[str, Route] | None = None
    ) -> None:
        self._about, self._options = f"Predicts {service.task.description}.", options
        self._metrics = _Metrics(lambda: self._queued)
        self._queued = self._queued_bytes = 0
        paths = options.predict_route, Options.predict_route
        self._model_routes = {**(routes or {}), **dict.fromkeys(paths, PredictRoute(service))}
        models = {route.model for route in self._model_routes.values()}
        self._batchers = {model: Batcher(model, self._metrics.batches.observe) for model in models}
        self._routes: dict[tuple[str, str], _Handler] = {
            ("POST", path): functools.partial(self._run_model, route)
            for path, route in self._model_routes.items()
        }
        self._routes["GET", limits.METRICS_ROUTE] = self._prometheus_metrics
        self._routes["GET", limits.OPENAPI_ROUTE] = self._describe
        for path in (Options.health_route, options.health_route):
            self._routes["GET", path] = self._routes["HEAD", path] = self._health
        self._examples: dict[Route, Any] = {}  # the answers of `warm_up`, once that has ended

    async def warm_up(self) -> None:
        """Run each route's example. Until that has ended, requests get status 503."""
        examples = {}
        for route in dict.fromkeys(self._model_routes.values()):
            call = route.parse(route.example, sys.maxsize)
            results = await self._batchers[route.model].submit(call.rows, 1)
            examples[route] = json.loads(_encoded(call.answer(results)))
        self._examples = examples

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, request = time.perf_counter(), Request(scope, receive)
        handler = self._routes.get((scope["method"], scope["path"]), self._unknown_route)
        route = self._model_routes.get(scope["path"]) if scope["method"] == "POST" else None
        try:
            if self._options.token and handler != self._health:
                _check_token(request, self._options.token)
            response = await handler(request)
        except HttpError as refusal:
            response = _refusal(route, refusal.status, str(refusal), refusal.headers)
        except InputError as error:
            response = _refusal(route, 400, str(error))
        except ClientDisconnect:
            response = Response(status_code=_CLIENT_GONE)
        except Exception as error:
            known = isinstance(error, RunError)
            log.error("A request failed: %s", error, exc_info=not known)
            response = _refusal(route, 500, str(error) if known else "See the server's log.")
        if route:
            self._metrics.requests(response.status_code).inc()
            self._metrics.seconds.observe(time.perf_counter() - started)
        await response(scope, receive, send)

    async def _run_model(self, route: Route, request: Request) -> Response:
        self._check_warm()
        options = self._options
        body = await _read_body(request, options.max_request_bytes)
        rows, answer, repeated = route.parse(_parse_json(body), options.max_instances)
        if (size := len(body) + repeated) > options.max_request_bytes:
            raise HttpError(
                413,
                f"With the query once for each text, the request is over "
                f"{options.max_request_bytes:,} bytes (--max_request_bytes). Send fewer texts.",
            )
        if not rows:
            return _json(answer([]))
        # An empty queue takes any request, or else trying again would never help.
        if self._queued and (
            self._queued + len(rows) > options.max_queue
            or self._queued_bytes + size > limits.QUEUED_BODIES * options.max_request_bytes
        ):
            message = f"The queue is full, with {self._queued:,} instances. Try again."
            raise HttpError(503, message, _RETRY)
        self._queued += len(rows)
        self._queued_bytes += size
        try:
            submitted = self._batchers[route.model].submit(rows, size)
            results = await _unless_client_leaves(request, submitted)
            if len(rows) <= _FEW_VECTORS or not route.gives_vectors:
                return _json(answer(results))
            return await asyncio.to_thread(lambda: _json(answer(results)))
        finally:
            self._queued -= len(rows)
            self._queued_bytes -= size

    async def _health(self, request: Request) -> Response:
        self._check_warm()
        return _json({"status": "ok"})

    async def _prometheus_metrics(self, request: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _describe(self, request: Request) -> Response:
        self._check_warm()
        return _json(describe(self._about, self._model_routes, self._options, self._examples))

    async def _unknown_route(self, request: Request) -> Response:
        path = request.scope["path"]
        if allowed := ", ".join(method for method, route in self._routes if route == path):
            message = f"{path} takes {allowed}, not {request.method}."
            raise HttpError(405, message, {"allow": allowed})
        known = listing(sorted({route for _, route in self._routes}), quote=False)
        raise HttpError(404, f"There is no route {shorten(path)}. The routes are {known}.")

    def _check_warm(self) -> None:
        if not self._examples:
            raise HttpError(503, "The model is warming up. Try again.", _RETRY)


async def _unless_client_leaves(request: Request, answer: Answer) -> list[Any]:
    """Wait for the answer to a request whose body has been read. Cancel it if the client leaves."""

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        answer.cancel()

    watcher = asyncio.create_task(watch())
    try:
        return await answer
    except asyncio.CancelledError:
        if watcher.done():
            raise ClientDisconnect from None
        raise HttpError(503, "The server is stopping. Try again.", _RETRY) from None
    finally:
        watcher.cancel()


def _json(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    # Starlette's JSONResponse fails on a lone surrogate, which a request's JSON can hold.
    return Response(_encoded(content), status, headers, "application/json")


def _encoded(content: Any) -> bytes:
    return _ENCODER.encode(content).encode()


def _refusal(
    route: Route | None, status: int, message: str, headers: dict[str, str] | None = None
) -> Response:
    return _json(route.error(status, message) if route else {"error": message}, status, headers)


def _check_token(request: Request, token: str) -> None:
    scheme, _, sent = request.headers.get("authorization", "").partition(" ")
    matches = hmac.compare_digest(sent.strip().encode(), token.encode())
    if scheme.lower() != "bearer" or not matches:
        message = "The token is missing or wrong. Send the header `Authorization: Bearer TOKEN`."
        raise HttpError(401, message, {"www-authenticate": "Bearer"})


async def _read_body(request: Request, limit: int) -> bytearray:
    body, size = bytearray(), int(request.headers.get("content-length", 0))
    try:
        async with asyncio.timeout(limits.BODY_SECONDS):
            if size <= limit:
                async for chunk in request.stream():
                    body += chunk
                    if (size := len(body)) > limit:
                        break
    except TimeoutError:
        reason = f"The body did not arrive within {limits.BODY_SECONDS} s."
        raise HttpError(408, reason, {"connection": "close"}) from None
    if size > limit:
        reason = f"The body is over {limit:,} bytes (--max_request_bytes). Send fewer instances."
        raise HttpError(413, reason)
    return body


def _parse_json(body: bytearray) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The body is not JSON in UTF-8: {shorten(str(error), 200)}.") from None
