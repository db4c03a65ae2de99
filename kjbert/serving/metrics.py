"""What the server tells Prometheus."""

import functools
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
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
