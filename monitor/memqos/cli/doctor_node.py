"""The doctor's checks of the node and of the daemon."""

import os
import tempfile
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from memqos import __version__
from memqos.cgroups.files import Mount, find_mount, read_pressure
from memqos.cgroups.layout import is_systemd
from memqos.cgroups.units import Systemd
from memqos.cli.output import count
from memqos.config import Config
from memqos.control import ask_daemon
from memqos.discovery import Discovery
from memqos.enforce.journal import Journal
from memqos.errors import MemqosError
from memqos.live.gauges import STALE_PODS_SECONDS
from memqos.policy.findings import Kind
from memqos.report.incident_log import log_files
from memqos.units import format_duration

_RESTART = "Restart it: systemctl restart memqos"
_SEE_JOURNAL = "`journalctl -u memqos -u memqos-bpf` says why."


class Outcome(StrEnum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    SKIPPED = "skipped"


class Check(Struct, frozen=True):
    name: str
    outcome: Outcome
    detail: str
    remedy: str = ""


def failure(name: str, error: MemqosError | OSError) -> Check:
    if isinstance(error, MemqosError):
        return Check(name, Outcome.FAILED, error.problem, error.remedy)
    remedy = "Run it with sudo." if isinstance(error, PermissionError) and os.geteuid() else ""
    place = f"{error.filename}: " if error.filename else ""
    return Check(name, Outcome.FAILED, f"{place}{error.strerror or error}.", remedy)


def examine_node(config: Config) -> Iterator[Check]:
    try:
        mount = find_mount(config.cgroup_mount)
    except MemqosError as error:
        yield failure("cgroups", error)
        yield Check("kubelet", Outcome.SKIPPED, "It needs cgroups.")
        return
    yield Check("cgroups", Outcome.OK, f"cgroup v2 with the memory controller, at {mount.path}.")

    step = "kubelet"
    try:
        discovery = Discovery(config)
        process = discovery.process
        found = f"PID {process.pid}." if process else "None runs; its configuration is given."
        yield Check(step, Outcome.OK, found)

        step = "API server" if discovery.client else "pods file"
        node, pods = discovery.read_node(), discovery.pods.fetch()
        if problem := discovery.pods.problem:
            yield Check(step, Outcome.WARNING, problem)
        else:
            yield Check(step, Outcome.OK, f"Node {node.name} has {count(len(pods), 'pod')}.")

        step = "promise"
        kubelet = discovery.read_kubelet(node)
        settings = kubelet.settings
        detail = (
            f"Kubelet {kubelet.version}, MemoryQoS {'on' if settings.memory_qos else 'off'}, "
            f"reservation policy {settings.reservation_policy}."
        )
        if kubelet.doubtful_files:
            detail += f" {kubelet.doubtful_files[0]} changed after it started."
            yield Check(step, Outcome.WARNING, detail, "Restart the kubelet.")
        else:
            yield Check(step, Outcome.OK, detail)

        step = "kubepods"
        if settings.cgroups_per_qos:
            yield from _examine_kubepods(config, mount, discovery.find_kubepods(mount, kubelet))
    except (MemqosError, OSError) as error:
        yield failure(step, error)


def _examine_kubepods(config: Config, mount: Mount, kubepods: str) -> Iterator[Check]:
    folder = Path(mount.path + kubepods)
    if not folder.is_dir():
        raise MemqosError(
            f"{folder} does not exist.",
            "Wait until the kubelet has started. In a container, mount the host's cgroup tree.",
        )
    if config.mode == "enforce" and not os.access(folder / "memory.min", os.W_OK):
        raise MemqosError(
            f"{folder} cannot be written, and the mode is enforce.",
            "Run as root, with the cgroup tree mounted for writing.",
        )
    yield Check("kubepods", Outcome.OK, f"At {kubepods}.")
    if read_pressure(mount, kubepods) is None:
        detail = "The kernel keeps no pressure figures, so stalls are judged from traces alone."
        yield Check("PSI", Outcome.WARNING, detail, "Boot with psi=1.")
    if not is_systemd(kubepods):
        return
    if systemd := Systemd.connect():
        systemd.close()
        yield Check("systemd", Outcome.OK, "It answers on the system bus.")
    else:
        yield Check(
            "systemd",
            Outcome.WARNING,
            "It manages the pods' cgroups but cannot be reached, so its values are not checked, "
            "and it may undo a correction.",
            "Start D-Bus. In a container, mount the host's /run/dbus.",
        )


def examine_service(config: Config) -> Iterator[Check]:
    yield _examine_state(config.state_dir)
    try:
        yield from _examine_daemon(config)
    except MemqosError as error:
        yield failure("daemon", error)


def _examine_state(state_dir: str) -> Check:
    name, folder = "state folder", Path(state_dir)
    try:
        # A folder that is not there yet will be made in the nearest that is.
        nearest = next(each for each in (folder, *folder.parents) if each.exists())
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as probe:
            probe.write(bytes(4096))
            os.fsync(probe.fileno())
    except OSError as error:
        if isinstance(error, PermissionError) and os.geteuid():
            return Check(name, Outcome.SKIPPED, "It needs root.")
        return Check(
            name,
            Outcome.FAILED,
            f"{folder} cannot be written: {error.strerror}. Incidents cannot be stored, and "
            "nothing is corrected.",
            "Make room there and mount it for writing, or change `state_dir`.",
        )
    try:
        Journal(state_dir).reload()
        for file in log_files(state_dir):
            next(file.read(), None)
    except MemqosError as error:
        return failure(name, error)
    return Check(name, Outcome.OK, f"{folder} can be written.")


def _examine_daemon(config: Config) -> Iterator[Check]:
    status = ask_daemon(config.socket)
    if status is None:
        raise MemqosError(
            "It is not running, or is still waiting for a kubelet.",
            f"Start it: systemctl start memqos. If it does not stay up, {_SEE_JOURNAL}",
        )
    if status.loader is None:
        raise MemqosError("It is running without BPF, so it judges no reclaim.", _SEE_JOURNAL)
    if problem := status.state.kubelet.problem:
        raise MemqosError(f"It does not know what the kubelet promised. {problem}")
    if (stale := status.pods_stale_seconds) > STALE_PODS_SECONDS:
        raise MemqosError(f"Its pod list is {format_duration(stale)} out of date.", _SEE_JOURNAL)

    detail = f"Version {status.version} is running in {status.mode} mode."
    if (status.version, status.mode) == (__version__, config.mode):
        yield Check("daemon", Outcome.OK, detail)
    else:
        detail += f" Version {__version__} is installed, and {config.mode} mode is configured."
        yield Check("daemon", Outcome.WARNING, detail, _RESTART)
    for finding in status.findings:
        if finding.kind is Kind.KERNEL_IGNORES_MIN:
            yield Check("MGLRU", Outcome.WARNING, finding.message, finding.remedy)
