"""The server's routes and limits."""

from dataclasses import dataclass, field

from kjbert.flag import flag_field

METRICS_ROUTE, OPENAPI_ROUTE = "/metrics", "/openapi.json"
MAX_HEADER_BYTES = 64 * 1024
MAX_CONNECTIONS = 1000
BODY_SECONDS = 30  # how long a client may take to send a request's body
IDLE_SECONDS = 620  # Google's load balancers keep a connection for 600 s and must close it first.
QUEUED_BODIES = 64  # The queue holds at most this many times `max_request_bytes`.


# fmt: off
@dataclass(frozen=True)
class Options:
    """Holds the settings of the server that its flags and environment variables choose."""

    predict_route: str = "/predict"
    health_route: str = "/health"
    token: str | None = field(default=None, repr=False)
    max_request_bytes: int = flag_field("limits", "integer", 1536 * 1024,  # as on AI Platform
        "The largest body of a request.", minimum=1)
    max_instances: int = flag_field("limits", "integer", 1000,
        "The most instances in a request.", minimum=1)
    max_queue: int = flag_field("limits", "integer", 10_000,
        "The most instances that may wait, before requests get a 503.", minimum=1)
    shutdown_seconds: int = flag_field("limits", "integer", 15,
        "How long requests in progress may take after SIGTERM or Ctrl-C.", minimum=0)
# fmt: on
