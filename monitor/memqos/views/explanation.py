"""One pod: what it was promised, what it has, what happened to it, and what to do."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec import Struct

from memqos.kube.pod import Container, Pod
from memqos.live.accounts import INCIDENT_BYTES
from memqos.live.activity import Activity
from memqos.node import NodeState, PodView, join_pods
from memqos.policy.findings import Finding, Kind, Severity
from memqos.policy.oom import OomCause
from memqos.policy.order import eviction_order, kill_order
from memqos.policy.pod_audit import Floor, audit_pod
from memqos.policy.stalls import THROTTLED_SHARE, Stuck
from memqos.policy.verdicts import UNEXPECTED, Verdict
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.snapshot import Snapshot
from memqos.units import format_bytes, format_duration
from memqos.views.chain import Link, build_chain, chain_paths
from memqos.views.names import find_pod

# For how long a kill or an eviction is still the news about a living pod.
_NEWS_SECONDS = 3600
_AFTER_A_KILL: dict[str, str] = {
    OomCause.OWN_LIMIT: "Raise the memory limit, or make the workload use less.",
    OomCause.TMPFS: "Delete the pod's files in tmpfs, or the pod. A restart does not free them.",
    OomCause.PINNED_CACHE: "Set `guard_kubelet_values: true` and enforce, or request less than "
    "the limit.",
    OomCause.NEIGHBOUR: "Give the neighbour a limit, or raise this pod's request.",
    OomCause.NODE: "Free memory on the node, or raise this pod's request.",
}
_STALLING = "stalling"
_WHEN_STUCK: dict[str, str] = {
    _STALLING: "If it is near its throttle line or limit, raise the limit. If not, `memqos top` "
    "shows what else presses on the node.",
    Stuck.THROTTLED: "Raise the request or the limit, which moves memory.high up.",
    Stuck.THRASHING: "Raise the memory limit: the working set does not fit.",
}


class Rank(Struct, frozen=True):
    position: int  # 1 goes first.
    of: int


class History(Struct, frozen=True, kw_only=True):
    """What the daemon saw. None is for what it cannot trace."""

    recent_seconds: float
    recent_reclaim: dict[str, int] | None  # Bytes by verdict.
    watched_seconds: float  # The rest is over this time.
    stalled_seconds: float | None
    throttled_seconds: float | None
    oom_kills: int


class Explanation(Struct, frozen=True, kw_only=True):
    node: str
    taken_at: float
    namespace: str
    pod: str
    qos_class: str | None
    phase: str
    static: bool = False
    critical: bool = False  # The kubelet never evicts it.
    verdict: str  # broken, breached, harmed, kept, unprotected, ended or unknown
    summary: str
    floors: dict[str, Floor] = {}
    chain: Sequence[Link] = ()
    findings: Sequence[Finding] = ()
    history: History | None = None
    incidents: Sequence[Incident] = ()
    eviction_rank: Rank | None = None
    kill_ranks: dict[str, Rank] = {}
    next_steps: Sequence[str] = ()
    missing: Sequence[str] = ()


def explain(snapshot: Snapshot, text: str) -> Explanation:
    state = snapshot.state
    name, pod = find_pod(snapshot, text)
    views = join_pods(state)
    view = next((each for each in views if each.pod is pod), None)
    findings: list[Finding] = []
    chain: list[Link] = []
    floors: dict[str, Floor] = {}
    if view and view.pod.active:
        audit = audit_pod(view, state, snapshot.choices.as_config())
        floors = {} if state.kubelet.problem else audit.floors
        paths = chain_paths(audit)
        findings = [each for each in snapshot.findings() if bears_on(each, view.pod, paths, floors)]
        chain = build_chain(audit, state, findings, snapshot.choices.enforcing)

    above = {link.cgroup for link in chain}
    incidents = sorted(
        (
            each
            for each in snapshot.incidents
            if (each.namespace, each.pod) == name
            or (not each.pod and str(each.details.get("cgroup")) in above)
        ),
        key=lambda each: each.time,
    )
    daemon = snapshot.daemon
    activity = [a for a in daemon.activity if (a.namespace, a.pod) == name] if daemon else []
    history = _history(snapshot, activity)
    phase = _phase(view)
    case = _Case(state, view, floors, findings, history, activity, incidents)
    verdict, summary = case.verdict(phase)
    return Explanation(
        node=state.name,
        taken_at=state.taken_at,
        namespace=name[0],
        pod=name[1],
        qos_class=pod.qos_class.value if pod else incidents[-1].qos_class,
        phase=phase,
        static=bool(pod and pod.static),
        critical=bool(pod and pod.critical),
        verdict=verdict,
        summary=summary,
        floors=floors,
        chain=chain,
        findings=findings,
        history=history if pod or activity else None,
        incidents=incidents,
        eviction_rank=_eviction_rank(view, views, state) if view and view.containers else None,
        kill_ranks=_kill_ranks(view, views, state) if view else {},
        next_steps=_without_repeats(list(case.next_steps())),
        missing=snapshot.missing,
    )


def bears_on(finding: Finding, pod: Pod, paths: list[str], floors: dict[str, Floor]) -> bool:
    if finding.pod:
        return (finding.namespace, finding.pod) == (pod.namespace, pod.name)
    files = {floor.file for floor in floors.values() if floor.size}
    if finding.cgroup:
        return finding.cgroup in paths and finding.file in (*files, "memory.high", "memory.max")
    if finding.kind is Kind.KERNEL_IGNORES_MIN:
        return bool(files)
    if finding.kind is Kind.PROTECTION_OFF:
        return pod.memory_request > 0
    return finding.kind in (Kind.KUBELET_CONFIG_CHANGED, Kind.KUBELET_TOO_NEW)


def _without_repeats(steps: list[str]) -> list[str]:
    distinct = dict.fromkeys(steps)
    return [
        step
        for step in distinct
        if not any(step.rstrip(".") in other for other in distinct if other != step)
    ]


def _place(finding: Finding) -> str:
    if finding.container:
        return f"In container {finding.container}"
    return "In the pod's cgroup" if finding.pod else f"In {finding.cgroup}"


def _phase(view: PodView | None) -> str:
    if view is None:
        return "Deleted"
    if view.pod.eviction_message:
        return "Evicted"
    return "Terminating" if view.pod.terminating else view.pod.phase or "Unknown"


def total(activity: Sequence[Activity], metric: metrics.Metric) -> float:
    return sum(value for each in activity for value in each.totals.get(metric.name, {}).values())


def distress(activity: Activity) -> str:
    """Empty if there is none. The daemon takes a while to call a container stuck."""
    return activity.stuck or _STALLING * (activity.stall_rate >= THROTTLED_SHARE)


def recent_reclaim(activity: Sequence[Activity]) -> Counter[str]:
    return sum((Counter(each.recent_reclaim) for each in activity), Counter())


def _history(snapshot: Snapshot, activity: Sequence[Activity]) -> History | None:
    if (daemon := snapshot.daemon) is None:
        return None
    watched, traced = max(0.0, snapshot.state.taken_at - daemon.started_at), daemon.signals
    return History(
        recent_seconds=min(daemon.recent_seconds, watched),
        recent_reclaim=dict(recent_reclaim(activity)) if "reclaim" in traced else None,
        watched_seconds=watched,
        stalled_seconds=total(activity, metrics.STALLED) if "stalls" in traced else None,
        throttled_seconds=total(activity, metrics.THROTTLED) if "throttling" in traced else None,
        oom_kills=int(total(activity, metrics.OOM_KILLS)),
    )


def _eviction_rank(view: PodView, views: Sequence[PodView], state: NodeState) -> Rank | None:
    working_sets = {
        each.pod.uid: usage.current - usage.inactive_cache
        for each in views
        if each.cgroup and (usage := state.usage.get(each.cgroup.path))
    }
    running = (each.pod for each in views if each.pod.uid in working_sets)
    order = [pod.uid for pod in eviction_order(running, lambda pod: working_sets[pod.uid])]
    return Rank(order.index(view.pod.uid) + 1, len(order)) if view.pod.uid in order else None


def _kill_ranks(view: PodView, views: Sequence[PodView], state: NodeState) -> dict[str, Rank]:
    sizes = {
        (each.pod.uid, container.name): usage.anon
        for each in views
        for container, cgroups in each.placed()
        if (usage := state.usage.get(cgroups[0].path))
    }

    def size(pod: Pod, container: Container) -> int | None:
        return sizes.get((pod.uid, container.name))

    order = kill_order(state.pods, size, state.kubelet.settings, state.machine)
    return {
        each.container.name: Rank(position, len(order))
        for position, each in enumerate(order, 1)
        if each.pod.uid == view.pod.uid
    }


class _Case(Struct):
    """The evidence, from which come the first line and the last."""

    state: NodeState
    view: PodView | None
    floors: dict[str, Floor]
    findings: Sequence[Finding]
    history: History | None
    activity: Sequence[Activity]
    incidents: Sequence[Incident]

    def verdict(self, phase: str) -> tuple[str, str]:
        death, lost = self._death(), self._lost(*UNEXPECTED)
        told = f" {death.message}" if death else ""
        if not self._is_alive():
            return "ended", f"This pod is no longer running ({phase}).{told}"
        took = f"reclaim took {format_bytes(lost)} from under its floor"
        if errors := self._found(Severity.ERROR):
            harm = f" Recently, {took}." if lost else ""
            first = errors[0]
            place = f"{_place(first)}, " if first.kind is Kind.DRIFT else ""
            return "broken", f"{place}{first.message}{harm}"
        if breach := self._lost(Verdict.KERNEL_BREACH):
            return "breached", (
                f"The files are right, yet the kernel took {format_bytes(breach)} from under this "
                "pod's floor."
            )
        if lost:
            return "harmed", f"The files are right now, but while they were not, {took}."
        if slow := next(filter(distress, self.activity), None):
            return "harmed", (
                f"Container {slow.container} is {distress(slow)}: its tasks lose "
                f"{format_duration(slow.stall_rate)} each second."
            )
        if death:
            return "harmed", f"{format_duration(self.state.taken_at - death.time)} ago:{told}"
        return self._quiet_verdict()

    def next_steps(self) -> Iterator[str]:
        yield from (each.remedy for each in self._found(Severity.ERROR))
        if self._lost(Verdict.KERNEL_BREACH):
            known = [each.remedy for each in self.findings if each.kind is Kind.KERNEL_IGNORES_MIN]
            yield from known or ["Upgrade the kernel, or report this with a `memqos snapshot`."]
        elif self._lost(Verdict.MISCONFIGURED) and not self._found(Severity.ERROR):
            yield "Make sure that whatever changed the files does not do so again."
        yield from filter(None, (_WHEN_STUCK.get(distress(each)) for each in self.activity))
        if death := self._death():
            if death.kind == IncidentKind.EVICTION:
                yield "Raise the request to what the pod uses: those over it are evicted first."
            elif step := _AFTER_A_KILL.get(str(death.details.get("cause"))):
                yield step

    def _quiet_verdict(self) -> tuple[str, str]:
        assert self.view
        if self.state.kubelet.problem:
            return "unknown", "The kubelet's settings could not be read."
        if self.view.pod.resizing:
            return "unknown", "It is being resized, so its promise is changing."
        if not self.floors:
            return "unknown", "None of its containers is running."
        if reserved := sum(floor.size for floor in self.floors.values()):
            files = sorted({floor.file for floor in self.floors.values() if floor.file})
            promise = f"{format_bytes(reserved)} is promised with {' and '.join(files)}"
            if any(each.file in files and each.expected is not None for each in self.findings):
                return "unknown", f"{promise}, but see the findings about it."
            return "kept", f"{promise}, and the files deliver it."
        if not any(floor.request for floor in self.floors.values()):
            return "unprotected", "No container requests memory, so none is reserved."
        return "unprotected", "It requests memory, but none of it is reserved against reclaim."

    def _is_alive(self) -> bool:
        return self.view is not None and self.view.pod.active

    def _found(self, severity: Severity) -> list[Finding]:
        return [each for each in self.findings if each.severity is severity]

    def _lost(self, *verdicts: Verdict) -> int:
        """A few pages are no harm: even a correct kernel takes them from a growing cgroup."""
        recent = (self.history and self.history.recent_reclaim) or {}
        lost = sum(recent.get(verdict, 0) for verdict in verdicts)
        return lost if lost >= INCIDENT_BYTES else 0

    def _death(self) -> Incident | None:
        since = 0.0
        if self.view and self._is_alive():
            # An earlier pod of the same name is not this one. Start times are in whole seconds.
            since = max(self.state.taken_at - _NEWS_SECONDS, (self.view.pod.started_at or 0) - 1)
        deaths = (IncidentKind.OOM_KILL, IncidentKind.EVICTION)
        recent = (each for each in reversed(self.incidents) if each.time >= since)
        return next((each for each in recent if each.kind in deaths and each.pod), None)
