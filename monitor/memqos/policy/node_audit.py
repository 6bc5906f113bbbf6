"""The cgroups above the pods: the sums, the reserved cgroups, and ancestors that fall short."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from memqos.cgroups.layout import Role
from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.kube.pod import Pod
from memqos.node import NodeState, Write, parent_path, reserved_paths, tier_paths
from memqos.policy.findings import (
    KUBELET_CYCLE,
    PROTECTION_FILES,
    SUM_PATIENCE,
    Finding,
    Kind,
    Severity,
    about,
    amount,
    blame,
    show,
)
from memqos.policy.intent import intend_node
from memqos.policy.mismatch import (
    APPLY,
    KUBELET_WRITERS,
    Expectation,
    History,
    explain_mismatch,
    unit_mismatches,
)
from memqos.policy.pod_audit import PodAudit
from memqos.policy.promise import NodePromise, Values, promise_node

KUBELET_START_SECONDS = KUBELET_CYCLE + 15


class Shortfall(Struct, frozen=True):
    """An ancestor whose protection is less than its descendants were promised."""

    cgroup: Cgroup
    file: str
    needed: int
    may_be_lag: bool  # It covers every pod but those whose resize the kubelet may not have summed.
    write: Write | None  # The one that made it short.


def intended_sums(pods: Sequence[PodAudit], state: NodeState, config: Config) -> NodePromise:
    return intend_node(((each.view.pod, each.intent) for each in pods), state, config)


def audit_sums(pods: Sequence[PodAudit], state: NodeState, config: Config) -> Iterator[Finding]:
    settings = state.kubelet.settings
    promise = promise_node(state.pods, settings, state.machine)
    # The kubelet sums a pod before it makes its cgroup, and drops it after its containers are gone.
    certain = [
        each.view.pod for each in pods if each.view.containers and _is_settled(each.view.pod)
    ]
    least = promise_node(certain, settings, state.machine)
    intent = intended_sums(pods, state, config) if config.mode == "enforce" else promise

    for level, path in tier_paths(state.kubepods).items():
        if (cgroup := state.cgroups.get(path)) is None:
            continue
        corrected = state.corrected.get(path, {})
        for file, promised in getattr(promise, level).items():
            periodic = (level, file) in settings.periodic_sums
            own = config.mode == "enforce" and file in corrected and not periodic
            expected = getattr(intent, level)[file] if own else promised
            actual = cgroup.values.get(file)
            if actual in (None, expected, corrected.get(file)):
                continue
            surplus = file in PROTECTION_FILES and amount(actual) > amount(expected)
            # Through 1.35 a sum that falls to zero is never written.
            forgotten = not periodic or (expected == 0 and not settings.rules.writes_zero_sum)
            write = state.writes.get(path, {}).get(file)
            history = History(predates_policy=surplus and forgotten, write=write)
            finding = explain_mismatch(Expectation(cgroup, file, expected, own), history, {}, state)

            too_low = file in PROTECTION_FILES and amount(actual) < getattr(least, level)[file]
            if periodic and not too_low and finding.kind is Kind.DRIFT:
                finding = structs.replace(finding, patience=SUM_PATIENCE)
            elif finding.kind is Kind.DRIFT and _kubelet_is_starting(state, finding.writer):
                finding = structs.replace(finding, patience=KUBELET_START_SECONDS)
            if file == "memory.max":  # Not a promise to any pod, and it follows memory hot-plug.
                finding = structs.replace(finding, severity=Severity.WARNING)
            yield finding
        yield from unit_mismatches(cgroup, {}, state)

    for cgroup, values in _reserved(promise, state):
        for file, expected in values.items():
            if cgroup.values.get(file) not in (None, expected):
                write = state.writes.get(cgroup.path, {}).get(file)
                history = History(predates_policy=expected == 0, write=write)
                finding = explain_mismatch(Expectation(cgroup, file, expected), history, {}, state)
                yield structs.replace(finding, remedy=_outside_remedy(file, expected))


def find_shortfalls(pods: Sequence[PodAudit], state: NodeState) -> list[Shortfall]:
    """Work up from each promised floor. A cgroup passes up no more than its own setting."""
    shortfalls = []
    reserved = list(_reserved(promise_node((), state.kubelet.settings, state.machine), state))
    for file in PROTECTION_FILES:
        claims: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])  # all, settled, promised
        for audit in pods:
            for name, cgroups in audit.view.containers.items():
                floor = audit.floors.get(name)
                promised = floor.size if floor and floor.file == file else 0
                claim = promised or int(min(amount(cgroups[0].values.get(file)), 2**63))
                if claim and floor and not cgroups[0].place.stray:
                    _add(claims[parent_path(cgroups[0].path)], claim, claim, promised)
        for cgroup, values in reserved:
            size = int(amount(values.get(file)))
            _add(claims[parent_path(cgroup.path)], size, size, size)

        unsettled = {each.view.pod.uid for each in pods if not _is_settled(each.view.pod)}
        while claims:
            deepest = max(path.count("/") for path in claims)
            for path in [path for path in claims if path.count("/") == deepest]:
                total, settled, promised = claims.pop(path)
                ancestor = state.cgroups.get(path)
                if ancestor is None or file not in ancestor.values:
                    continue
                setting = amount(ancestor.values[file])
                if promised and setting < total:
                    write = state.writes.get(path, {}).get(file)
                    write = write if write and amount(write.before) >= total else None
                    may_be_lag = setting >= max(settled, 1) and not write
                    shortfalls.append(Shortfall(ancestor, file, total, may_be_lag, write))
                if ancestor.place.pod_uid in unsettled:
                    settled = 0
                passed = (int(min(setting, total)), int(min(setting, settled)))
                _add(claims[parent_path(path)], *passed, promised)
    return shortfalls


def describe_shortfall(shortfall: Shortfall, pod: Pod | None, state: NodeState) -> Finding:
    cgroup, file, write = shortfall.cgroup, shortfall.file, shortfall.write
    actual = cgroup.values[file]
    outside = cgroup.place.role is Role.OUTSIDE
    starting = _kubelet_is_starting(state, write)
    return Finding(
        kind=Kind.PROTECTION_DILUTED if actual else Kind.PROTECTION_VOIDED,
        severity=Severity.WARNING if state.kubelet.doubtful_files else Severity.ERROR,
        **(about(pod) if pod else {}),
        cgroup=cgroup.path,
        file=file,
        expected=shortfall.needed,
        actual=actual,
        message=f"{cgroup.path.rpartition('/')[2]} has {file} {show(actual)}, which "
        f"{'dilutes' if actual else 'voids'} the {show(shortfall.needed)} promised under it."
        f"{blame(write)}",
        remedy=_outside_remedy(file, shortfall.needed) if outside else f"{APPLY}.",
        writer=write,
        patience=SUM_PATIENCE if shortfall.may_be_lag else KUBELET_START_SECONDS * starting,
    )


def _kubelet_is_starting(state: NodeState, write: Write | None) -> bool:
    """Its first sums are made before it has heard of any pod.

    They are put right a cycle later, or when it makes a new pod.
    """
    if write and write.process not in KUBELET_WRITERS:
        return False
    started_at = state.kubelet.started_at
    return state.taken_at - started_at < KUBELET_START_SECONDS and not any(
        (pod.started_at or 0) > started_at and any(each.running for each in pod.containers)
        for pod in state.pods
    )


def _add(sums: list[int], *amounts: int) -> None:
    for index, each in enumerate(amounts):
        sums[index] += each


def _is_settled(pod: Pod) -> bool:
    return pod.active and not (pod.resized or pod.resizing or pod.terminating)


def _reserved(promise: NodePromise, state: NodeState) -> Iterator[tuple[Cgroup, Values]]:
    paths = reserved_paths(state.kubelet.settings, state.kubepods)
    for name, values in promise.reserved.items():
        if cgroup := state.cgroups.get(paths[name]):
            yield cgroup, values


def _outside_remedy(file: str, value: int | str) -> str:
    return f"Set its {file} to {show(value)} yourself: memqos writes nothing outside kubepods."
