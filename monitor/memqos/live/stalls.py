"""Follows the containers that are losing memory or time, and reads refaults and PSI for them."""

import mmap
import time
from dataclasses import dataclass, field

from memqos.cgroups.files import read_keyed, read_pressure
from memqos.live.auditor import Auditor
from memqos.live.registry import Identity, Registry
from memqos.node import parent_path
from memqos.policy.findings import amount, show
from memqos.policy.stalls import Stuck, Window, judge_window
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.report.metrics import Ledger, Subject
from memqos.report.reporter import Reporter
from memqos.survey import read_usage
from memqos.units import format_bytes, format_duration

# Under node-wide reclaim every container loses something. The worst are read first.
_READ_AT_ONCE = 24
_QUIET_WINDOWS = 6


@dataclass(slots=True)
class Followed:
    identity: Identity
    window: Window = field(default_factory=Window)
    last_window: Window = field(default_factory=Window)
    began: float = field(default_factory=time.monotonic)
    quiet_windows: int = 0
    stuck: Stuck | None = None
    stuck_since: float = 0.0

    def rates(self) -> tuple[float, float]:
        """Bytes and seconds lost each second. A window stays open until its turn to be read."""
        seconds = time.monotonic() - self.began
        window = self.window
        if seconds < self.last_window.seconds:
            window, seconds = self.last_window, self.last_window.seconds
        return window.reclaimed / max(seconds, 1), (window.asleep + window.stalled) / max(
            seconds, 1
        )


