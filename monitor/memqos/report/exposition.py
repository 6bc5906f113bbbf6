"""The text of a scrape. Most series never move, so only those that have are rendered again."""

import threading
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.registry import Collector

from memqos.report.metrics import Ledger, Metric, Reading

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Exposition:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._process = CollectorRegistry()
        ProcessCollector(registry=self._process)
        self._lines: dict[Reading, bytes] = {}
        self._lock = threading.Lock()

    def render(self, last_scrape: float) -> bytes:
        text: list[bytes] = []
        lines: dict[Reading, bytes] = {}
        with self._lock:
            known = self._lines
            for metric, readings in self._ledger.readings(last_scrape):
                moved = [reading for reading in readings if reading not in known]
                help_line, type_line, *fresh = generate_latest(_One(metric, moved)).splitlines(True)
                known.update(zip(moved, fresh, strict=True))
                own = {reading: known[reading] for reading in readings}
                text += help_line, type_line, *own.values()
                lines |= own
            self._lines = lines
        return b"".join(text) + generate_latest(self._process)


class _One(Collector):
    """A single family, as prometheus-client takes it."""

    def __init__(self, metric: Metric, readings: list[Reading]) -> None:
        self._metric, self._readings = metric, readings

    def collect(self) -> Iterator[Family]:
        metric = self._metric
        family = Family(metric.name.removesuffix("_total"), metric.help, metric.type)
        for series, value in self._readings:
            family.add_sample(metric.name, series.labels(metric), value)
        yield family
