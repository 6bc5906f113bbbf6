"""What a cgroup is to Kubernetes, going by its name. Nothing here does I/O."""

import re
from enum import StrEnum

import msgspec

from memqos.kube.pod import QosClass

CRUN_CHILD = "container"


class Role(StrEnum):
    KUBEPODS = "kubepods"
    QOS = "qos"
    POD = "pod"
    CONTAINER = "container"
    MONITOR = "monitor"  # CRI-O's conmon
    NESTED = "nested"  # Inside a container or a pod, and counted against it.
    OUTSIDE = "outside"


class Place(msgspec.Struct, frozen=True, omit_defaults=True):
    role: Role
    qos: QosClass | None = None
    pod_uid: str = ""
    container_id: str = ""
    inner: bool = False  # crun's child of a container's scope, where the processes run.
    stray: bool = False  # Outside its pod's cgroup, so the pod's protection cannot reach it.


_OUTSIDE = Place(Role.OUTSIDE)
_GUARANTEED = QosClass("Guaranteed")
_TIERS = {"burstable": QosClass("Burstable"), "besteffort": QosClass("BestEffort")}

_ID = re.compile(r"[0-9a-f]{64}")
_CONTAINER = re.compile(rf"(?P<runtime>[a-z][a-z-]*-)?(?P<id>{_ID.pattern})(?:\.scope)?")
_SLICE = re.compile(
    r"(?P<stem>(?:[^:]+-)?kubepods)(?:-(?P<tier>burstable|besteffort))?"
    r"(?:-pod(?P<uid>\w+))?\.slice",
    re.ASCII,
)
# A runtime on the cgroupfs driver takes a systemd kubelet's "slice:prefix:id" as one folder's name
# (kubernetes/kubernetes#106514).
_STRAY = re.compile(rf"(?P<slice>[^:]+):[a-z-]+:(?P<id>{_ID.pattern})")
# An API server's UUID or a static pod's hash, and not such a name as Talos's "podruntime".
_POD_FOLDER = re.compile(r"pod([0-9a-f]{8}(?:-?[0-9a-f]{4}){3}-?[0-9a-f]{12})")


def locate(path: str, kubepods: str) -> Place:
    """Place a path, given this node's kubepods path.

    Reading goes from the top and stops at the first container, as a pod can choose the names below.
    """
    stem = kubepods.rpartition("/")[2].removesuffix(".slice") if is_systemd(kubepods) else None
    if path == kubepods:
        return Place(Role.KUBEPODS)
    if not path.startswith(kubepods + "/"):
        return _locate_outside(path, kubepods, stem)

    names = path[len(kubepods) + 1 :].split("/")
    qos = _GUARANTEED
    for tier, tier_class in _TIERS.items():
        if names[0] == (f"{stem}-{tier}.slice" if stem else tier):
            if len(names) == 1:
                return Place(Role.QOS, tier_class)
            qos, names, stem = tier_class, names[1:], stem and f"{stem}-{tier}"
            break

    prefix, suffix = (f"{stem}-pod", ".slice") if stem else ("pod", "")
    uid = names[0].removeprefix(prefix).removesuffix(suffix)
    if not uid or names[0] != prefix + uid + suffix:
        return _OUTSIDE
    return _within_pod(Place(Role.POD, qos, uid.replace("_", "-") if stem else uid), names[1:])


def locate_names(parent_name: str, name: str) -> Place:
    """Place a cgroup from the last two parts of its path. What they do not tell is left empty.

    A container that may create cgroups can forge a pair of names two levels down, so where the
    cgroup's id or its whole path is known, that must win over this.
    """
    if stray := _stray(parent_name, None):
        return _within_container(stray, parent_name, [name])
    if _CONTAINER.fullmatch(parent_name):
        return _within_pod(_OUTSIDE, [parent_name, name])
    above = _locate_name(parent_name)
    if above.role is Role.POD:
        return _within_pod(above, [name])

    place = _stray(name, None) or _locate_name(name)
    if place.role is Role.POD and place.qos is None:
        if above.role is Role.OUTSIDE:
            return _OUTSIDE
        return Place(Role.POD, above.qos or _GUARANTEED, place.pod_uid)
    if name in _TIERS and above.role is not Role.KUBEPODS:
        return _OUTSIDE
    return _monitor(name) or place


