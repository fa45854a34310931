"""Gauges that every reader sees. The SDK's own give each value to only one collection."""

import time
from collections.abc import Iterator, Mapping

from opentelemetry.metrics import CallbackOptions, Meter, Observation

FRESH_SECONDS = 15.0
"""A value that has not been set for this long is left out, so an outage shows as a gap."""

_Values = dict[tuple[tuple[str, str], ...], tuple[float, float]]
_by_name: dict[str, _Values] = {}
"""A meter keeps only the first callback for a name, so a process's buses share their values."""


class Gauge:
    def __init__(self, meter: Meter, name: str, unit: str = "") -> None:
        self._values = _by_name.setdefault(name, {})
        meter.create_observable_gauge(name, [self._observe], unit)

    def set(self, value: float, labels: Mapping[str, str] | None = None) -> None:
        self._values[tuple((labels or {}).items())] = value, time.monotonic()

    def _observe(self, _: CallbackOptions) -> Iterator[Observation]:
        oldest = time.monotonic() - FRESH_SECONDS
        for labels, (value, at) in self._values.copy().items():
            if at >= oldest:
                yield Observation(value, dict(labels))
