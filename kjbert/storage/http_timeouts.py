"""Makes the downloads of TensorFlow Datasets and Kaggle, which set no timeout, give up soon."""

import contextlib
from collections.abc import Iterator
from typing import Any

_TIMEOUTS = (5, 120)  # seconds to connect, and to wait for more of an answer


@contextlib.contextmanager
def short_http_timeouts() -> Iterator[None]:
    """Give every call of `requests` in the block a timeout and at most one retry to connect."""
    from requests import adapters

    adapter: Any = adapters.HTTPAdapter
    original = adapter.send

    def send(self: Any, request: Any, **options: Any) -> Any:
        self.max_retries = self.max_retries.new(connect=1, other=1)
        options["timeout"] = options.get("timeout") or _TIMEOUTS
        return original(self, request, **options)

    adapter.send = send
    try:
        yield
    finally:
        adapter.send = original
