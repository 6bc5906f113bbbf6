"""Counts from cgroup files what BPF cannot trace. Files tell neither cause nor verdict."""

import mmap
import time

from memqos.cgroups.files import read_keyed
from memqos.live.auditor import Auditor
from memqos.live.registry import Identity, Registry
from memqos.policy.verdicts import Verdict
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.report.metrics import Ledger
from memqos.report.reporter import Reporter

UNKNOWN = "unknown"


class Polling:
    def __init__(
        self,
        missing: frozenset[str],
        registry: Registry,
        auditor: Auditor,
        ledger: Ledger,
        reporter: Reporter,
    ) -> None:
        self._missing, self._registry, self._auditor = missing, registry, auditor
        self._ledger, self._reporter = ledger, reporter
        self._readings: dict[tuple[int, str], int] = {}

    def poll(self) -> None:
        self._readings = {k: v for k, v in self._readings.items() if k[0] in self._registry.by_id}
        for audit in self._auditor.pods.values():
            view, in_containers = audit.view, 0
            for container, (cgroup, *_) in view.placed():
                identity = Identity(cgroup, view.pod, container)
                if "reclaim" in self._missing:
                    self._count_reclaim(identity)
                if "oom_kills" in self._missing:
                    kills = self._increase(identity, "memory.events", "oom_kill")
                    self._count_kills(identity, kills)
                    in_containers += kills
            # The pod's count takes in containers that came and went between two polls.
            if "oom_kills" in self._missing and view.cgroup:
                identity = Identity(view.cgroup, view.pod)
                kills = self._increase(identity, "memory.events", "oom_kill") - in_containers
                only = view.pod.containers[0] if len(view.pod.containers) == 1 else None
                self._count_kills(identity._replace(container=only), kills)

    def _increase(self, identity: Identity, file: str, key: str) -> int:
        assert identity.cgroup
        cgroup = identity.cgroup
        value = (read_keyed(self._registry.mount, cgroup.path, file) or {}).get(key)
        if value is None:
            return 0
        start = value if cgroup.id <= self._registry.newest_at_start else 0
        before = self._readings.get((cgroup.id, key), start)
        self._readings[cgroup.id, key] = value
        return value - before

    def _count_reclaim(self, identity: Identity) -> None:
        if size := self._increase(identity, "memory.stat", "pgsteal") * mmap.PAGESIZE:
            self._ledger.add(metrics.RECLAIMED, identity.subject, size, UNKNOWN, UNKNOWN)
            self._ledger.add(metrics.JUDGED, identity.subject, size, Verdict.UNJUDGED)

    def _count_kills(self, identity: Identity, processes: int) -> None:
        if processes <= 0:
            return
        subject = identity.subject
        self._ledger.add(metrics.OOM_KILLS, subject, 1, UNKNOWN)
        incident = Incident(
            time=time.time(),
            kind=IncidentKind.OOM_KILL,
            **subject.fields(),
            message=f"memory.events counts {processes} more OOM kill{'s' * (processes > 1)}. "
            "Without BPF, the victim and the limit are not known.",
            details={"scope": UNKNOWN, "process_count": processes},
        )
        self._reporter.report(incident, identity.pod)
