"""Runs uvicorn on the server's socket until a signal comes, and guards each connection."""

import asyncio
import ipaddress
import logging
import signal
import socket
from collections.abc import Mapping

import httptools
import uvicorn
import uvloop
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kjbert.errors import InputError
from kjbert.serving import options as limits
from kjbert.serving.app import App
from kjbert.serving.instances import Service
from kjbert.serving.options import Options
from kjbert.serving.routes import Route
from kjbert.wording import count

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    """Return a listening socket, or raise InputError if the address cannot be used."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError means an invalid host name.
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(
            f"Cannot listen on port {port} of {host}: {reason}. Give another --port or --host."
        ) from None


def serve(
    service: Service,
    options: Options,
    listener: socket.socket,
    routes: Mapping[str, Route] | None = None,
) -> None:
    """Serve until SIGTERM or SIGINT. Requests that have begun then get `shutdown_seconds`."""
    app = App(service, options, routes)
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="critical",  # the application reports its own failures
        access_log=False,
        proxy_headers=False,
        server_header=False,
        limit_concurrency=limits.MAX_CONNECTIONS + 1,
        timeout_keep_alive=limits.IDLE_SECONDS,
        timeout_graceful_shutdown=options.shutdown_seconds,
    )
    server = uvicorn.Server(config)
    # uvicorn passes a signal on once it has finished, which would then end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: setattr(server, "should_exit", True))
    host, port = listener.getsockname()[:2]
    if not options.token and not ipaddress.ip_address(host).is_loopback:
        log.warning("Anyone who reaches %s can use the model. --token_file requires a token.", host)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    async def warm_up() -> None:
        await app.warm_up()
        others = "".join(f", {path}" for path in routes or () if path != "/")
        log.info("Serving at %s%s%s", address, options.predict_route, others)

    async def run() -> None:
        serving, warming = map(asyncio.create_task, (server.serve([listener]), warm_up()))
        await next(asyncio.as_completed([serving, warming]))  # raises if the model cannot run
        await serving
        if unfinished := len(server.server_state.connections):
            log.warning("Gave up on %s (--shutdown_seconds).", count(unfinished, "connection"))

    uvloop.run(run())
    log.info("Stopped.")


class _Parser(httptools.HttpRequestParser):
    """Keeps the bytes after the headers of an upgrade request, which httptools does not parse."""

    unparsed = b""

    def feed_data(self, data: bytes) -> None:  # type: ignore[override]
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.unparsed = data[upgrade.args[0] :]


class Connection(HttpToolsProtocol):
    """Limits the size of headers, ignores offers of another protocol, and drops stalled clients.

    httptools skips the body of a request with an `Upgrade` header, such as Java's `Upgrade: h2c`.
    Such a request is therefore parsed a second time, without that header.
    """

    parser: _Parser
    _header_bytes: int | None = None  # None except while headers arrive
    _to_parse_again = b""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._reset_parser()
        self._stall_check = self.loop.call_later(limits.IDLE_SECONDS, self._abort_if_stalled, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stall_check.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self._header_bytes is not None:
            self._header_bytes += len(data)
        super().data_received(data)
        while self._to_parse_again:
            data, self._to_parse_again = self._to_parse_again + self.parser.unparsed, b""
            self._reset_parser()
            super().data_received(data)
        if (self._header_bytes or 0) > limits.MAX_HEADER_BYTES:
            self.send_400_response(f"The headers are over {limits.MAX_HEADER_BYTES:,} bytes.")

    def on_message_begin(self) -> None:
        self._header_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes, parser = None, self.parser
        if not (parser.should_upgrade() and b"upgrade" in dict(self.headers)):
            super().on_headers_complete()
            return
        version = parser.get_http_version().encode()
        request_line = b"%s %s HTTP/%s" % (parser.get_method(), self.url, version)
        headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        self._to_parse_again = b"\r\n".join([request_line, *headers, b"\r\n"])

    def on_message_complete(self) -> None:
        if not self._to_parse_again:
            super().on_message_complete()

    def _reset_parser(self) -> None:
        self.parser = _Parser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does

    def _abort_if_stalled(self, request_at_last_check: object) -> None:
        """Drop a client that finishes no request or reads no answer. uvicorn never would."""
        request = self.cycle
        is_working = request and not (request.response_complete or self.flow.write_paused)
        if request is request_at_last_check and not is_working:
            self.transport.abort()
        else:
            self._stall_check = self.loop.call_later(
                limits.IDLE_SECONDS, self._abort_if_stalled, None if is_working else request
            )
