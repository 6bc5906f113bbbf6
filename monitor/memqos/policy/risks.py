"""What is true of the node as a whole, and could do harm."""

from collections.abc import Iterator, Sequence
from typing import Any

from memqos.config import Config
from memqos.kube.pod import QosClass
from memqos.node import NodeState
from memqos.policy.findings import Finding, Kind, Severity, about, amount, show
from memqos.policy.intent import MIB, reserving_settings, tiered_refusal
from memqos.policy.pod_audit import PodAudit
from memqos.policy.versions import NEWEST_KNOWN, Policy, format_version
from memqos.units import printable

HARD_RESERVATION_LIMIT = 0.8  # Of allocatable memory.
SHORTAGE = 0.1  # The node is short when pods have less than this share of it left.
HELD_CACHE = 0.05  # Of allocatable memory, idle in one pod.


def is_short_of_memory(state: NodeState) -> bool:
    allocatable = state.kubelet.settings.allocatable(state.machine.capacity)
    return state.available is not None and state.available < SHORTAGE * allocatable


def find_risks(pods: Sequence[PodAudit], state: NodeState, config: Config) -> Iterator[Finding]:
    yield from _kubelet_risks(state, config)
    yield from _reservation_risks(pods, state)
    if state.kernel.ignores_min:
        yield _warning(
            Kind.KERNEL_IGNORES_MIN,
            f"Linux {state.kernel.release} has MGLRU on and lacks commit 15da1e4978dd, so "
            "node-wide reclaim can take memory from under memory.min and memory.low.",
            "Upgrade the kernel, or write 0 to /sys/kernel/mm/lru_gen/enabled.",
        )
    settings = state.kubelet.settings
    if config.mode == "enforce":
        settings = reserving_settings(config, settings)
    if settings.reservation_policy == Policy.NONE:
        yield _protection_off(state)


def _kubelet_risks(state: NodeState, config: Config) -> Iterator[Finding]:
    kubelet, settings = state.kubelet, state.kubelet.settings
    if settings.version > NEWEST_KNOWN:
        yield _warning(
            Kind.KUBELET_TOO_NEW,
            f"Kubelet {format_version(settings.version)} is judged by the rules of "
            f"{format_version(NEWEST_KNOWN)}, the newest known. That guess corrects nothing.",
            "Upgrade memqos.",
        )
    for path in dict.fromkeys((*kubelet.doubtful_files, *kubelet.pending_files)):
        doubt = " Until then, errors are shown as warnings and nothing is corrected."
        yield _warning(
            Kind.KUBELET_CONFIG_CHANGED,
            f"{printable(path)} changed after the kubelet started, so it may not be in force.",
            "Restart the kubelet." + doubt * bool(kubelet.doubtful_files),
            file=path,
        )
    if settings.factor_is_implicit:
        yield _warning(
            Kind.IMPLICIT_THROTTLING_FACTOR,
            f"Throttling relies on the default factor {settings.throttling_factor}. Kubelet 1.37 "
            "has no default, so after that upgrade new containers get no memory.high.",
            f"Set memoryThrottlingFactor: {settings.throttling_factor} to keep it.",
        )
    if refusal := tiered_refusal(config, settings):
        yield _warning(
            Kind.CHOICE_REFUSED,
            f"`reservation: tiered` is not applied. {refusal}",
            "Set memoryReservationPolicy: TieredReservation in the kubelet, or turn its MemoryQoS "
            "gate off.",
        )


def _reservation_risks(pods: Sequence[PodAudit], state: NodeState) -> Iterator[Finding]:
    allocatable = state.kubelet.settings.allocatable(state.machine.capacity)
    reserved = [
        (each.view.pod, cgroup, int(min(amount(cgroup.values.get("memory.min")), allocatable)))
        for each in pods
        if (cgroup := each.view.cgroup) and each.view.containers
    ]
    root = state.cgroups.get(state.kubepods)
    ceiling = amount(root.values.get("memory.min")) if root else 0
    total = int(min(ceiling, sum(size for _, _, size in reserved)))
    if total > HARD_RESERVATION_LIMIT * allocatable:
        yield _warning(
            Kind.RESERVATION_TOO_LARGE,
            f"Pods hard-reserve {show(total)} of the {show(allocatable)} that is allocatable. "
            "Under pressure the kernel will have little to reclaim, and will kill instead.",
            "Lower padded requests, or give fewer pods memory.min.",
            cgroup=state.kubepods,
            file="memory.min",
            expected=int(HARD_RESERVATION_LIMIT * allocatable),
            actual=total,
        )
    if not is_short_of_memory(state):
        return
    for pod, cgroup, size in reserved:
        usage = state.usage.get(cgroup.path)
        held = min(usage.inactive_cache, size - (usage.current - usage.cache)) if usage else 0
        if held > max(HELD_CACHE * allocatable, 16 * MIB):
            yield _warning(
                Kind.RESERVATION_HOLDS_CACHE,
                f"memory.min holds {show(held)} of idle page cache while the node is short.",
                "Lower the pod's request, or annotate it `memqos.io/protection: none` and enforce.",
                **about(pod),
                cgroup=cgroup.path,
                file="memory.min",
                actual=size,
            )


def _protection_off(state: NodeState) -> Finding:
    def class_total(qos_class: QosClass) -> str:
        sizes = [p.memory_request for p in state.pods if p.active and p.qos_class is qos_class]
        return f"{show(sum(sizes))} ({len(sizes)} {qos_class} pod{'s' * (len(sizes) != 1)})"

    return Finding(
        kind=Kind.PROTECTION_OFF,
        severity=Severity.INFO,
        message="No memory is protected on this node. TieredReservation would reserve "
        f"{class_total(QosClass.GUARANTEED)} with memory.min and "
        f"{class_total(QosClass.BURSTABLE)} with memory.low.",
        remedy="To turn it on, set memoryReservationPolicy: TieredReservation in kubelet 1.37 or "
        "later, or `reservation: tiered` and `mode: enforce` in memqos.",
    )


def _warning(kind: Kind, message: str, remedy: str, **details: Any) -> Finding:
    return Finding(kind=kind, severity=Severity.WARNING, message=message, remedy=remedy, **details)
