"""The plan: which files to change, to what, why and in what order. It is only data."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from enum import StrEnum

from msgspec import Struct, structs

from memqos.cgroups.layout import Role
from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.kube.pod import Container
from memqos.node import NodeState, tier_paths
from memqos.policy.audit import Audit
from memqos.policy.findings import PROTECTION_FILES, SUM_PATIENCE, Finding, Kind, amount
from memqos.policy.intent import MIB, is_overridden
from memqos.policy.node_audit import intended_sums
from memqos.policy.pod_audit import PodAudit
from memqos.policy.promise import Values, promise_node
from memqos.policy.versions import NEWEST_KNOWN

WRITABLE_FILES = (*PROTECTION_FILES, "memory.high")
# A guard's margin moves with the pod's other charges. It is narrowed only by more than this.
_GUARD_SLACK = 4 * MIB


class Reason(StrEnum):
    DRIFT = "drift"
    STALE = "stale"
    ANCESTOR = "ancestor"
    RESERVATION = "reservation"
    GUARD = "guard"
    RELIEF = "relief"
    UNDO = "undo"


EXPLANATIONS = {
    Reason.DRIFT: "it had drifted from the promise",
    Reason.STALE: "it was left by earlier settings",
    Reason.ANCESTOR: "it must cover the protection under it",
    Reason.RESERVATION: "the configuration or the pod asks for it",
    Reason.GUARD: "its page cache must stay reclaimable at the limit",
    Reason.RELIEF: "the container was stuck at memory.high",
    Reason.UNDO: "that was its value before memqos changed it",
}
_REASONS = {
    Kind.DRIFT: Reason.DRIFT,
    Kind.RUNTIME_IGNORES_SETTINGS: Reason.DRIFT,
    Kind.STALE_PROTECTION: Reason.STALE,
    Kind.STALE_THROTTLE: Reason.STALE,
    Kind.STALE_AFTER_RESIZE: Reason.STALE,
}


class Hazard(StrEnum):
    """Why systemd's property is left alone. Setting one also replaces the unit's device filter."""

    STARTING = "The runtime is still at work, and setting systemd's property could make it fail."
    DEVICES = "Setting systemd's property could cut the container off from its devices."


class Correction(Struct, frozen=True):
    """If `old` equals `new`, only systemd's stored property is wrong."""

    cgroup_id: int
    cgroup: str
    file: str
    old: int | str
    new: int | str
    reason: Reason
    patience: float = 0.0  # Seconds for which it must be called for without a break.
    hazard: Hazard | None = None

    @property
    def raises(self) -> bool:
        return amount(self.new) >= amount(self.old)


class Plan(Struct, frozen=True):
    corrections: tuple[Correction, ...] = ()
    withheld: tuple[str, ...] = ()  # Why something that would be corrected is not.


def unsure_ground(state: NodeState) -> str:
    kubelet = state.kubelet
    if kubelet.problem:
        return kubelet.problem
    if kubelet.doubtful_files:
        return f"{kubelet.doubtful_files[0]} changed after the kubelet started."
    if kubelet.settings.version > NEWEST_KNOWN:
        return f"The rules of kubelet {kubelet.version} are not known."
    return ""


def side_effects(stored: Values, actual: Mapping[str, object], file: str) -> list[str]:
    """Setting one property makes systemd rewrite all of the unit's memory files from its own."""
    return [
        name
        for name, value in stored.items()
        if name != file and actual.get(name) not in (None, value)
    ]


def in_safe_order(corrections: Iterable[Correction]) -> tuple[Correction, ...]:
    """Raise from the top down, then lower from the bottom up: nothing is unprotected half-way."""

    def rank(correction: Correction) -> tuple[int, int]:
        depth = correction.cgroup.count("/")
        return (0, depth) if correction.raises else (1, -depth)

    return tuple(sorted(corrections, key=rank))


def plan_corrections(
    audit: Audit, state: NodeState, config: Config, stuck: Collection[str] = ()
) -> Plan:
    """`stuck` holds the cgroups that have been at memory.high for longer than is allowed."""
    if doubt := unsure_ground(state):
        return Plan(withheld=(doubt,))
    corrections = list(_correct_sums(audit, state, config))
    withheld = []
    for pod in audit.pods:
        if pod.view.pod.resizing:
            withheld.append(f"{pod.view.pod.namespace}/{pod.view.pod.name} is being resized.")
        elif pod.intent.managed and pod.view.pod.active and not pod.view.pod.terminating:
            corrections += _correct_pod(pod, state, stuck)

    allocatable = state.kubelet.settings.allocatable(state.machine.capacity)
    hard = sum(
        each.view.pod.memory_request
        for each in audit.pods
        if each.intent.file == "memory.min" and each.view.cgroup and each.view.pod.active
    )
    excessive = [
        each
        for each in corrections
        if each.file == "memory.min"
        and amount(each.new) > amount(each.old)
        and max(hard, amount(each.new)) > allocatable
    ]
    if excessive:
        withheld.append("Raising memory.min would reserve more than the node can give.")
        corrections = [each for each in corrections if each not in excessive]
    return Plan(in_safe_order(corrections), tuple(withheld))


