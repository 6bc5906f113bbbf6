"""Attaches a program to a kprobe in a form that can be pinned."""

import ctypes
import fcntl
import os
from pathlib import Path

from memqos.tracing.hooks import Hook
from memqos.tracing.maps import PERF_EVENT_ARRAY, Map, Shape
from memqos.tracing.sources import ARCH

_PMU_TYPE = Path("/sys/bus/event_source/devices/kprobe/type")
_PERF_EVENT_OPEN = 241 if ARCH == "arm64" else 298
_SET_BPF = 0x40042408
_PRESERVE_ELEMS = 1 << 11


def attach_kprobe(hook: Hook, program: int) -> int:
    """A descriptor that keeps the probe in place for as long as it is open or pinned.

    Links to kprobes came only in v5.15. A perf event array holds its events just as well, and
    keeps them after its creator exits since "bpf: Introduce BPF_F_PRESERVE_ELEMS" (in v5.10).
    """
    name = ctypes.create_string_buffer(hook.target.encode())
    attributes = (ctypes.c_uint64 * 9)()  # struct perf_event_attr, up to config2
    attributes[0] = int(_PMU_TYPE.read_text()) | ctypes.sizeof(attributes) << 32
    attributes[1] = hook.moment == "exit"
    attributes[7] = ctypes.addressof(name)
    # An event on one CPU is enough: the program runs on all of them.
    event = ctypes.CDLL(None, use_errno=True).syscall(_PERF_EVENT_OPEN, attributes, -1, 0, -1, 0)
    if event < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"cannot set a kprobe on {hook.target}: {os.strerror(code)}")
    try:
        fcntl.ioctl(event, _SET_BPF, program)
        holder = Map.create("kprobe", Shape(PERF_EVENT_ARRAY, 4, 4, 1), _PRESERVE_ELEMS)
        holder.write_only_value(bytes(ctypes.c_uint32(event)))
        return holder.fd
    finally:
        os.close(event)
