"""Keeps the audit current, pod by pod, and tells the kernel where each floor lies."""

import mmap
import time
from collections.abc import Hashable, Iterator

from memqos.cgroups.layout import Role
from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.kube.pod import Pod
from memqos.live.registry import Registry
from memqos.policy.audit import Audit, audit_node
from memqos.policy.findings import Finding, amount
from memqos.policy.pod_audit import Floor, PodAudit, audit_pod
from memqos.tracing import records
from memqos.tracing.tracer import Tracer

# Tallies are read up to two ticks after the pages went.
FAULT_MEMORY_SECONDS = 4.0
_PROMISES = {
    None: records.Promise.NONE,
    "memory.low": records.Promise.SOFT,
    "memory.min": records.Promise.HARD,
}


class Auditor:
    def __init__(self, registry: Registry, config: Config, tracer: Tracer | None) -> None:
        self._registry, self._state = registry, registry.state
        self._config, self._tracer = config, tracer
        self.pods: dict[str, PodAudit] = {}
        self.audit = Audit()
        self.findings: list[Finding] = []  # Those that have held for long enough.
        self.due_at = float("inf")  # When one that is waiting will have.
        self._first_seen: dict[Hashable, float] = {}
        self._faults: set[tuple[str, str]] = set()
        self._mended_at: dict[tuple[str, str], float] = {}

    def had_fault(self, path: str, file: str) -> bool:
        """Whether this file fell short of what was promised under it, now or a moment ago."""
        mended_at = self._mended_at.get((path, file), -FAULT_MEMORY_SECONDS)
        return (path, file) in self._faults or time.monotonic() - mended_at < FAULT_MEMORY_SECONDS

    def is_outdated(self, pod: Pod) -> bool:
        last = self.pods.get(pod.uid)
        return last is None or last != audit_pod(last.view, self._state, self._config)

    def refresh(self) -> list[Finding]:
        """Audit what has been touched. Returns the findings that are new."""
        registry, state = self._registry, self._state
        state.taken_at = time.time()
        touched, registry.touched_pods = registry.touched_pods, set()
        while registry.removed_ids:
            removed = registry.removed_ids.pop()
            if self._tracer:
                self._tracer.withdraw(removed)
        known = not state.kubelet.problem
        for uid in touched:
            if known and (pod := registry.pods.get(uid)):
                self.pods[uid] = audit_pod(registry.view(pod), state, self._config)
            else:
                self.pods.pop(uid, None)
            self._publish(uid)
        self.audit = audit_node([*self.pods.values()], state, self._config) if known else Audit()
        new = self._ripen()
        self._note_faults()
        return new

    def forget_harmless_writes(self) -> None:
        """A write matters only for as long as the mismatch that it made."""
        blamed = {(each.cgroup, each.file) for each in self.audit.findings if each.writer}
        self._state.writes = {
            path: kept
            for path, files in self._state.writes.items()
            if (kept := {file: write for file, write in files.items() if (path, file) in blamed})
        }

    def _ripen(self) -> list[Finding]:
        now = time.monotonic()
        shown, found = {each.identity for each in self.findings}, self.audit.findings
        self._first_seen = {f.identity: self._first_seen.get(f.identity, now) for f in found}
        ripe_at = [self._first_seen[each.identity] + each.patience for each in found]
        self.findings = [each for each, at in zip(found, ripe_at, strict=True) if at <= now]
        self.due_at = min((at for at in ripe_at if at > now), default=float("inf"))
        return [each for each in self.findings if each.identity not in shown]

    def _note_faults(self) -> None:
        now = time.monotonic()
        ripe = {(each.cgroup, each.file) for each in self.findings if each.expected is not None}
        faults = {
            (each.cgroup.path, each.file)
            for each in self.audit.shortfalls
            if (each.cgroup.path, each.file) in ripe
        }
        faults.update(fault for pod in self.pods.values() for fault in _own_faults(pod))
        self._mended_at = {
            key: at for key, at in self._mended_at.items() if now - at < FAULT_MEMORY_SECONDS
        } | dict.fromkeys(self._faults - faults, now)
        self._faults = faults

    def _publish(self, uid: str) -> None:
        tracer = self._tracer
        if tracer is None:
            return
        audit = self.pods.get(uid)
        named = audit.view.containers.items() if audit else ()
        floors = {c.id: audit.floors.get(name) for name, own in named if audit for c in own}
        for cgroup in self._registry.cgroups_of(uid):
            if cgroup.id in floors:
                tracer.publish(cgroup.id, _lines(cgroup, floors[cgroup.id]))
            elif cgroup.id not in tracer.published and _is_landmark(cgroup):
                tracer.publish(cgroup.id, _lines(cgroup, None))


def _own_faults(audit: PodAudit) -> Iterator[tuple[str, str]]:
    for finding in audit.findings:
        floor = audit.floors.get(finding.container or "")
        if floor and finding.cgroup and finding.file and finding.file == floor.file:
            stray = audit.view.containers[finding.container or ""][0].place.stray
            if stray or amount(finding.actual) < floor.size:
                yield finding.cgroup, finding.file


def _is_landmark(cgroup: Cgroup) -> bool:
    """The programs find any other cgroup of a pod by its depth under these."""
    return cgroup.place.role in (Role.KUBEPODS, Role.QOS, Role.POD) or cgroup.place.stray


def _lines(cgroup: Cgroup, floor: Floor | None) -> records.Lines:
    if cgroup.place.role is Role.CONTAINER:
        role = records.Role.INNER if cgroup.place.inner else records.Role.CONTAINER
    else:
        role = records.Role.POD if cgroup.place.role is Role.POD else records.Role.TIER
    if floor is None:
        return records.Lines(role=role, promise=records.Promise.UNKNOWN)
    request, size = floor.request // mmap.PAGESIZE, floor.size // mmap.PAGESIZE
    return records.Lines(request, size, role, _PROMISES[floor.file])
