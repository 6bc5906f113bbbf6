"""The BPF source and the objects built from it, as installed or in a checkout."""

import platform
import zlib
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
BPF_DIR = _PACKAGE / "bpf" if (_PACKAGE / "bpf").is_dir() else _PACKAGE.parents[1] / "bpf"
MAIN_SOURCE = BPF_DIR / "memqos.bpf.c"
ARCH = {"x86_64": "x86", "aarch64": "arm64"}.get(platform.machine())
PREBUILT_OBJECT = BPF_DIR / f"memqos.{ARCH}.bpf.o"


@cache
def build_id() -> str:
    """Changes with anything that decides what is loaded."""
    checksum = 0
    for path in sorted([*BPF_DIR.glob("*.[ch]"), *Path(__file__).parent.glob("*.py")]):
        checksum = zlib.crc32(path.read_bytes(), checksum)
    return f"{checksum:08x}"
