"""Makes other libraries' downloads give up soon on a machine without a network."""

import contextlib
from collections.abc import Iterator
from typing import Any

_TIMEOUTS = (5, 120)  # seconds to connect, and to wait for more of an answer


@contextlib.contextmanager
def short_http_timeouts() -> Iterator[None]:
    """TensorFlow Datasets would retry for minutes, and neither it nor Kaggle sets a time-out."""
    from requests import adapters

    adapter: Any = adapters.HTTPAdapter
    original = adapter.send

    def send(self: Any, request: Any, **options: Any) -> Any:
        self.max_retries = self.max_retries.new(connect=1, other=1)
        return original(
            self, request, **{**options, "timeout": options.get("timeout") or _TIMEOUTS}
        )

    adapter.send = send
    try:
        yield
    finally:
        adapter.send = original
