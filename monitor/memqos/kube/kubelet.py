"""Finding this node's kubelet, with nothing that needs CAP_SYS_PTRACE."""

import os
import re
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import psutil

from memqos.cgroups.files import read_file
from memqos.errors import MemqosError
from memqos.kube import k3s
from memqos.kube.kubelet_config import assemble, drop_ins, parse_flags, read_config_file

__all__ = [
    "KubeletProcess",
    "find_kubelet",
    "is_running",
    "newer_files",
    "read_config_file",
    "read_kubelet_config",
]

_NAMES = ("kubelet", "k3s", "k3s-server", "k3s-agent")
_UNTRUSTED_CGROUP = re.compile(
    r"kubepods"
    # Seen from a pod's cgroup namespace, the path to a neighbour need not pass through kubepods.
    r"|^/\.\..*[0-9a-f]{64}"
    # A user can run a set-user-ID program under any name and with any arguments.
    r"|/user-[1-9][0-9]*\.slice"
)
_CONTAINER_ID = re.compile(r"[0-9a-f]{64}")
_TICK = 1 / os.sysconf("SC_CLK_TCK")


class KubeletProcess(msgspec.Struct, frozen=True):
    pid: int
    started_at: float
    arguments: tuple[str, ...] = ()  # Only the flags that memqos reads, as --name=value.
    config_files: tuple[str, ...] = ()  # --config, then the drop-ins in order.
    config_dir: str | None = None
    kubeconfig: str | None = None
    node_name: str | None = None  # --hostname-override
    root_dir: str = "/var/lib/kubelet"
    start_ticks: int = 0  # Since boot: tells a reused PID apart even if the clock steps.
    embedded: bool = False  # It runs inside k3s.


def find_kubelet() -> KubeletProcess | None:
    """The node's own kubelet.

    Its flags name files that memqos reads as root, so a process counts only if it is root's, in
    this PID namespace, and neither in a pod nor in another user's session.
    """
    candidates = []
    for pid in psutil.pids():
        name = _read_proc(pid, "comm").rstrip("\n")
        if name in _NAMES:
            with suppress(psutil.Error):
                if rank := _rank(psutil.Process(pid), name):
                    candidates.append((rank, pid, name))
    for _, pid, name in sorted(candidates):
        with suppress(psutil.Error):
            return _describe(psutil.Process(pid), embedded=name != "kubelet")
    return None


def read_kubelet_config(
    process: KubeletProcess, extra_arguments: Sequence[str] = ()
) -> dict[str, Any]:
    """What its files and flags set. For k3s, pass `NodeInfo.kubelet_arguments` as well."""
    given = parse_flags(extra_arguments)
    own = [flag for flag in process.arguments if not parse_flags([flag]).keys() & given.keys()]
    # A file that k3s was given on its command line is known only through the extra flags.
    files = [path for path in given.get("config", [])[-1:] if not process.config_files]
    return assemble([*files, *process.config_files], [*own, *extra_arguments])


def newer_files(process: KubeletProcess) -> list[str]:
    """Files that changed after it started. It reads them once, so they may not be in force."""
    paths = [*process.config_files, *(drop_ins(process.config_dir) if process.config_dir else ())]
    folders = [process.config_dir] if process.config_dir else []
    if process.embedded:
        paths = [path for path in (*paths, *k3s.config_files()) if not k3s.is_generated(path)]
        folders = [path for path in folders if not k3s.is_generated(path)]

    def changed(path: str) -> bool:
        try:
            status = Path(path).stat()
            # With no name left, it is a container's mount of a file that the host has replaced.
            return status.st_mtime > process.started_at + 2 * _TICK or not status.st_nlink
        except FileNotFoundError:
            return path in process.config_files
        except OSError:
            return False

    # A drop-in that was removed, or moved in with an old date, shows only in its folder's time.
    return list(filter(changed, dict.fromkeys(paths))) or list(filter(changed, folders))


def is_running(process: KubeletProcess) -> bool:
    return _start_ticks(process.pid) == process.start_ticks


def _read_proc(pid: int, name: str) -> str:
    try:
        return os.fsdecode(read_file(f"{psutil.PROCFS_PATH}/{pid}/{name}") or b"")
    except MemqosError:
        return ""


def _start_ticks(pid: int) -> int | None:
    # psutil gives this only as a date, which is a second out and moves when the clock steps.
    fields = _read_proc(pid, "stat").rpartition(")")[2].split()
    return int(fields[19]) if fields and fields[0] not in "ZX" else None


def _cgroup(pid: int) -> str:
    lines = _read_proc(pid, "cgroup").splitlines()
    return next((line[3:] for line in lines if line.startswith("0::")), "\n".join(lines))


def _rank(process: psutil.Process, name: str) -> tuple[bool, bool, int] | None:
    """Lower is likelier to be the node's kubelet. None is for one that must not be believed."""
    cgroup = _cgroup(process.pid)
    ticks = _start_ticks(process.pid)
    nested = re.search(r"^NSpid:\t\d+\t", _read_proc(process.pid, "status"), re.MULTILINE)
    if not cgroup or ticks is None or nested or any(process.uids()):
        return None
    # The whole node may live in another node's pod. Judge from where its init system sits.
    top, _, init = _cgroup(1).rpartition("/")
    if init in ("init.scope", "init"):
        cgroup = cgroup.removeprefix(top)
    command = process.cmdline()
    if _UNTRUSTED_CGROUP.search(cgroup) or {"--version", "--help", "-h"} & set(command):
        return None
    if name != "kubelet" and not k3s.is_k3s(name, command):
        return None
    is_service = re.search(r"/(kubelet|k3s|rke2|k0s)[^/]*$", cgroup)
    return bool(_CONTAINER_ID.search(cgroup)), not is_service, ticks


def _describe(process: psutil.Process, embedded: bool) -> KubeletProcess:
    flags = parse_flags(k3s.kubelet_arguments() if embedded else process.cmdline()[1:])
    ticks = _start_ticks(process.pid)
    if ticks is None:
        raise psutil.NoSuchProcess(process.pid)
    folder = "/"  # Where systemd starts a service; asking takes CAP_SYS_PTRACE.
    with suppress(psutil.Error):
        folder = process.cwd() or folder

    def last(flag: str) -> str:
        return flags.get(flag, [""])[-1]

    def path(flag: str) -> str | None:
        return str(Path(folder, last(flag))) if last(flag) else None

    config, config_dir = path("config"), path("config-dir")
    return KubeletProcess(
        pid=process.pid,
        started_at=time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks * _TICK,
        arguments=tuple(f"--{flag}={value}" for flag, values in flags.items() for value in values),
        config_files=(*([config] if config else ()), *(drop_ins(config_dir) if config_dir else ())),
        config_dir=config_dir,
        kubeconfig=path("kubeconfig"),
        node_name=last("hostname-override").strip().lower() or None,
        root_dir=path("root-dir") or "/var/lib/kubelet",
        start_ticks=ticks,
        embedded=embedded,
    )
