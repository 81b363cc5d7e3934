"""Prometheus metrics. No label contains user input, so label cardinality is bounded."""

import time
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send


class ServerMetrics:
    """The server's collectors, in a registry of their own."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.request_counter = Counter(
            "kgcover_requests", "Number of HTTP requests", ("route", "status"), registry=registry
        )
        self.latency_histogram = Histogram(
            "kgcover_request_seconds",
            "Seconds until the response starts",
            ("route",),
            registry=registry,
        )
        self.release_info = Info("kgcover_release", "The release being served", registry=registry)
        self.stale_gauge = Gauge(
            "kgcover_stale", "1 if the live release cannot be loaded", registry=registry
        )
        self.warning_gauge = Gauge(
            "kgcover_cautions", "Number of coverage guarantees with a warning", registry=registry
        )


@dataclass(frozen=True)
class MetricsMiddleware:
    """Records each request's route, status code and time to the start of the response."""

    app: ASGIApp
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "path", "other")
                self.metrics.request_counter.labels(route, message["status"]).inc()
                self.metrics.latency_histogram.labels(route).observe(
                    time.perf_counter() - start_time
                )
            await send(message)

        start_time = time.perf_counter()
        await self.app(scope, receive, send_and_record)