def kubepods_paths(cgroup_root: str) -> tuple[str, str]:
    """Where a kubelet with this cgroupRoot puts kubepods: under systemd, and under cgroupfs."""
    names = [*filter(None, cgroup_root.split("/")), "kubepods"]
    return _slice_path([name.replace("-", "_") for name in names]), "/" + "/".join(names)


def reserved_path(name: str, systemd: bool) -> str:
    """The cgroup that the kubelet means by a kubeReservedCgroup or systemReservedCgroup."""
    names = [part for part in name.split("/") if part]
    if not systemd or not names:
        return "/" + "/".join(names)
    # As in the kubelet's ParseSystemdToCgroupName, only the last part counts, always as a slice.
    return _slice_path(names[-1].removesuffix(".slice").split("-"))


def is_systemd(kubepods: str) -> bool:
    return kubepods.endswith(".slice")


def unit_name(path: str) -> str | None:
    """The unit of the node's systemd whose own cgroup this is, if there is one."""
    *parents, name = path.strip("/").split("/")
    # Whatever lies below a scope or a service has been delegated, even if it is named as a unit.
    if name.endswith((".slice", ".scope", ".service")) and all(map(is_systemd, parents)):
        return name
    return None


def _slice_path(names: list[str]) -> str:
    return "".join(f"/{'-'.join(names[: depth + 1])}.slice" for depth in range(len(names)))


def _locate_name(name: str) -> Place:
    """One of the kubelet's own cgroups, by its name alone."""
    if match := _SLICE.fullmatch(name):
        qos = _TIERS.get(match["tier"])
        if match["uid"]:
            return Place(Role.POD, qos or _GUARANTEED, match["uid"].replace("_", "-"))
        return Place(Role.QOS, qos) if qos else Place(Role.KUBEPODS)
    if match := _POD_FOLDER.fullmatch(name):
        return Place(Role.POD, None, match[1])
    if name in _TIERS:
        return Place(Role.QOS, _TIERS[name])
    return Place(Role.KUBEPODS) if name == "kubepods" else _OUTSIDE


def _locate_outside(path: str, kubepods: str, stem: str | None) -> Place:
    names = path.split("/")
    for depth, name in enumerate(names):
        if stem and (stray := _stray(name, stem)):
            return _within_container(stray, name, names[depth + 1 :])
        if depth == len(names) - 1:
            return _monitor(name) or _OUTSIDE
        someone_elses = name.endswith(".scope") or name == "user.slice" or _ID.search(name)
        # The container that holds this whole node, as with kind, is not someone else's.
        if someone_elses and not kubepods.startswith("/".join(names[: depth + 1]) + "/"):
            break
    return _OUTSIDE


def _monitor(name: str) -> Place | None:
    place = _within_pod(_OUTSIDE, [name])
    return place if place.role is Role.MONITOR else None


def _stray(name: str, stem: str | None) -> Place | None:
    match = _STRAY.fullmatch(name)
    parent = _SLICE.fullmatch(match["slice"]) if match else None
    if not match or not parent or not parent["uid"] or stem not in (None, parent["stem"]):
        return None
    pod = _locate_name(match["slice"])
    return Place(Role.CONTAINER, pod.qos, pod.pod_uid, match["id"], stray=True)


def _within_pod(pod: Place, names: list[str]) -> Place:
    if not names:
        return pod
    match = _CONTAINER.fullmatch(names[0])
    if match and match["runtime"] != "crio-conmon-":
        container = Place(Role.CONTAINER, pod.qos, pod.pod_uid, match["id"])
        return _within_container(container, names[0], names[1:])
    if match and len(names) == 1:
        return Place(Role.MONITOR, pod.qos, pod.pod_uid, match["id"])
    return Place(Role.NESTED, pod.qos, pod.pod_uid)


def _within_container(container: Place, name: str, below: list[str]) -> Place:
    if not below:
        return container
    if below == [CRUN_CHILD] and name.endswith(".scope"):
        return msgspec.structs.replace(container, inner=True)
    return msgspec.structs.replace(container, role=Role.NESTED)
