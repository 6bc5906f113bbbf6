"""From the kernel's OOM records to incidents, each exactly once."""

import mmap
import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from memqos.cgroups.layout import Place, Role, locate_names
from memqos.cgroups.tree import Cgroup
from memqos.kernel import boot_id
from memqos.kube.pod import Pod
from memqos.live.registry import Identity, Registry
from memqos.policy.oom import Memory, OomKill, Process, explain_kill, find_cause, passed_over
from memqos.policy.verdicts import OWN_SCOPES, Scope
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.report.metrics import Ledger
from memqos.report.reporter import Reporter
from memqos.tracing import records
from memqos.tracing.tracer import Tracer, page_bytes, wall_time

# Below this a cgroup is out of the programs' sight, and its names may be a pod's invention.
_DEEPEST_TRUSTED_LEVEL = 12
# When the ring is nearly full: long enough for a daemon that has just started to list the pods.
_CROWDED_SECONDS = 5
_PAGE = mmap.PAGESIZE


@dataclass(slots=True)
class _Held:
    record: records.Kill
    position: int
    since: float
    cgroup: Cgroup | None = None
    done: bool = False


class Kills:
    """A record stays in the kernel's ring until its incident is stored, so a crash loses none."""

    def __init__(self, tracer: Tracer, registry: Registry, ledger: Ledger, reporter: Reporter):
        self._tracer, self._registry = tracer, registry
        self._ledger, self._reporter = ledger, reporter
        self._held: deque[_Held] = deque()

    def process(self, patience: float) -> None:
        """`patience` is how long a kill may wait for its container's name."""
        now = time.monotonic()
        self._held.extend(_Held(*each, now) for each in self._tracer.unseen_kills())
        if self._tracer.kills.fullness() > 0.75:
            patience = min(patience, _CROWDED_SECONDS)
        for held in self._held:
            if held.done:
                continue
            victim = self._identify(held.record.victim, held.cgroup)
            held.cgroup = victim.cgroup
            if victim.is_complete or now - held.since >= patience:
                held.done = True
                if _incident_id(held.record) not in self._reporter:
                    self._report(held.record, victim)
        while self._held and self._held[0].done and not self._reporter.unstored:
            self._tracer.kills.consume(self._held.popleft().position)

    def _identify(self, where: records.Whereabouts, known: Cgroup | None = None) -> Identity:
        cgroup = self._registry.find(where.cgroup) or known
        if cgroup is None:
            parent, name = records.text(where.parent_name), records.text(where.name)
            # Once kubepods is published, what the programs did not find under it is not a pod.
            unplaced = not self._tracer.published and where.level <= _DEEPEST_TRUSTED_LEVEL
            place = locate_names(parent, name) if where.role or unplaced else Place(Role.OUTSIDE)
            cgroup = Cgroup(where.cgroup, f"{parent}/{name}", place, {})
        return self._registry.identify(cgroup)

    def _scope(self, record: records.Kill, victim: Identity) -> Scope:
        if not record.limiter or self._registry.find(record.limiter):
            return self._registry.scope(record.victim.cgroup, record.limiter)
        above = record.victim.level - record.limiter_level
        if not victim.cgroup or not victim.cgroup.place.pod_uid:
            return Scope.CONTAINER
        return Scope.CONTAINER if above <= 0 else Scope.POD if above == 1 else Scope.NODE

    def _report(self, record: records.Kill, victim: Identity) -> None:
        kill = self._describe(record, victim)
        pod, container, subject = victim.pod, victim.container, victim.subject
        self._ledger.add(metrics.OOM_KILLS, subject, 1, kill.scope)
        if kill.passed_over:
            self._ledger.add(metrics.ORDER_BROKEN, subject, 1)

        only = bool(pod and container and pod.memory_limit == container.memory_limit)
        message = explain_kill(kill, only)
        if pod is None:
            message += f" It was in {msgspec.json.encode(kill.cgroup).decode()}."
        details: dict[str, Any] = msgspec.to_builtins(kill)
        details |= {"cause": find_cause(kill), "sequence": record.sequence}
        incident = Incident(
            time=wall_time(record.time),
            kind=IncidentKind.OOM_KILL,
            **subject.fields(),
            message=message,
            details=details,
            id=_incident_id(record),
        )
        self._reporter.report(incident, pod)

    def _describe(self, record: records.Kill, victim: Identity) -> OomKill:
        assert victim.cgroup
        scope = self._scope(record, victim)
        trigger = self._identify(record.trigger)
        limiter = self._registry.find(record.limiter)
        own = _memory(record.at_victim, record.stats_flushed)
        memory = _memory(record.at_limiter, record.stats_flushed) if scope in OWN_SCOPES else own
        count = min(record.process_count, records.MAX_PROCESSES)
        processes = tuple(map(_process, record.processes[:count]))
        lived: tuple[str, ...] = ()
        if victim.pod and scope not in OWN_SCOPES:
            outlived = partial(self._outlived, wall_time(record.time), limiter)
            lived = passed_over(victim.pod, self._registry.pods.values(), outlived)
        return OomKill(
            scope=scope,
            limiting_cgroup=limiter.path if limiter else None,
            cgroup=victim.cgroup.path,
            victim=processes[0],
            victim_bytes=max(0, record.victim_pages) * _PAGE,
            oom_score_adj=record.victim_score_adj,
            processes=processes,
            process_count=record.process_count,
            container_survived=bool(
                victim.cgroup.place.pod_uid
                and record.leaves_main_process
                and not record.whole_group
            ),
            trigger=_process(record.trigger_process),
            trigger_owner=trigger.subject.name or records.text(record.trigger.name) or "the root",
            trigger_is_own=trigger.pod is not None and trigger.pod is victim.pod,
            memory=memory,
            shmem_outside_container=max(0, (memory.shmem or 0) - (own.shmem or 0)),
            passed_over=lived,
        )

    def _outlived(self, at: float, limiter: Cgroup | None, pod: Pod) -> bool:
        """Whether it has a container under the same limit that ran before then, and still does."""
        under = f"{limiter.path}/" if limiter else "/"
        return any(
            container.running
            and (container.started_at or at) + 1 < at
            and cgroups[0].path.startswith(under)
            and self._registry.has_processes(cgroups[0])
            for container, cgroups in self._registry.view(pod).placed()
        )


def _incident_id(record: records.Kill) -> str:
    return f"oom-{boot_id()[:8]}-{record.time}"


def _process(process: records.Process) -> Process:
    return Process(process.pid, records.text(process.comm))


def _memory(footprint: records.Footprint, flushed: bool) -> Memory:
    usage, limit = footprint.usage * _PAGE, page_bytes(footprint.limit)
    totals = Memory(
        usage, limit if isinstance(limit, int) else None, footprint.children_min * _PAGE
    )
    anon, file, shmem = (
        max(0, n) * _PAGE for n in (footprint.anon, footprint.file, footprint.shmem)
    )
    slack = usage // 10 + 2**20
    # Figures that the kernel has not just flushed are up to 2 s old. Use them if they still add up.
    if anon + file > usage + slack or (not flushed and anon + file < usage - slack):
        return totals
    return msgspec.structs.replace(
        totals,
        anon=anon,
        cache=max(0, file - shmem),
        shmem=shmem,
        kernel=max(0, usage - anon - file),
    )
