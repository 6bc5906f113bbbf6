"""Reading a node: all at once for the commands, and piece by piece for the daemon."""

import time
from collections.abc import Iterable

import psutil

from memqos.cgroups.files import Mount, find_mount, read_file, read_int, read_keyed, read_pids
from memqos.cgroups.layout import Role, is_systemd, unit_name
from memqos.cgroups.tree import scan
from memqos.cgroups.units import Systemd
from memqos.config import Config
from memqos.discovery import Discovery, describe_machine
from memqos.enforce.journal import corrected_values
from memqos.errors import MemqosError
from memqos.kernel import probe_kernel
from memqos.node import NodeState, PodView, Usage, join_pods, reserved_paths
from memqos.policy.findings import amount
from memqos.policy.risks import is_short_of_memory

_SAMPLED_PROCESSES = 8


def survey(config: Config) -> NodeState:
    mount = find_mount(config.cgroup_mount)
    discovery = Discovery(config)
    node = discovery.read_node()
    kubelet = discovery.read_kubelet(node)
    state = NodeState(
        name=node.name,
        taken_at=time.time(),
        kubelet=kubelet,
        machine=describe_machine(node),
        kernel=probe_kernel(mount),
        kubepods=discovery.find_kubepods(mount, kubelet),
        pods=discovery.pods.fetch(),
    )
    scan_cgroups(mount, state)
    if state.kubepods not in state.cgroups and kubelet.settings.cgroups_per_qos:
        raise MemqosError(
            f"The kubelet's cgroup {state.kubepods} is not under {mount.path}.",
            "Wait until the kubelet has started. In a container, mount the host's cgroup tree.",
        )
    state.corrected = corrected_values(config, state.cgroups)

    views = join_pods(state)
    read_shortage(mount, state, views)
    for view in views:
        read_scores(mount, state, view)
    if is_systemd(state.kubepods) and (systemd := Systemd.connect()):
        read_units(systemd, state, state.cgroups)
        systemd.close()
    return state


def scan_cgroups(mount: Mount, state: NodeState) -> None:
    reserved = reserved_paths(state.kubelet.settings, state.kubepods)
    state.cgroups = scan(mount, state.kubepods, reserved.values())


def read_usage(mount: Mount, path: str) -> Usage | None:
    current = read_int(mount, path, "memory.current")
    stat = read_keyed(mount, path, "memory.stat")
    if current is None or stat is None:
        return None
    shmem = stat.get("shmem", 0)
    cache = max(0, stat.get("file", 0) - shmem)
    return Usage(current, stat.get("anon", 0), cache, shmem, stat.get("inactive_file", 0))


def read_usages(mount: Mount, state: NodeState, paths: Iterable[str]) -> None:
    for path in paths:
        if usage := read_usage(mount, path):
            state.usage[path] = usage


def read_shortage(mount: Mount, state: NodeState, views: Iterable[PodView]) -> None:
    """How much pods have left and, only if that is little, who holds the rest."""
    root = state.cgroups.get(state.kubepods)
    used = read_int(mount, state.kubepods, "memory.current")
    if root is None or used is None:
        return
    free = psutil.virtual_memory().free
    state.available = int(max(0, min(amount(root.values.get("memory.max")) - used, free)))
    if is_short_of_memory(state):
        own = (view.cgroup for view in views)
        read_usages(mount, state, (c.path for c in own if c and c.values.get("memory.min")))


def read_scores(mount: Mount, state: NodeState, view: PodView) -> None:
    for *_, cgroup in view.containers.values():
        pids = (read_pids(mount, cgroup.path) or [])[:_SAMPLED_PROCESSES]
        state.score_adjs[cgroup.path] = tuple(
            score for pid in pids if (score := _score_adj(pid)) is not None
        )


def _score_adj(pid: int) -> int | None:
    try:
        return int(read_file(f"/proc/{pid}/oom_score_adj") or b"")
    except (MemqosError, ValueError):  # It has just exited.
        return None


def read_units(systemd: Systemd, state: NodeState, paths: Iterable[str]) -> None:
    units = {
        unit: path
        for path in paths
        if (cgroup := state.cgroups.get(path))
        and cgroup.place.role is not Role.OUTSIDE
        and (unit := unit_name(path))
    }
    for unit, values in systemd.memory_properties(units).items():
        state.unit_values[units[unit]] = values
