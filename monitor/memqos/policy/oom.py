"""An OOM kill in plain words."""

from collections.abc import Callable, Iterable
from enum import StrEnum
from itertools import islice

from msgspec import Struct

from memqos.kube.pod import Pod, QosClass
from memqos.policy.promise import NODE_CRITICAL
from memqos.policy.verdicts import Scope
from memqos.units import format_bytes, printable

_MIB = 2**20
_RANKS = {QosClass.BEST_EFFORT: 0, QosClass.BURSTABLE: 1, QosClass.GUARANTEED: 2}


class OomCause(StrEnum):
    OWN_LIMIT = "own_limit"
    TMPFS = "tmpfs"
    PINNED_CACHE = "pinned_cache"
    NEIGHBOUR = "neighbour"
    NODE = "node"


class Memory(Struct, frozen=True):
    """Bytes at the moment of the kill. The split is missing if the kernel's figures were old."""

    usage: int
    limit: int | None = None
    hard_protected: int = 0  # Of its children's usage.
    anon: int | None = None
    cache: int | None = None
    shmem: int | None = None
    kernel: int | None = None


class Process(Struct, frozen=True):
    pid: int
    name: str


class OomKill(Struct, frozen=True, kw_only=True):
    scope: Scope
    limiting_cgroup: str | None
    cgroup: str  # The victim's, as the last two parts of its path if no more is known.
    victim: Process
    victim_bytes: int
    oom_score_adj: int
    processes: tuple[Process, ...]  # The first few.
    process_count: int
    container_survived: bool
    trigger: Process
    trigger_owner: str  # NAMESPACE/POD/CONTAINER, or a cgroup's name.
    trigger_is_own: bool  # It is in the victim's pod.
    memory: Memory  # Of the limiting pod or container; in a wider kill, of the victim's container.
    shmem_outside_container: int = 0
    passed_over: tuple[str, ...] = ()  # Pods of a lower class that lived.


def passed_over(victim: Pod, pods: Iterable[Pod], lived: Callable[[Pod], bool]) -> tuple[str, ...]:
    """The first few pods that should have gone before the victim."""
    names = (
        f"{pod.namespace}/{pod.name}"
        for pod in pods
        if _RANKS[pod.qos_class] < _RANKS[victim.qos_class]
        and pod.priority_class != NODE_CRITICAL
        and lived(pod)
    )
    return tuple(islice(names, 10))


def find_cause(kill: OomKill) -> OomCause:
    memory = kill.memory
    if kill.scope in (Scope.KUBEPODS, Scope.NODE):
        from_a_pod = "/" in kill.trigger_owner and not kill.trigger_is_own
        return OomCause.NEIGHBOUR if from_a_pod else OomCause.NODE
    # The victim's own share may be a shared mapping, which dies with it.
    if (memory.shmem or 0) - kill.victim_bytes > memory.usage / 2:
        return OomCause.TMPFS
    unprotected = memory.usage - memory.hard_protected
    cache = memory.cache or 0
    if memory.hard_protected and cache > max(unprotected, _MIB, memory.usage // 20):
        return OomCause.PINNED_CACHE
    return OomCause.OWN_LIMIT


def explain_kill(kill: OomKill, only_container: bool) -> str:
    """`only_container`: the pod's limit is that of its one container."""
    others = kill.process_count - 1
    words = [
        f"The kernel killed {printable(kill.victim.name)} ({format_bytes(kill.victim_bytes)})"
        + (f" and {others} more process{'es' * (others > 1)}" if others else "")
        + f" {_where(kill, only_container)}.",
        _why(kill),
        "The container survived." if kill.container_survived else "",
    ]
    if kill.passed_over:
        names = ", ".join(kill.passed_over[:3]) + ", ..." * (len(kill.passed_over) > 3)
        words.append(f"This broke QoS order: pods of a lower class lived ({names}).")
    return " ".join(filter(None, words))


def _where(kill: OomKill, only_container: bool) -> str:
    if kill.scope is Scope.NODE:
        limited = kill.limiting_cgroup
        return (
            f"at the limit of {printable(limited)}" if limited else "as the node ran out of memory"
        )
    if kill.scope is Scope.KUBEPODS:
        return "at the limit that the node's pods share"
    own = kill.scope is Scope.CONTAINER or (
        only_container and find_cause(kill) is OomCause.OWN_LIMIT
    )
    size = f" of {format_bytes(kill.memory.limit)}" if kill.memory.limit else ""
    return f"at the {'container' if own else 'pod'}'s limit{size}"


def _why(kill: OomKill) -> str:
    memory = kill.memory
    trigger = f"{printable(kill.trigger.name)} in {printable(kill.trigger_owner)}"
    match find_cause(kill):
        case OomCause.TMPFS:
            orphaned = kill.shmem_outside_container > memory.usage / 2
            return (
                f"{format_bytes(memory.shmem or 0)} of it is files in tmpfs, which "
                + ("no live container owns" if orphaned else "can outlive the container")
                + ": a restart cannot help. Delete the files, or the pod."
            )
        case OomCause.PINNED_CACHE:
            return (
                f"{format_bytes(memory.cache or 0)} of it was page cache that memory.min kept from "
                "being reclaimed. Keep memory.min under the limit (`guard_kubelet_values`)."
            )
        case OomCause.NEIGHBOUR:
            return f"A neighbour's allocation set it off: {trigger}."
        case OomCause.NODE:
            return f"The allocation came from {trigger}. Raising the pod's limit would not help."
    return "It needed more than its limit."
