"""What a kubelet restart with another version or configuration would do to a running node."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from memqos.kube.pod import Pod
from memqos.kube.settings import KubeletSettings
from memqos.policy.promise import UNMANAGED_RESERVED, Machine, Values, promise_node, promise_pod
from memqos.policy.versions import Policy, format_version
from memqos.units import printable

# A kubelet restart leaves existing pod and container cgroups as they are.
Applied = Literal["kubelet_restart", "container_restart", "pod_recreation", "never"]


class Change(Struct, frozen=True, kw_only=True):
    cgroup: str  # kubepods, burstable, besteffort, pod, container, or a reserved cgroup's name.
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    file: str
    old: int | str
    new: int | str
    applied_at: Applied


class Transition(Struct, frozen=True):
    old: KubeletSettings
    changes: list[Change]
    warnings: list[str]


def transition(
    pods: Sequence[Pod], old: KubeletSettings, new: KubeletSettings, machine: Machine
) -> Transition:
    changes = list(_node_changes(pods, old, new, machine))
    for pod in pods:
        if pod.active and not pod.terminating:
            changes += _pod_changes(pod, old, new, machine)
    return Transition(old, changes, list(_warnings(old, new, changes)))


def _differences(old: Values, new: Values) -> Iterator[tuple[str, int | str, int | str]]:
    return (
        (file, old[file], value) for file, value in new.items() if old.get(file, value) != value
    )


def _node_changes(
    pods: Sequence[Pod], old: KubeletSettings, new: KubeletSettings, machine: Machine
) -> Iterator[Change]:
    before, after = promise_node(pods, old, machine), promise_node(pods, new, machine)
    for level in ("kubepods", "burstable", "besteffort"):
        for file, was, value in _differences(getattr(before, level), getattr(after, level)):
            applied: Applied = "kubelet_restart" if _writes(new, level, file, value) else "never"
            yield Change(cgroup=level, file=file, old=was, new=value, applied_at=applied)
    for name in before.reserved | after.reserved:
        values = after.reserved.get(name, UNMANAGED_RESERVED)
        for file, was, value in _differences(before.reserved.get(name, UNMANAGED_RESERVED), values):
            applied = "never" if value == UNMANAGED_RESERVED[file] else "kubelet_restart"
            yield Change(cgroup=name, file=file, old=was, new=value, applied_at=applied)


def _writes(settings: KubeletSettings, level: str, file: str, value: int | str) -> bool:
    rules = settings.rules
    if (level, file) == ("kubepods", "memory.max"):
        return True
    if (level, file) in settings.periodic_sums:
        return value != 0 or rules.writes_zero_sum
    if settings.reservation_policy == Policy.NONE:
        return (level, file) in rules.cleared_at_start
    return (level, file) in rules.cleared_at_start_if_tiered


def _pod_changes(
    pod: Pod, old: KubeletSettings, new: KubeletSettings, machine: Machine
) -> Iterator[Change]:
    before, after = promise_pod(pod, old, machine), promise_pod(pod, new, machine)
    cgroups: list[tuple[str | None, Values, Values]] = [(None, before.pod, after.pod)]
    cgroups += [
        (each.name, before.containers[each.name], after.containers[each.name])
        for each in pod.containers
        if each.running
    ]
    for container, was, values in cgroups:
        for file, old_value, new_value in _differences(was, values):
            yield Change(
                cgroup="container" if container else "pod",
                namespace=pod.namespace,
                pod=pod.name,
                container=container,
                file=file,
                old=old_value,
                new=new_value,
                applied_at="container_restart" if container else "pod_recreation",
            )


def _warnings(old: KubeletSettings, new: KubeletSettings, changes: list[Change]) -> Iterator[str]:
    if old.throttling_factor is not None and new.memory_qos and new.throttling_factor is None:
        yield (
            f"Throttling ends silently: this node throttles at a factor of {old.throttling_factor}"
            f"{' by default' if old.factor_is_implicit else ''}, and kubelet "
            f"{format_version(new.version)} has no default. "
            f"Set memoryThrottlingFactor: {old.throttling_factor} to keep it."
        )
    if old.reservation_policy != Policy.NONE == new.reservation_policy and new.memory_qos:
        yield (
            "Protection ends silently: from 1.36 the gate alone sets no memory.min or memory.low "
            "on pods. Set memoryReservationPolicy: TieredReservation to keep protecting requests."
        )
    for change in changes:
        if change.applied_at == "never":
            yield (
                f"The new kubelet never writes {change.file} of {printable(change.cgroup)}, so the "
                "old value stays until the node reboots or it is corrected."
            )
