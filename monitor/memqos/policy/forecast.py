"""What a node would be set to for a set of workloads: the result of `memqos plan`."""

from collections.abc import Iterator, Sequence

from msgspec import Struct, structs

from memqos.kube.manifests import Workload
from memqos.kube.pod import Container, Pod
from memqos.kube.settings import KubeletSettings
from memqos.policy.order import KillCandidate, cpu_shares, eviction_order, kill_order
from memqos.policy.promise import (
    MAX,
    Machine,
    NodePromise,
    PodPromise,
    kubelet_view,
    promise_node,
    promise_pod,
)
from memqos.policy.versions import NEWEST_KNOWN, NEWEST_RELEASED, format_version
from memqos.units import format_bytes, printable

_EXAMPLES = 3


class PlannedWorkload(Struct, frozen=True):
    pod: Pod
    kind: str
    replicas: int
    promise: PodPromise
    cpu_share: float  # Of each replica.


class Forecast(Struct, frozen=True):
    settings: KubeletSettings
    machine: Machine
    node: NodePromise
    workloads: list[PlannedWorkload]
    kill_order: list[KillCandidate]  # If every container uses the same amount.
    eviction_order: list[Pod]  # If every pod has grown as far as it can.
    warnings: list[str]


def forecast(given: Sequence[Workload], settings: KubeletSettings, machine: Machine) -> Forecast:
    workloads = [structs.replace(each, pod=kubelet_view(each.pod, settings)) for each in given]
    pods = [each.pod for each in workloads for _ in range(each.replicas)]
    shares = dict(zip(map(id, pods), cpu_shares(pods), strict=True))
    planned = [
        PlannedWorkload(
            each.pod,
            each.kind,
            each.replicas,
            promise_pod(each.pod, settings, machine),
            shares.get(id(each.pod), 0.0),
        )
        for each in workloads
    ]
    distinct = [each.pod for each in workloads if each.replicas]
    allocatable = settings.allocatable(machine.capacity)
    return Forecast(
        settings,
        machine,
        promise_node(pods, settings, machine),
        planned,
        kill_order(distinct, _equal_usage, settings, machine),
        eviction_order(distinct, lambda pod: pod.memory_limit or allocatable),
        [*_node_warnings(pods, settings, machine), *_workload_warnings(planned)],
    )


def _equal_usage(pod: Pod, container: Container) -> int | None:
    return None if container.kind == "init" else 0


def _node_warnings(pods: list[Pod], settings: KubeletSettings, machine: Machine) -> Iterator[str]:
    version = format_version(settings.version)
    if settings.version > NEWEST_KNOWN:
        newest = format_version(NEWEST_KNOWN)
        yield f"Kubelet {version} is newer than memqos knows. This plan uses the rules of {newest}."
    elif settings.version > NEWEST_RELEASED:
        yield f"The rules for {version} come from pre-release code, and may still change."
    if settings.factor_is_implicit:
        yield (
            f"Throttling relies on the default factor of {settings.throttling_factor}, which 1.37 "
            "drops. Set memoryThrottlingFactor to keep it across that upgrade."
        )
    if machine.swap and settings.fail_swap_on:
        yield "With swap on, the kubelet starts only if failSwapOn is false."
    requested = sum(pod.memory_request for pod in pods if pod.active)
    room = settings.allocatable(machine.capacity) - settings.eviction_threshold(machine.capacity)
    if requested > room:
        yield (
            f"The pods request {format_bytes(requested)}, but the node has {format_bytes(room)} "
            "for them. They would not all be scheduled on it."
        )


def _workload_warnings(workloads: list[PlannedWorkload]) -> Iterator[str]:
    pinned = [
        printable(f"{each.pod.namespace}/{each.pod.name}")
        for each in workloads
        if each.replicas and each.pod.active and _pins_all_its_cache(each)
    ]
    if pinned:
        more = f" and {len(pinned) - _EXAMPLES} more" if len(pinned) > _EXAMPLES else ""
        yield (
            f"memory.min equals memory.max in {', '.join(pinned[:_EXAMPLES])}{more}. Page cache "
            "cannot be reclaimed there, so heavy file I/O can end in an OOM kill."
        )


def _pins_all_its_cache(workload: PlannedWorkload) -> bool:
    """The pod's own limit is reached while every container is still within its memory.min."""
    limit = workload.promise.pod.get("memory.max", MAX)
    protected = sum(
        int(workload.promise.containers[each.name]["memory.min"])
        for each in workload.pod.containers
        if each.kind in ("app", "sidecar") and isinstance(limit, int)
    )
    return isinstance(limit, int) and 0 < limit <= protected
