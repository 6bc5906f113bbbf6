"""The joined view of a node: cgroup, container, pod and class. All of it is plain data."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from msgspec import Struct

from memqos.cgroups.layout import Role, is_systemd, reserved_path
from memqos.cgroups.tree import Cgroup
from memqos.kube.pod import Container, Pod
from memqos.kube.settings import KubeletSettings
from memqos.policy.promise import Machine, Values


class Kubelet(Struct, frozen=True):
    settings: KubeletSettings
    version: str = ""
    config: dict[str, Any] = {}
    started_at: float = 0.0
    # Changed after the kubelet started and before memqos read them, so perhaps not in force.
    doubtful_files: tuple[str, ...] = ()
    # Changed since then. `config` is still what the kubelet runs with.
    pending_files: tuple[str, ...] = ()
    problem: str = ""  # If set, nothing is known of the promise and `settings` is a placeholder.


class Kernel(Struct, frozen=True):
    release: str = ""
    mglru: bool = False
    ignores_min: bool = False  # Its MGLRU reclaims by stale protection.
    recursive_protection: bool = False


class Usage(Struct, frozen=True):
    """Bytes. `cache` is what reclaim could drop, so it leaves shared memory out."""

    current: int
    anon: int = 0
    cache: int = 0
    shmem: int = 0
    inactive_cache: int = 0


class Write(Struct, frozen=True):
    """A traced change to a memory file."""

    at: float
    pid: int
    process: str
    before: int | str
    after: int | str


class NodeState(Struct, kw_only=True):
    """Tables that are keyed by cgroup are keyed by its path."""

    name: str = ""
    taken_at: float
    kubelet: Kubelet
    machine: Machine
    kernel: Kernel = Kernel()
    kubepods: str
    pods: list[Pod] = []
    cgroups: dict[str, Cgroup] = {}
    available: int | None = None  # Bytes that pods could still take without reclaim from a pod.
    usage: dict[str, Usage] = {}  # Only where a finding or a guard needs it.
    score_adjs: dict[str, tuple[int, ...]] = {}
    unit_values: dict[str, Values] = {}  # What systemd would write back.
    writes: dict[str, dict[str, Write]] = {}  # The last, by file.
    corrected: dict[str, Values] = {}  # What memqos has written and not undone.


class PodView(Struct, frozen=True):
    pod: Pod
    cgroup: Cgroup | None
    # By name, the current run's cgroup, followed by crun's child if there is one.
    containers: dict[str, tuple[Cgroup, ...]]

    def placed(self) -> list[tuple[Container, tuple[Cgroup, ...]]]:
        return [
            (container, self.containers[container.name])
            for container in self.pod.containers
            if container.name in self.containers
        ]


def name_container(pod: Pod, cgroup: Cgroup) -> Container | None:
    """The container that a cgroup belongs to.

    The pod's status names it a second or more after it starts. Until then, a limit that only one
    container of the pod has is as good as a name; a sandbox has none.
    """
    for container in pod.containers:
        if cgroup.place.container_id in container.ids:
            return container
    limit = cgroup.values.get("memory.max")
    if not isinstance(limit, int) or pod.has_pod_level:
        return None
    largest_page = 2**16
    matches = [each for each in pod.containers if 0 <= each.memory_limit - limit < largest_page]
    return matches[0] if len(matches) == 1 and matches[0].memory_limit else None


def join_pod(pod: Pod, cgroups: Iterable[Cgroup]) -> PodView:
    """`cgroups` are those that carry this pod's uid."""
    own = None
    containers: dict[str, tuple[Cgroup, ...]] = {}
    # Ids grow, so a restarted container's new cgroup comes last.
    for cgroup in sorted(cgroups, key=lambda each: (each.place.inner, each.id)):
        if cgroup.place.role is Role.POD:
            own = cgroup
        elif cgroup.place.inner:
            for name, (scope, *_) in containers.items():
                if scope.place.container_id == cgroup.place.container_id:
                    containers[name] = (scope, cgroup)
        elif cgroup.place.role is Role.CONTAINER and (container := name_container(pod, cgroup)):
            containers[container.name] = (cgroup,)
    return PodView(pod, own, containers)


def join_pods(state: NodeState) -> list[PodView]:
    by_pod = defaultdict(list)
    for cgroup in state.cgroups.values():
        by_pod[cgroup.place.pod_uid].append(cgroup)
    return [join_pod(pod, by_pod[pod.uid]) for pod in state.pods]


def tier_paths(kubepods: str) -> dict[str, str]:
    """The paths of the three cgroups that hold sums, by their names in a NodePromise."""
    stem = kubepods.rpartition("/")[2].removesuffix(".slice")
    return {"kubepods": kubepods} | {
        tier: f"{kubepods}/{stem}-{tier}.slice" if is_systemd(kubepods) else f"{kubepods}/{tier}"
        for tier in ("burstable", "besteffort")
    }


def reserved_paths(settings: KubeletSettings, kubepods: str) -> dict[str, str]:
    """By the name in the kubelet's configuration."""
    names = (settings.system_reserved_cgroup, settings.kube_reserved_cgroup)
    return {name: reserved_path(name, is_systemd(kubepods)) for name in names if name}


def parent_path(path: str) -> str:
    """Empty for a child of the root."""
    return path.rpartition("/")[0]
