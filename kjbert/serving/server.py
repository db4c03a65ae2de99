"""Opens the server's socket, and runs uvicorn on it until a signal stops it."""

import asyncio
import ipaddress
import logging
import signal
import socket

import uvicorn
import uvloop

from kjbert.errors import InputError
from kjbert.serving.app import App
from kjbert.serving.connection import Connection
from kjbert.serving.instances import Service
from kjbert.serving.options import IDLE_SECONDS, MAX_CONNECTIONS, Options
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


def serve(service: Service, options: Options, listener: socket.socket) -> None:
    """Serve until SIGTERM or SIGINT. Requests that have begun then get `shutdown_seconds`."""
    app = App(service, options)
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
        limit_concurrency=MAX_CONNECTIONS + 1,
        timeout_keep_alive=IDLE_SECONDS,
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
        log.info("Serving at %s%s", address, options.predict_route)

    async def run() -> None:
        serving, warming = map(asyncio.create_task, (server.serve([listener]), warm_up()))
        await next(asyncio.as_completed([serving, warming]))  # raises if the model cannot run
        await serving
        if unfinished := len(server.server_state.connections):
            log.warning("Gave up on %s (--shutdown_seconds).", count(unfinished, "connection"))

    uvloop.run(run())
    log.info("Stopped.")