class Stalls:
    def __init__(self, registry: Registry, auditor: Auditor, ledger: Ledger, reporter: Reporter):
        self._registry, self._auditor = registry, auditor
        self._ledger, self._reporter = ledger, reporter
        self.followed: dict[str, Followed] = {}  # By the container's cgroup.
        self._readings: dict[int, tuple[int, float]] = {}

    def window(self, identity: Identity) -> Window:
        """Where to add what this container has just lost."""
        if not identity.container or not identity.cgroup:
            return Window()
        cgroup = identity.cgroup
        path = parent_path(cgroup.path) if cgroup.place.inner else cgroup.path
        if path not in self.followed:
            self.followed[path] = Followed(identity)
        self.followed[path].quiet_windows = 0
        return self.followed[path].window

    def stuck_for(self, reason: Stuck) -> dict[str, float]:
        now = time.monotonic()
        return {p: now - f.stuck_since for p, f in self.followed.items() if f.stuck is reason}

    def close_windows(self) -> None:
        registry = self._registry
        self.followed = {
            path: followed
            for path, followed in self.followed.items()
            if path in registry.state.cgroups and followed.quiet_windows < _QUIET_WINDOWS
        }
        self._readings = {k: v for k, v in self._readings.items() if k in registry.by_id}
        worst = sorted(self.followed.items(), key=lambda each: _urgency(each[1]), reverse=True)
        for path, followed in worst[:_READ_AT_ONCE]:
            self._close(path, followed)
        stuck = [(f.identity.subject, (f.stuck,), 1.0) for f in self.followed.values() if f.stuck]
        self._ledger.replace(metrics.STUCK, stuck)

    def _close(self, path: str, followed: Followed) -> None:
        now, window = time.monotonic(), followed.window
        window.seconds = max(now - followed.began, 1.0)
        had_baseline = self._read(path, followed.identity.subject, window)
        stuck = judge_window(window, followed.stuck) if had_baseline else None
        if stuck and stuck is not followed.stuck:
            followed.stuck_since = followed.began
            self._report(path, followed.identity, stuck, window)
        followed.stuck = stuck
        followed.quiet_windows += not window.refaulted
        followed.last_window, followed.window, followed.began = window, Window(), now

    def _read(self, path: str, subject: Subject, window: Window) -> bool:
        mount, cgroup_id = self._registry.mount, self._registry.state.cgroups[path].id
        stat = read_keyed(mount, path, "memory.stat")
        if stat is None:
            return False
        pages = stat.get("workingset_refault_file", 0) + stat.get("workingset_refault_anon", 0)
        pressure = read_pressure(mount, path)
        before = self._readings.get(cgroup_id)
        reading = self._readings[cgroup_id] = (pages, pressure[0] if pressure else 0.0)
        is_old = cgroup_id <= self._registry.newest_at_start
        pages_before, seconds_before = before or (reading if is_old else (0, 0.0))
        refaulted = max(0, pages - pages_before) * mmap.PAGESIZE
        self._ledger.add(metrics.REFAULTED, subject, refaulted)
        if pressure:
            window.pressure = max(0.0, pressure[0] - seconds_before)
            self._ledger.add(metrics.PRESSURE, subject, window.pressure)
        window.refaulted = refaulted if before else 0
        return before is not None

    def _report(self, path: str, identity: Identity, stuck: Stuck, window: Window) -> None:
        usage = read_usage(self._registry.mount, path)
        if usage is None:
            return
        file = "memory.high" if stuck is Stuck.THROTTLED else "memory.max"
        holder, threshold = self._tightest(path, file)
        counted = self._ledger.counters(identity.subject)
        rate = int(window.refaulted / window.seconds)
        details: dict[str, object] = {"cgroup": holder, "file": file, "threshold": threshold}
        if stuck is Stuck.THROTTLED:
            lost = counted.get((metrics.THROTTLED, ()), 0.0)
            origin = self._origin(identity, holder, threshold)
            details |= {"seconds_lost": round(lost, 1), "origin": origin}
            message = (
                f"Stuck at memory.high ({show(threshold)}, {origin}), which has cost it "
                f"{format_duration(lost)}."
            )
            can_swap = (
                self._registry.state.machine.swap and self._tightest(path, "memory.swap.max")[1]
            )
            if usage.anon + usage.shmem > usage.cache and not can_swap:
                message += " Its memory is anonymous and it has no swap, so reclaim cannot help."
        else:
            lost = counted.get((metrics.PRESSURE, ()), window.stalled)
            details |= {"seconds_lost": round(lost, 1), "refault_bytes_per_second": rate}
            message = (
                f"Thrashing at its own limit ({show(threshold)}): it reads back "
                f"{format_bytes(rate)}/s of what was just reclaimed, and has stalled for "
                f"{format_duration(lost)}. Raise the limit."
            )
        incident = Incident(
            time=time.time(),
            kind=IncidentKind(stuck.value),
            **identity.subject.fields(),
            message=message,
            details=details,
        )
        self._reporter.report(incident, identity.pod)

    def _tightest(self, path: str, file: str) -> tuple[str, int | str]:
        cgroups, values = self._registry.state.cgroups, []
        while path in cgroups:
            values.append((path, cgroups[path].values.get(file, "max")))
            path = parent_path(path)
        return min(values, key=lambda each: amount(each[1]))

    def _origin(self, identity: Identity, holder: str, threshold: int | str) -> str:
        audit = self._auditor.pods.get(identity.pod.uid) if identity.pod else None
        for finding in self._auditor.findings:
            if (finding.cgroup, finding.file) == (holder, "memory.high"):
                if finding.writer:
                    return f"written by {finding.writer.process}"
                return f"not what the kubelet would set now: {finding.kind}"
        if audit and identity.container:
            promised = (audit.promise.pod, audit.promise.containers[identity.container.name])
            if any(values.get("memory.high") == threshold for values in promised):
                factor = self._registry.state.kubelet.settings.throttling_factor
                return f"from the kubelet's memoryThrottlingFactor {factor}"
        return "not set by the kubelet"


def _urgency(followed: Followed) -> tuple[bool, float, float]:
    """Those that may be stuck, then whoever has waited longest to be read."""
    window = followed.window
    at_own_limit = bool(followed.stuck or window.asleep or window.reclaimed_by_own_limit)
    return at_own_limit, -followed.began, window.reclaimed
