"""The few libbpf calls that memqos makes. Both loaders need the library; bcc depends on it."""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from memqos.errors import MemqosError

_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "bpf_map_create": (c_int, c_int, c_char_p, c_uint32, c_uint32, c_uint32, c_void_p),
    "bpf_map_delete_elem": (c_int, c_int, c_void_p),
    "bpf_map_get_next_key": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_lookup_and_delete_batch": (c_int, c_int, *[c_void_p] * 6),
    "bpf_map_lookup_elem": (c_int, c_int, c_void_p, c_void_p),
    "bpf_map_update_elem": (c_int, c_int, c_void_p, c_void_p, c_uint64),
    "bpf_obj_get": (c_int, c_char_p),
    "bpf_obj_get_info_by_fd": (c_int, c_int, c_void_p, c_void_p),
    "bpf_obj_pin": (c_int, c_int, c_char_p),
    "bpf_prog_load": (c_int, c_int, c_char_p, c_char_p, c_char_p, c_size_t, c_void_p),
    "bpf_raw_tracepoint_open": (c_int, c_char_p, c_int),
    "bpf_object__open_file": (c_void_p, c_char_p, c_void_p),
    "bpf_object__close": (None, c_void_p),
    "bpf_object__find_map_by_name": (c_void_p, c_void_p, c_char_p),
    "bpf_object__load": (c_int, c_void_p),
    "bpf_object__next_program": (c_void_p, c_void_p, c_void_p),
    "bpf_map__reuse_fd": (c_int, c_void_p, c_int),
    "bpf_program__fd": (c_int, c_void_p),
    "bpf_program__name": (c_char_p, c_void_p),
    "bpf_program__set_attach_target": (c_int, c_void_p, c_int, c_char_p),
    "bpf_program__set_autoload": (c_int, c_void_p, c_bool),
    "btf__find_by_name_kind": (c_int, c_void_p, c_char_p, c_uint32),
    "btf__name_by_offset": (c_char_p, c_void_p, c_uint32),
    "btf__parse": (c_void_p, c_char_p, c_void_p),
    "btf__resolve_size": (ctypes.c_int64, c_void_p, c_uint32),
    "btf__resolve_type": (c_int, c_void_p, c_uint32),
    "btf__type_by_id": (c_void_p, c_void_p, c_uint32),
}


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL("libbpf.so.1", use_errno=True)
    except OSError as error:
        raise MemqosError(
            "libbpf 1.0 or later is not installed.", "Install it: apt install libbpf1"
        ) from error
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


def checked(result: int, action: str) -> int:
    """Turn libbpf's negative error number into an OSError."""
    if result < 0:
        raise OSError(-result, f"cannot {action}: {os.strerror(-result)}")
    return result
