"""Every running pod in one row, by class."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec import Struct

from memqos.kube.pod import QosClass
from memqos.live.accounts import INCIDENT_BYTES
from memqos.live.activity import Activity
from memqos.node import PodView, join_pods
from memqos.policy.findings import Finding, Severity, amount
from memqos.policy.pod_audit import audit_pod
from memqos.policy.verdicts import UNEXPECTED
from memqos.report import metrics
from memqos.snapshot import Snapshot
from memqos.views.chain import chain_paths
from memqos.views.explanation import bears_on, distress, recent_reclaim, total


class Row(Struct, frozen=True, kw_only=True):
    """Bytes. A rate is None if nothing traces it."""

    namespace: str
    pod: str
    qos_class: QosClass
    usage: int
    floor: int  # As promised to its containers.
    high: int | None
    limit: int | None
    reclaim_rate: float | None
    stall_rate: float | None  # Seconds lost each second, summed over tasks.
    errors: tuple[str, ...] = ()  # Broken promises and harm.
    warnings: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.namespace}/{self.pod}"


class Overview(Struct, frozen=True, kw_only=True):
    node: str
    taken_at: float
    usage: int | None  # Of kubepods.
    limit: int | None
    findings: Sequence[Finding]
    pods: Sequence[Row]
    missing: Sequence[str]


ORDERS: dict[str, Callable[[Row], tuple[float, ...]]] = {
    "findings": lambda row: (-len(row.errors), -len(row.warnings), -row.usage),
    "usage": lambda row: (-row.usage,),
    "limit": lambda row: (-row.usage / row.limit if row.limit else 0,),
    "reclaim": lambda row: (-(row.reclaim_rate or 0),),
    "stall": lambda row: (-(row.stall_rate or 0),),
    "name": lambda row: (),
}


def in_order(rows: Sequence[Row], order: str) -> list[Row]:
    return sorted(rows, key=lambda row: (ORDERS[order](row), row.name))


def overview(snapshot: Snapshot) -> Overview:
    state, findings = snapshot.state, snapshot.findings()
    activity = defaultdict(list)
    for each in snapshot.daemon.activity if snapshot.daemon else ():
        activity[each.namespace, each.pod].append(each)
    found = defaultdict(list)
    for finding in findings:
        if finding.pod or finding.severity is Severity.ERROR:
            found[finding.namespace, finding.pod].append(finding)

    rows = []
    for view in join_pods(state):
        name = view.pod.namespace, view.pod.name
        if view.pod.active and (view.cgroup or view.containers):
            rows.append(_row(view, snapshot, [*found[name], *found[None, None]], activity[name]))
    root, usage = state.cgroups.get(state.kubepods), state.usage.get(state.kubepods)
    return Overview(
        node=state.name,
        taken_at=state.taken_at,
        usage=usage.current if usage else None,
        limit=_finite(amount(root.values.get("memory.max", "max"))) if root else None,
        findings=findings,
        pods=rows,
        missing=snapshot.missing,
    )


def _row(
    view: PodView, snapshot: Snapshot, findings: Sequence[Finding], activity: Sequence[Activity]
) -> Row:
    state, pod = snapshot.state, view.pod
    audit = audit_pod(view, state, snapshot.choices.as_config())
    floors = {} if state.kubelet.problem else audit.floors
    paths = chain_paths(audit) if findings else []
    findings = [each for each in findings if bears_on(each, pod, paths, floors)]
    scopes = [cgroups[0] for cgroups in view.containers.values()]
    holders = [view.cgroup] if view.cgroup else scopes

    def ceiling(file: str) -> int | None:
        levels = (level for level in (holders, scopes) if level)
        return _finite(min(sum(amount(c.values.get(file, "max")) for c in each) for each in levels))

    lost, kills = recent_reclaim(activity), int(total(activity, metrics.OOM_KILLS))
    errors = [verdict.value for verdict in UNEXPECTED if lost[verdict] >= INCIDENT_BYTES]
    errors += [each.kind.value for each in findings if each.severity is Severity.ERROR]
    errors += filter(None, map(distress, activity))
    warnings = [f"{kills} OOM kill{'s' * (kills > 1)}"] if kills else []
    warnings += [each.kind.value for each in findings if each.severity is Severity.WARNING]
    traced = snapshot.daemon.signals if snapshot.daemon else ()
    return Row(
        namespace=pod.namespace,
        pod=pod.name,
        qos_class=pod.qos_class,
        usage=sum(state.usage[each.path].current for each in holders if each.path in state.usage),
        floor=sum(floor.size for floor in floors.values()),
        high=ceiling("memory.high"),
        limit=ceiling("memory.max"),
        reclaim_rate=sum(a.reclaim_rate for a in activity) if "reclaim" in traced else None,
        stall_rate=sum(a.stall_rate for a in activity) if "stalls" in traced else None,
        errors=tuple(dict.fromkeys(errors)),
        warnings=tuple(dict.fromkeys(warnings)),
    )


def _finite(size: float) -> int | None:
    return None if size == amount("max") else int(size)
