"""Finding kubepods, and reading the settings of the cgroups that matter."""

import os
from collections.abc import Iterable, Iterator

import msgspec

from memqos.cgroups.files import ABSENT, Mount, parse_value, read_file, read_keyed, unreadable
from memqos.cgroups.layout import CRUN_CHILD, Place, Role, is_systemd, kubepods_paths, locate

SETTINGS = (
    "memory.min",
    "memory.low",
    "memory.high",
    "memory.max",
    "memory.oom.group",
    "memory.swap.max",
)
_KUBELET_ROLES = (Role.KUBEPODS, Role.QOS, Role.POD)
_RUNTIME_SERVICES = ("containerd", "crio", "docker", "k3s", "k0s", "rke2")
# Enough for /system.slice/docker-ID.scope/kubelet.slice/kubelet-kubepods.slice.
_SEARCH_DEPTH = 4


class Cgroup(msgspec.Struct, frozen=True):
    id: int  # The folder's inode number, which is the id that BPF sees.
    path: str
    place: Place
    values: dict[str, int | str]


def read_cgroup(mount: Mount, path: str, kubepods: str) -> Cgroup | None:
    """The cgroup's settings, or None if it has gone."""
    try:
        # Through one descriptor, so that a cgroup made again under the same name is not mixed in.
        folder = os.open(mount.path + path, os.O_PATH | os.O_DIRECTORY)
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise unreadable(mount.path + path, error) from error
    try:
        inode = os.fstat(folder).st_ino
        values = {
            file: value
            for file in SETTINGS
            if (value := parse_value(read_file(file, folder))) is not None
        }
    finally:
        os.close(folder)
    if len(values) < len(SETTINGS) and not os.access(mount.path + path, os.F_OK):
        return None
    return Cgroup(inode, path, locate(path, kubepods), values)


def scan(mount: Mount, kubepods: str, extra: Iterable[str] = ()) -> dict[str, Cgroup]:
    """Kubepods down to its containers, strays and the extra paths, each after its ancestors.

    A container's folder is never listed, so what a pod creates there costs nothing.
    """
    found: dict[str, Cgroup] = {}

    def add_with_ancestors(path: str) -> None:
        for step in _lineage(path):
            if step not in found and (cgroup := read_cgroup(mount, step, kubepods)):
                found[step] = cgroup

    def descend(path: str) -> None:
        cgroup = read_cgroup(mount, path, kubepods)
        if cgroup is None:
            return
        found[path] = cgroup
        if cgroup.place.role in _KUBELET_ROLES:
            for child in _children(mount, path):
                descend(child)
        elif cgroup.place.role is Role.CONTAINER and path.endswith(".scope"):
            descend(f"{path}/{CRUN_CHILD}")

    add_with_ancestors(kubepods)
    descend(kubepods)
    for path in (*_strays(mount, kubepods), *extra):
        add_with_ancestors(path)
    return found


def find_kubepods(
    mount: Mount, cgroup_root: str = "/", kubelet_pid: int | None = None
) -> str | None:
    """This node's kubepods path, whichever driver made it.

    A kubelet in a cgroup namespace puts it under its container's cgroup. Its PID settles which
    container that is; without one, a tree away from the usual places is taken only if it is alone.
    """
    for base in (*reversed(_lineage(_cgroup_of(kubelet_pid))), ""):
        paths = [base + path for path in kubepods_paths(cgroup_root)]
        if present := [path for path in paths if os.access(mount.path + path, os.F_OK)]:
            if len(present) == 1:
                return present[0]
            return max(present, key=lambda path: _liveliness(mount, path))
    if kubelet_pid is not None:
        return None
    elsewhere = list(_search(mount, "", _SEARCH_DEPTH))
    return elsewhere[0] if len(elsewhere) == 1 else None


def _cgroup_of(pid: int | None) -> str:
    lines = os.fsdecode((pid and read_file(f"/proc/{pid}/cgroup")) or b"").splitlines()
    path = next((line[3:] for line in lines if line.startswith("0::")), "")
    # From inside another cgroup namespace, the path climbs out of it and names nothing.
    return "" if path.startswith("/..") else path


def _liveliness(mount: Mount, kubepods: str) -> tuple[int, int]:
    """How many pods have processes, and how many there are."""
    pods = [path for path, cgroup in scan(mount, kubepods).items() if cgroup.place.role is Role.POD]
    events = (read_keyed(mount, pod, "cgroup.events") or {} for pod in pods)
    return sum(event.get("populated", 0) for event in events), len(pods)


def _search(mount: Mount, path: str, depth: int) -> Iterator[str]:
    for child in _children(mount, path):
        if child.endswith(("/kubepods", "/kubepods.slice", "-kubepods.slice")):
            yield child
        elif depth > 1 and child != "/user.slice":
            yield from _search(mount, child, depth - 1)


def _strays(mount: Mount, kubepods: str) -> Iterator[str]:
    """Look only where runc resolves a relative cgroup path: in or beside the runtime's service."""
    if not is_systemd(kubepods):
        return
    top = _children(mount, "")
    slices = [path for path in top if is_systemd(path) and path not in (kubepods, "/user.slice")]
    units = [unit for path in slices for unit in _children(mount, path)]
    runtimes = [
        unit
        for unit in units
        if unit.endswith(".service") and any(name in unit for name in _RUNTIME_SERVICES)
    ]
    for path in (*top, *units, *(child for unit in runtimes for child in _children(mount, unit))):
        if ":" in path and locate(path, kubepods).stray:
            yield path


def _children(mount: Mount, path: str) -> list[str]:
    try:
        with os.scandir(mount.path + path) as entries:
            names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
    except OSError as error:
        if error.errno in ABSENT:
            return []
        raise unreadable(mount.path + path, error) from error
    # No kubelet or runtime makes a name that is not plain text.
    return [f"{path}/{name}" for name in sorted(names) if name.isprintable()]


def _lineage(path: str) -> list[str]:
    """The path and its ancestors from the top down, without the root."""
    names = [name for name in path.split("/") if name]
    return ["/" + "/".join(names[: depth + 1]) for depth in range(len(names))]
