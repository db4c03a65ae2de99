"""The server's routes and limits."""

from dataclasses import dataclass, field

METRICS_ROUTE, OPENAPI_ROUTE = OWN_ROUTES = "/metrics", "/openapi.json"
MAX_HEADER_BYTES = 64 << 10
MAX_CONNECTIONS = 1000
BODY_SECONDS = 30
IDLE_SECONDS = 620  # Google's load balancers keep a connection for 600 s and must close it first.
QUEUED_BODIES = 64  # The queue holds at most this many times `max_request_bytes`.


@dataclass(frozen=True)
class Options:
    """Holds the settings of the server that its flags and environment variables choose."""

    predict_route: str = "/predict"
    health_route: str = "/health"
    token: str | None = field(default=None, repr=False)
    max_request_bytes: int = 3 << 19  # AI Platform's 1.5 MB
    max_instances: int = 1000
    max_queue: int = 10_000
    shutdown_seconds: int = 15
