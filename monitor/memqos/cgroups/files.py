"""The cgroup mount, and readers for its files that give None once a cgroup has gone."""

# These run thousands of times in a scan, where pathlib would cost more than the system calls.
# ruff: noqa: PTH112

import errno
import os

import msgspec

from memqos.errors import MemqosError

# ENODEV: removed between open and read. EOPNOTSUPP: a pressure file while PSI is off.
ABSENT = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ENODEV, errno.EOPNOTSUPP})
_MOUNT_TABLE = "/proc/self/mounts"
_CHUNK = 8192


class Mount(msgspec.Struct, frozen=True):
    path: str
    recursive_protection: bool = False


def find_mount(path: str = "/sys/fs/cgroup") -> Mount:
    """Check that path is a cgroup v2 tree with the memory controller."""
    path = os.path.realpath(path)
    controllers = read_file(f"{path}/cgroup.controllers")
    if controllers is None:
        if os.path.isdir(f"{path}/memory") or os.path.isdir(f"{path}/unified"):
            raise MemqosError(
                f"{path} is cgroup v1, and Memory QoS needs cgroup v2.",
                "Boot the node with systemd.unified_cgroup_hierarchy=1.",
            )
        raise MemqosError(
            f"No cgroup v2 file system is mounted at {path}.",
            "Mount it there; in a container, mount the host's /sys/fs/cgroup.",
        )
    if b"memory" not in controllers.split():
        raise MemqosError(
            f"The cgroup v2 tree at {path} has no memory controller.",
            "Boot the node with cgroup_enable=memory and without cgroup_disable=memory, "
            "and unmount any cgroup v1 memory hierarchy.",
        )
    return Mount(path, "memory_recursiveprot" in _mount_options(path))


def _mount_options(path: str) -> list[str]:
    mounts = map(str.split, os.fsdecode(read_file(_MOUNT_TABLE) or b"").splitlines())
    options = {fields[1]: fields[3] for fields in mounts if fields[2:3] == ["cgroup2"]}
    return options.get(path, "").split(",")


def read_file(path: str, dir_fd: int | None = None) -> bytes | None:
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=dir_fd)
        try:
            data = b""
            while chunk := os.read(fd, _CHUNK):
                data += chunk
            return data
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno in ABSENT:
            return None
        raise unreadable(path, error) from error


def unreadable(path: str, error: OSError) -> MemqosError:
    remedy = "Run memqos as root." if isinstance(error, PermissionError) else ""
    return MemqosError(f"Cannot read {path}: {error.strerror}.", remedy)


def parse_value(data: bytes | None) -> int | str | None:
    """A number, or "max" for no limit."""
    word = (data or b"").strip()
    if word.isdigit():
        return int(word)
    return "max" if word == b"max" else None


def read_value(mount: Mount, path: str, file: str) -> int | str | None:
    """A setting that may be "max"."""
    return parse_value(read_file(f"{mount.path}{path}/{file}"))


def read_int(mount: Mount, path: str, file: str) -> int | None:
    """A file that always holds a number, such as memory.current."""
    value = read_value(mount, path, file)
    return value if isinstance(value, int) else None


def read_keyed(mount: Mount, path: str, file: str) -> dict[str, int] | None:
    """A file of "name number" lines, such as memory.stat."""
    data = read_file(f"{mount.path}{path}/{file}")
    if data is None:
        return None
    words = data.decode().split()
    return dict(zip(words[::2], map(int, words[1::2]), strict=False))


def read_pressure(mount: Mount, path: str) -> tuple[float, float] | None:
    """Seconds so far in which some, and all, of the cgroup's tasks were stalled on memory."""
    lines = (read_file(f"{mount.path}{path}/memory.pressure") or b"").splitlines()
    if len(lines) != 2:
        return None
    some, full = (int(line.rpartition(b"total=")[2]) / 1e6 for line in lines)
    return some, full


def read_pids(mount: Mount, path: str) -> list[int] | None:
    """The cgroup's own processes, less those of other PID namespaces, which are listed as 0."""
    data = read_file(f"{mount.path}{path}/cgroup.procs")
    return None if data is None else [pid for pid in map(int, data.split()) if pid]
