"""Who goes first when memory runs out, and who gets what when CPU does."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from memqos.kube.pod import Container, Pod, QosClass
from memqos.kube.settings import KubeletSettings
from memqos.policy.promise import Machine, kubelet_view, oom_score_adj

_FEWEST_SHARES = 2
_MOST_SHARES = 262144


class KillCandidate(Struct, frozen=True):
    pod: Pod
    container: Container
    oom_score_adj: int
    points: int  # In pages. The kernel kills the process that has most.


def kill_order(
    pods: Iterable[Pod],
    usage: Callable[[Pod, Container], int | None],
    settings: KubeletSettings,
    machine: Machine,
    limit: int | None = None,
) -> list[KillCandidate]:
    """Containers as the OOM killer ranks them, first victim first (oom_badness, mm/oom_kill.c).

    `usage` gives the bytes of a container's largest process, or None to leave the container out.
    `limit` is that of the cgroup that ran out; by default the whole machine has.
    """
    total_pages = (limit or machine.capacity + machine.swap) // machine.page_size
    candidates = []
    for pod in pods:
        seen = kubelet_view(pod, settings)
        for container in seen.containers if pod.active else ():
            if (used := usage(pod, container)) is not None:
                adjustment = oom_score_adj(container, seen, settings, machine)
                points = used // machine.page_size + adjustment * (total_pages // 1000)
                candidates.append(KillCandidate(pod, container, adjustment, points))
    return sorted(candidates, key=lambda each: (-each.points, -each.oom_score_adj))


def eviction_order(pods: Iterable[Pod], usage: Callable[[Pod], int]) -> list[Pod]:
    """Pods as the kubelet evicts them for memory, given each one's working set.

    Those over their request go first, then lower priority, then the larger excess; the class plays
    no part (rankMemoryPressure, pkg/kubelet/eviction). Critical pods are never evicted.
    """

    def rank(pod: Pod) -> tuple[bool, int, int]:
        # Overhead is added only to a request that is not zero.
        asked = pod.memory_request if pod.memory_request > pod.overhead.memory_request else 0
        excess = usage(pod) - asked
        return excess <= 0, pod.priority, -excess

    return sorted((pod for pod in pods if pod.active and not pod.critical), key=rank)


def cpu_shares(pods: Sequence[Pod]) -> list[float]:
    """Each pod's fraction of the CPU that pods get, when all are busy and no limit binds.

    Guaranteed pods compete with the two QoS cgroups, and other pods only within their own.
    """
    weights = [
        _weight(0 if pod.qos_class is QosClass.BEST_EFFORT else pod.cpu_request) * pod.active
        for pod in pods
    ]
    within = dict.fromkeys(QosClass, 0)
    burstable_request = 0
    for pod, weight in zip(pods, weights, strict=True):
        within[pod.qos_class] += weight
        if pod.active and pod.qos_class is QosClass.BURSTABLE:
            burstable_request += pod.cpu_request
    tiers = {
        QosClass.GUARANTEED: within[QosClass.GUARANTEED],
        QosClass.BURSTABLE: _weight(burstable_request),
        QosClass.BEST_EFFORT: _weight(0),
    }
    total = sum(weight for tier, weight in tiers.items() if within[tier])
    return [
        tiers[pod.qos_class] / total * weight / within[pod.qos_class] if weight else 0.0
        for pod, weight in zip(pods, weights, strict=True)
    ]


def _weight(millicores: int) -> int:
    """cpu.weight as the kubelet derives it for pod and QoS cgroups, by way of v1 shares."""
    shares = min(max(millicores * 1024 // 1000, _FEWEST_SHARES), _MOST_SHARES)
    return 1 + (shares - _FEWEST_SHARES) * 9999 // (_MOST_SHARES - _FEWEST_SHARES)
