"""The values that `get_metrics()` returns."""

from dataclasses import dataclass, field

__all__ = ["Counter", "Gauge", "Histogram", "Metric", "Vector"]


@dataclass
class Metric:
    name: str
    labels: dict[str, str] = field(default_factory=dict, kw_only=True)


@dataclass
class Counter(Metric):
    """A total that only grows."""

    value: int


@dataclass
class Gauge(Metric):
    """A value at this moment."""

    value: float


@dataclass
class Vector(Metric):
    """One counter for each position."""

    values: list[int]


@dataclass
class Histogram(Metric):
    """Observations. `buckets` maps an upper bound to the count at or below it."""

    count: int
    sum: float
    buckets: dict[str, int]

    def observe(self, value: float) -> None:
        self.count += 1
        self.sum += value
        for bound in self.buckets:
            if value <= float(bound):
                self.buckets[bound] += 1
