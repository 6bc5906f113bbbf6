"""Every metric, and the values that the daemon has counted."""

import threading
import time
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple

from memqos.kube.pod import Pod
from memqos.units import printable


class Subject(NamedTuple):
    """With no container, the pod's own charges. With no pod, the rest of the node."""

    namespace: str = ""
    pod: str = ""
    container: str = ""
    qos_class: str = ""

    @classmethod
    def of(cls, pod: Pod, container: str = "") -> "Subject":
        return cls(pod.namespace, pod.name, container, pod.qos_class.value)

    @property
    def name(self) -> str:
        return "/".join(filter(None, self[:3]))

    def fields(self) -> dict[str, Any]:
        """As an Incident has them."""
        return {name: value or None for name, value in self._asdict().items()}


class Metric(NamedTuple):
    name: str
    type: Literal["counter", "gauge"]
    labels: tuple[str, ...]
    help: str
    per_container: bool = True


def _counter(name: str, labels: str, help_text: str, per_container: bool = True) -> Metric:
    return Metric(f"memqos_{name}_total", "counter", (*labels.split(),), help_text, per_container)


def _gauge(name: str, labels: str, help_text: str, per_container: bool = True) -> Metric:
    return Metric(f"memqos_{name}", "gauge", (*labels.split(),), help_text, per_container)


RECLAIMED = _counter("reclaimed_bytes", "cause scope", "Memory that reclaim took.")
JUDGED = _counter("judged_reclaim_bytes", "verdict", "The same memory, by verdict.")
UNEXPECTED = _counter(
    "unexpected_reclaim_bytes", "verdict", "Memory taken from under a promised floor."
)
CAUSED = _counter(
    "caused_reclaim_bytes", "scope", "Memory reclaimed from anyone for its allocations."
)
STALLED = _counter(
    "reclaim_stall_seconds", "scope", "Time spent in direct reclaim, summed over tasks."
)
THROTTLED = _counter("throttled_seconds", "", "Time lost to memory.high, summed over tasks.")
REFAULTED = _counter("refaulted_bytes", "", "Reclaimed memory that had to be read back.")
PRESSURE = _counter("pressure_seconds", "", "Time in which some task waited for memory (PSI).")
OOM_KILLS = _counter("oom_kills", "scope", "OOM kills, one for each decision of the kernel.")
ORDER_BROKEN = _counter(
    "oom_order_violations", "", "OOM kills that passed over a pod of a lower QoS class."
)
EVICTIONS = _counter("evictions", "", "Evictions by the kubelet for memory.")
FLOOR = _gauge("floor_bytes", "protection", "The floor that was promised: hard, soft or none.")
STUCK = _gauge("stuck", "reason", "1 while it is stuck: throttled or thrashing.")
FINDING = _gauge("finding", "kind severity", "1 while an audit finding holds.")

CORRECTIONS = _counter("corrections", "kind result", "Attempts to correct a cgroup file.", False)
LOST = _counter("lost_records", "kind", "Records for which there was no room.", False)
POD_EVENTS = _counter("pod_events", "result", "Events for pods, by what became of them.", False)
NODE_INFO = _gauge(
    "node_info",
    "version kubelet_version policy throttling_factor kernel lru mode loader probes",
    "Always 1.",
    False,
)
SIGNAL = _gauge("signal_available", "signal", "1 if memqos can see this, and 0 if not.", False)
PODS_STALE = _gauge("pods_stale_seconds", "", "Time since the pod list was last right.", False)
DYING = _gauge("dying_cgroups", "", "Removed cgroups that the kernel has not yet freed.", False)
ALLOCATABLE = _gauge("allocatable_bytes", "", "Capacity, less the kubelet's reservations.", False)

METRICS = tuple(value for value in list(globals().values()) if isinstance(value, Metric))
NODE = Subject()

Key = tuple[Metric, tuple[str, ...]]


class Series:
    __slots__ = ("born", "extra", "subject", "value")

    def __init__(self, subject: Subject, extra: tuple[str, ...]) -> None:
        self.subject, self.extra = subject, extra
        self.value = 0.0
        self.born = time.monotonic()

    def labels(self, metric: Metric) -> dict[str, str]:
        labels = self.subject._asdict() if metric.per_container else {}
        labels |= dict(zip(metric.labels, self.extra, strict=True))
        return {name: printable(value) for name, value in labels.items()}


Reading = tuple[Series, float]


class Ledger:
    """Written by the daemon's loop, and read by scrapes."""

    def __init__(self) -> None:
        self._series: dict[Subject, dict[Key, Series]] = {}
        self._gauged: dict[Metric, set[tuple[Subject, tuple[str, ...]]]] = {}
        self._lock = threading.RLock()

    def add(self, metric: Metric, subject: Subject, amount: float, *extra: str) -> None:
        with self._lock:
            self._find(metric, subject, extra).value += amount

    def set(self, metric: Metric, subject: Subject, value: float, *extra: str) -> None:
        with self._lock:
            self._find(metric, subject, extra).value = value

    def discard(self, metric: Metric, subject: Subject, *extra: str) -> None:
        with self._lock:
            own = self._series.get(subject, {})
            own.pop((metric, extra), None)
            if not own:
                self._series.pop(subject, None)

    def at_once(self) -> AbstractContextManager[bool]:
        """No scrape sees what is done inside half done."""
        return self._lock

    def replace(
        self, metric: Metric, samples: Iterable[tuple[Subject, tuple[str, ...], float]]
    ) -> None:
        """Make these the gauge's only series."""
        values = {(subject, extra): value for subject, extra, value in samples}
        with self._lock:
            for subject, extra in self._gauged.get(metric, set()) - values.keys():
                self.discard(metric, subject, *extra)
            for (subject, extra), value in values.items():
                self._find(metric, subject, extra).value = value
            self._gauged[metric] = set(values)

    def subjects(self) -> list[Subject]:
        return list(self._series)

    def counters(self, subject: Subject) -> dict[Key, float]:
        """Those that have moved."""
        return {
            key: series.value
            for key, series in self._series.get(subject, {}).items()
            if series.value and key[0].type == "counter"
        }

    def forget(self, subject: Subject) -> None:
        with self._lock:
            self._series.pop(subject, None)

    def readings(self, last_scrape: float) -> list[tuple[Metric, list[Reading]]]:
        """A counter born since `last_scrape` reads 0 this once, so that its first rise shows."""
        found: dict[str, list[Reading]] = {metric.name: [] for metric in METRICS}
        with self._lock:
            for own in self._series.values():
                for (metric, _), series in own.items():
                    # LOST is the kernel's count, which carries on from one daemon to the next.
                    counts_from_zero = metric.type == "counter" and metric is not LOST
                    unseen = series.born > last_scrape and counts_from_zero
                    found[metric.name].append((series, 0.0 if unseen else series.value))
        return [(metric, found[metric.name]) for metric in METRICS if found[metric.name]]

    def _find(self, metric: Metric, subject: Subject, extra: tuple[str, ...]) -> Series:
        own = self._series.setdefault(subject, {})
        if (metric, extra) not in own:
            own[metric, extra] = Series(subject, extra)
        return own[metric, extra]
