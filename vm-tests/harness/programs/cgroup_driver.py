"""Runs inside the agent: makes, sets and removes cgroups as runc's two drivers do.

A cgroup whose name ends in .slice or .scope is a transient systemd unit.
"""

import contextlib
import ctypes
import errno
import os
import signal
import subprocess
import time
from pathlib import Path

PROPERTIES = {
    "memory.min": b"MemoryMin",
    "memory.low": b"MemoryLow",
    "memory.high": b"MemoryHigh",
    "memory.max": b"MemoryMax",
    "memory.swap.max": b"MemorySwapMax",
}
INFINITY = 2**64 - 1
libsystemd = ctypes.CDLL("libsystemd.so.0")


def is_unit(path):
    return path.suffix in (".slice", ".scope")


def manager(method, signature, *args):
    bus = ctypes.c_void_p()
    names = (
        b"org.freedesktop.systemd1",
        b"/org/freedesktop/systemd1",
        b"org.freedesktop.systemd1.Manager",
    )
    status = libsystemd.sd_bus_open_system(ctypes.byref(bus))
    if status >= 0:
        status = libsystemd.sd_bus_call_method(bus, *names, method, None, None, signature, *args)
        libsystemd.sd_bus_flush_close_unref(bus)
    if status < 0:
        raise OSError(-status, f"{method.decode()}: {os.strerror(-status)}", str(args[:1]))


def counted(properties):
    return [len(properties), *(part for item in properties for part in item)]


def memory_properties(values):
    return [
        (PROPERTIES[file], b"t", ctypes.c_uint64(INFINITY if value == "max" else int(value)))
        for file, value in values.items()
        if file in PROPERTIES
    ]


def wait(predicate, what):
    deadline = time.monotonic() + 60
    while not predicate():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited too long for {what}.")
        time.sleep(0.005)


def write_files(path, values):
    for file, value in values.items():
        if file.startswith("memory."):
            (path / file).write_text(str(value))


def set_values(cgroups):
    for name, values in cgroups.items():
        path = Path(name)
        if is_unit(path):
            properties = counted(memory_properties(values))
            manager(b"SetUnitProperties", b"sba(sv)", path.name.encode(), 1, *properties)
        write_files(path, values)


def start_unit(path, values, pid):
    properties = memory_properties(values)
    properties += [(b"DefaultDependencies", b"b", 0), (b"MemoryAccounting", b"b", 1)]
    if pid:
        properties += [(b"Slice", b"s", path.parent.name.encode()), (b"Delegate", b"b", 1)]
        properties += [(b"PIDs", b"au", 1, pid), (b"CollectMode", b"s", b"inactive-or-failed")]
    if "OOMPolicy" in values:
        properties += [(b"OOMPolicy", b"s", values["OOMPolicy"].encode())]
    name = path.name.encode()
    manager(b"StartTransientUnit", b"ssa(sv)a(sa(sv))", name, b"replace", *counted(properties), 0)
    wait(path.exists, path)
    # systemd has one thread: once it answers again, it has finished writing the unit's files.
    manager(b"GetUnit", b"s", name)


def fork_waiting(commands):
    """Fork one process per command. Each execs it once the returned descriptor is closed."""
    lines = [f"(read _ <&3; exec {command} 3<&-) >/dev/null 2>&1 & echo $!" for command in commands]
    script = Path(f"/run/harness-fork-{time.monotonic_ns()}")
    enter = "echo 0 >/proc/self/oom_score_adj; echo 0 >/sys/fs/cgroup/commands/cgroup.procs"
    script.write_text("\n".join([enter, "exec 3<&0", *lines]))
    waiting, gate = os.pipe()
    pids = subprocess.check_output(["/bin/sh", script], stdin=waiting, start_new_session=True)
    os.close(waiting)
    script.unlink()
    return [int(pid) for pid in pids.split()], gate


def create(cgroups):
    """Make (path, values, command) in order. Return the pids by path, and the gate."""
    commands = {name: command for name, _, command in cgroups if command}
    forked, gate = fork_waiting(commands.values())
    pids = dict(zip(commands, forked, strict=True))
    for name, values, _ in cgroups:
        path, pid = Path(name), pids.get(name)
        if is_unit(path):
            start_unit(path, values, pid)
        else:
            path.mkdir()
            if pid:
                (path / "cgroup.procs").write_text(str(pid))
            else:
                (path / "cgroup.subtree_control").write_text("+memory +pids")
        write_files(path, values)
        if pid:
            Path(f"/proc/{pid}/oom_score_adj").write_text(str(values["oom_score_adj"]))
    return pids, gate


def release(gate, pids):
    def has_started(pid):
        try:
            return b"harness-fork" not in Path(f"/proc/{pid}/cmdline").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return True

    os.close(gate)
    for pid in pids:
        wait(lambda pid=pid: has_started(pid), f"process {pid} to start")


def kill(name):
    """Kill everything in and under a cgroup. Linux 5.10 has no cgroup.kill."""

    def emptied():
        for directory, _, _ in os.walk(name):
            with contextlib.suppress(OSError):  # the cgroup has gone by itself
                for pid in Path(directory, "cgroup.procs").read_text().split():
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(int(pid), signal.SIGKILL)
        try:
            return "populated 0" in Path(name, "cgroup.events").read_text()
        except OSError:
            return True

    wait(emptied, f"{name} to empty")


def remove(names):
    def removed(path):
        try:
            path.rmdir()
        except OSError as error:
            return error.errno != errno.EBUSY
        return True

    for name in names:
        kill(name)
        for directory, _, _ in os.walk(name, topdown=False):
            path = Path(directory)
            if is_unit(path):
                with contextlib.suppress(FileNotFoundError):  # an empty scope stops by itself
                    manager(b"StopUnit", b"ss", path.name.encode(), b"replace")
            wait(lambda path=path: removed(path), f"{path} to go")


def children(name):
    return sorted(str(path) for path in Path(name).glob("*/"))


def replace_file(name, text):
    partial = Path(name + ".partial")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.write_text(text)
    partial.rename(name)
