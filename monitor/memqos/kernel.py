"""What can be learnt about the running kernel without BPF."""

import mmap
import os
from functools import cache
from pathlib import Path

from memqos.cgroups.files import Mount, read_file
from memqos.node import Kernel

KERNEL_BTF = Path("/sys/kernel/btf/vmlinux")
_MGLRU_SWITCH = "/sys/kernel/mm/lru_gen/enabled"


def probe_kernel(mount: Mount) -> Kernel:
    mglru = bool(int(read_file(_MGLRU_SWITCH) or b"0", 16) & 1)
    return Kernel(
        os.uname().release, mglru, mglru and _has_stale_protection(), mount.recursive_protection
    )


@cache
def _has_stale_protection() -> bool:
    """Whether MGLRU has its machine-wide path (v6.3) without the fix for it.

    Linux commit 15da1e4978dd, which stable kernels took too, added a function to compute
    protection on that path.
    """
    found = _btf_names(b"lru_gen_online_memcg", b"mem_cgroup_calculate_protection_path")
    return found == {b"lru_gen_online_memcg"}


def _btf_names(*names: bytes) -> set[bytes]:
    """Search in pieces: the file is some 5 MiB, which the daemon should never hold."""
    found, tail = set(), b""
    if not KERNEL_BTF.exists():
        return set()
    with KERNEL_BTF.open("rb") as btf:
        while piece := btf.read(16 * mmap.PAGESIZE):
            window = tail + piece
            found |= {name for name in names if b"\0" + name + b"\0" in window}
            tail = window[-128:]
    return found


@cache
def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
