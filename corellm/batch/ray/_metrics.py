"""Passes an engine's metrics on to Ray's Prometheus endpoint."""

import re
from collections.abc import Iterable, Iterator

import ray.util.metrics

from corellm.metrics import Counter, Gauge, Histogram, Metric, Vector


class Exporter:
    """Each value is a gauge, since the engine reports totals and Ray's counters take increments."""

    def __init__(self) -> None:
        self._gauges: dict[str, ray.util.metrics.Gauge] = {}

    def export(self, metrics: Iterable[Metric]) -> None:
        for metric in metrics:
            for suffix, labels, value in _samples(metric):
                name, tags = re.sub(r"\W", "_", metric.name + suffix), metric.labels | labels
                if name not in self._gauges:
                    self._gauges[name] = ray.util.metrics.Gauge(name, metric.name, tuple(tags))
                self._gauges[name].set(value, tags)


def _samples(metric: Metric) -> Iterator[tuple[str, dict[str, str], float]]:
    if isinstance(metric, Counter | Gauge):
        yield "", {}, metric.value
    elif isinstance(metric, Vector):
        yield from (("", {"position": str(at)}, value) for at, value in enumerate(metric.values))
    elif isinstance(metric, Histogram):
        yield from (("_bucket", {"le": bound}, count) for bound, count in metric.buckets.items())
        yield from (("_sum", {}, metric.sum), ("_count", {}, metric.count))