def _correct_sums(audit: Audit, state: NodeState, config: Config) -> Iterator[Correction]:
    settings = state.kubelet.settings
    promise = promise_node(state.pods, settings, state.machine)
    intent = intended_sums(audit.pods, state, config)
    allocatable = state.machine.read_back(settings.allocatable(state.machine.capacity))
    resizing = any(pod.resizing for pod in state.pods)
    found = _by_file(each for each in audit.findings if each.pod is None)

    for level, path in tier_paths(state.kubepods).items():
        cgroup, targets = state.cgroups.get(path), getattr(intent, level)
        for file in WRITABLE_FILES if cgroup and targets else ():
            assert cgroup
            target = targets[file]
            # A sum that the kubelet keeps rewriting stays the kubelet's, even after a repair.
            own = (level, file) not in settings.periodic_sums and (
                target != getattr(promise, level)[file] or file in state.corrected.get(path, ())
            )
            if own and file == "memory.min":
                target = min(target, allocatable, key=amount)
            finding = found.get((path, file))
            reason = Reason.ANCESTOR if own else _REASONS.get(finding.kind) if finding else None
            correction = _change(cgroup, file, target, reason, state)
            if correction and correction.raises:
                # What the kubelet is merely slow to write is left to it.
                waits = finding.patience if finding and not own else 0.0
                yield structs.replace(correction, patience=waits)
            elif correction and not resizing:
                yield structs.replace(correction, patience=SUM_PATIENCE)


def _correct_pod(audit: PodAudit, state: NodeState, stuck: Collection[str]) -> Iterator[Correction]:
    view, intent = audit.view, audit.intent
    found = _by_file(audit.findings)
    # A pod that is older than the policy waits to be recreated, unless its old protection is about
    # to be cleared: then it gets the new one first.
    converts = any(each.kind is Kind.STALE_PROTECTION for each in audit.findings)
    relieved = any(cgroups[0].path in stuck for cgroups in view.containers.values())

    levels: list[tuple[Cgroup, Container | None]] = [(view.cgroup, None)] if view.cgroup else []
    for member, cgroups in view.placed():
        if not is_overridden(view.pod, member.name):
            levels += [(cgroup, member) for cgroup in cgroups if not cgroup.place.stray]

    for cgroup, container in levels:
        targets: Values = (
            intent.values.containers[container.name] if container else intent.values.pod
        )
        promised = audit.promise.containers[container.name] if container else audit.promise.pod
        is_stuck = view.containers[container.name][0].path in stuck if container else relieved
        for file in WRITABLE_FILES if targets else ():
            target, finding = targets[file], found.get((cgroup.path, file))
            reason = _REASONS.get(finding.kind) if finding else None
            if file == "memory.high":
                if is_stuck:
                    target, reason = "max", Reason.RELIEF
            elif reason is None:
                guards = file == "memory.min" and 0 < amount(target) < amount(promised[file])
                if intent.chosen or file in state.corrected.get(cgroup.path, ()):
                    reason = Reason.GUARD if guards else Reason.RESERVATION
                elif converts and finding and finding.kind is Kind.AWAITING_RECREATION:
                    reason = Reason.STALE
            correction = _change(cgroup, file, target, reason, state)
            if correction is None or _is_needless_narrowing(correction, cgroup, container, state):
                continue
            hazard = _hazard(cgroup, container) if container else None
            if not hazard or correction.old != correction.new:
                yield structs.replace(correction, hazard=hazard)


def _hazard(cgroup: Cgroup, container: Container) -> Hazard | None:
    if not container.is_running_as(cgroup.place.container_id):
        return Hazard.STARTING
    return Hazard.DEVICES if container.has_devices else None


def _by_file(findings: Iterable[Finding]) -> dict[tuple[str | None, str | None], Finding]:
    """The findings that say that a file differs from what is expected."""
    kinds = (*_REASONS, Kind.AWAITING_RECREATION)
    return {(each.cgroup, each.file): each for each in findings if each.kind in kinds}


def _change(
    cgroup: Cgroup, file: str, target: int | str, reason: Reason | None, state: NodeState
) -> Correction | None:
    actual = cgroup.values.get(file)
    if actual is None or cgroup.place.role is Role.OUTSIDE:
        return None
    if actual == target:
        stored = state.unit_values.get(cgroup.path, {})
        if stored.get(file, target) == target or side_effects(stored, cgroup.values, file):
            return None
        reason = reason or Reason.DRIFT
    # Lowering memory.high would make the writer, perhaps systemd, do the reclaim.
    if reason is None or (file == "memory.high" and amount(target) < amount(actual)):
        return None
    return Correction(cgroup.id, cgroup.path, file, actual, target, reason)


def _is_needless_narrowing(
    correction: Correction, cgroup: Cgroup, container: Container | None, state: NodeState
) -> bool:
    return (
        container is not None
        and correction.file == "memory.min"
        and amount(correction.new) < container.memory_request
        and 0 < amount(correction.new) - amount(correction.old) <= _GUARD_SLACK
        and correction.old == state.corrected.get(cgroup.path, {}).get("memory.min")
    )
