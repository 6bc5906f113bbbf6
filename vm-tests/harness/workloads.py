"""Scripts that use memory, for `run`, `spawn` or a container's command. They need only busybox.

Files are sparse, so reading one fills the page cache without touching a disk. A file is new
unless `name` is given. Clearing a node removes them all, and their cache with them.
"""

import uuid

DIRECTORY = "/var/tmp/workloads"
IDLE = "busybox sleep 2147483647"
# One task, in small steps: before v5.18, memory.high throttles only between system calls.
GROW_FOR_EVER = "exec busybox tail /dev/zero"


def _sparse_file(mib: int, name: str | None) -> tuple[str, str]:
    path = f"{DIRECTORY}/{name or uuid.uuid4().hex}"
    create = f"busybox mkdir -p {DIRECTORY} && busybox truncate -s {mib}M {path}"
    return create, f"busybox dd if={path} of=/dev/null bs=128k 2>/dev/null"


def fill_cache(mib: int, name: str | None = None, passes: int = 1) -> str:
    """Read a file, then end. A second pass makes its pages active."""
    create, read = _sparse_file(mib, name)
    return " && ".join([create, *[read] * passes])


def loop_over_file(mib: int, name: str | None = None) -> str:
    """Read a file again and again, for ever."""
    create, read = _sparse_file(mib, name)
    return f"{create} && while :; do {read}; done"


def hold_anonymous(mib: int) -> str:
    """Keep anonymous memory for ever: dd fills its buffer, then blocks on a pipe."""
    return f"busybox dd if=/dev/zero bs={mib}M count=1 2>/dev/null | {IDLE}"


def touch_anonymous(mib: int) -> str:
    """Use anonymous memory once, then end. Past a limit, the OOM killer ends it."""
    return f"busybox dd if=/dev/zero of=/dev/null bs={mib}M count=1 2>/dev/null"
