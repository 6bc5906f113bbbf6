"""Compiles the programs on the node with bcc, against BTF instead of kernel headers."""

import ctypes
import json
import logging
import os
import re
import subprocess
import tempfile
from ctypes import c_int, c_size_t, c_uint32, c_void_p
from pathlib import Path

from memqos.errors import MemqosError
from memqos.tracing.btf import Btf
from memqos.tracing.hooks import Hook, Probes
from memqos.tracing.libbpf import checked, library
from memqos.tracing.sources import ARCH, BPF_DIR, MAIN_SOURCE

log = logging.getLogger(__name__)

SYSTEM_PYTHON = "/usr/bin/python3"
# The programs take field addresses of null pointers, which makes the read give 0.
KEEP_NULL_CHECKS = "-fno-delete-null-pointer-checks"
_KPROBE, _RAW_TRACEPOINT, _TRACING = 2, 17, 26
_FENTRY, _FEXIT = 24, 25
_INSTRUCTION_SIZE = 8
_LOG_SIZE = 2**22

_STRUCT = re.compile(r"^struct (\w+) \{\n(.*?)^\};", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"^\t(.*?(\w+)(?:\[\d+\])?);$", re.MULTILINE)

# bcc's own prologue includes these, and needs next to nothing from them.
_STUB_HEADERS = (
    "include/linux/compiler.h",
    "include/linux/compiler_types.h",
    "include/linux/log2.h",
    "include/linux/version.h",
    "include/linux/types.h",
    "include/linux/bpf_common.h",
    "include/uapi/linux/if_packet.h",
    "include/uapi/linux/bpf.h",
    "include/asm/page.h",
)
_PROLOGUE = """
#define CONFIG_BPF_SYSCALL 1
#define LINUX_VERSION_CODE KERNEL_VERSION(5, 10, 0)
#define KERNEL_VERSION(a, b, c) ((a) << 16 | (b) << 8 | (c))
#define NULL ((void *)0)
#define true 1
#define false 0
#define __always_inline inline __attribute__((always_inline))
typedef _Bool bool;
typedef unsigned long size_t, uintptr_t;
typedef unsigned short __be16, __sum16;
typedef unsigned int __be32, __wsum;
typedef unsigned long long __be64;
#define __aligned_u64 __u64 __attribute__((aligned(8)))
""" + "".join(
    f"typedef unsigned {name} __u{bits}, u{bits}; typedef signed {name} __s{bits}, s{bits};\n"
    for name, bits in (("char", 8), ("short", 16), ("int", 32), ("long long", 64))
)


class _LoadOptions(ctypes.Structure):
    """The start of struct bpf_prog_load_opts."""

    _fields_ = (
        ("sz", c_size_t),
        ("attempts", c_int),
        ("expected_attach_type", c_uint32),
        ("unused", c_uint32 * 4),
        ("attach_btf_id", c_uint32),
        ("unused_too", c_uint32 * 14),
        ("log_size", c_uint32),
        ("log_buf", c_void_p),
    )


def place_fields(declarations: str, btf: Btf) -> str:
    """Rewrite bpf/types.h so that each field lies where this kernel has it."""

    def place_struct(struct: re.Match[str]) -> str:
        members = btf.members(struct[1])
        fields = "".join(
            f"\tstruct {{ char before_{name}[{members[name].offset}]; {declaration}; }};\n"
            for declaration, name in _FIELD.findall(struct[2])
        )
        return f"struct {struct[1]} {{ union {{\n{fields}}}; }};"

    return _STRUCT.sub(place_struct, declarations)


def load(btf: Btf, maps: dict[str, int], hooks: list[Hook], probes: Probes) -> dict[Hook, int]:
    compiled = _compile(btf, maps, [hook.program(probes) for hook in hooks], probes)
    return {
        hook: _load_program(btf, hook, probes, bytes.fromhex(compiled[hook.program(probes)]))
        for hook in hooks
    }


def _compile(btf: Btf, maps: dict[str, int], programs: list[str], probes: Probes) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        files = {path.name: path.read_text() for path in BPF_DIR.glob("*.h")}
        files["types.h"] = place_fields(files["types.h"], btf)
        files |= dict.fromkeys(_STUB_HEADERS, "") | {"include/linux/kconfig.h": _PROLOGUE}
        for name, content in files.items():
            path = Path(scratch, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(content)

        defines = ["WITH_BCC", f"WITH_{probes.upper()}", f"TARGET_{ARCH}"]
        defines += [f"FD_{name}={fd}" for name, fd in maps.items()]
        request = {
            "source": MAIN_SOURCE.read_text(),
            "flags": [KEEP_NULL_CHECKS, f"-I{scratch}", *(f"-D{define}" for define in defines)],
            "programs": programs,
        }
        compiler = subprocess.run(
            [SYSTEM_PYTHON, "-I", Path(__file__).with_name("bcc_compile.py")],
            input=json.dumps(request),
            capture_output=True,
            text=True,
            env=os.environ | {"BCC_KERNEL_SOURCE": scratch},
        )
    if "No module named 'bcc'" in compiler.stderr:
        raise MemqosError(
            "bcc is not installed.",
            "Install the distribution's package (apt install python3-bpfcc), not PyPI's `bcc`.",
        )
    if compiler.returncode:
        raise MemqosError(f"bcc could not compile the BPF programs:\n{compiler.stderr[-4000:]}")
    instructions: dict[str, str] = json.loads(compiler.stdout)
    return instructions


def _load_program(btf: Btf, hook: Hook, probes: Probes, instructions: bytes) -> int:
    verdict = ctypes.create_string_buffer(_LOG_SIZE)  # libbpf fills it only after a failure
    options = _LoadOptions(
        sz=ctypes.sizeof(_LoadOptions), log_size=_LOG_SIZE, log_buf=ctypes.addressof(verdict)
    )
    if hook.moment == "tracepoint":
        kind = _RAW_TRACEPOINT
    elif probes == "kprobe":
        kind = _KPROBE
    else:
        kind = _TRACING
        options.expected_attach_type = _FENTRY if hook.moment == "entry" else _FEXIT
        options.attach_btf_id = btf.function_id(hook.target)
    fd = library().bpf_prog_load(
        kind,
        hook.handler.encode(),
        b"Dual MIT/GPL",
        instructions,
        len(instructions) // _INSTRUCTION_SIZE,
        ctypes.byref(options),
    )
    if fd < 0 and verdict.value:
        log.warning("The verifier said: %s", verdict.value[-2000:].decode())
    return checked(fd, f"load the BPF program {hook.handler}")
