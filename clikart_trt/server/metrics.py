"""Prometheus metrics of one engine."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from clikart_trt.generation import AsyncEngine

SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, engine: AsyncEngine) -> None:
        self._engine = engine
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "clikart_requests",
            "Requests by HTTP status; 499 is a disconnect",
            ["status"],
            registry=registry,
        )
        self.first_token = Histogram(
            "clikart_time_to_first_token_seconds",
            "Of streamed requests",
            buckets=SECONDS,
            registry=registry,
        )
        self.duration = Histogram(
            "clikart_request_seconds",
            "Of requests that completed",
            buckets=SECONDS,
            registry=registry,
        )
        ProcessCollector(registry=registry)
        registry.register(self)

    def collect(self) -> Iterator[Metric]:
        counters, gauges = asdict(self._engine.counters), self._engine.status()._asdict()
        del gauges["lost"]
        for family, values in ((CounterMetricFamily, counters), (GaugeMetricFamily, gauges)):
            for name, value in values.items():
                yield family(f"clikart_{name}", name.replace("_", " ").capitalize(), value)
