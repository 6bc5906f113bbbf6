"""The layouts of bpf/records.h. A test compares them with the compiled object."""

from ctypes import Structure, c_char, c_int32, c_int64, c_uint8, c_uint32, c_uint64
from enum import IntEnum, IntFlag

MAX_PROCESSES = 16
MEMORY_FILES = ("memory.min", "memory.low", "memory.high", "memory.max")


class Role(IntEnum):
    NONE = 0
    TIER = 1
    POD = 2
    CONTAINER = 3
    INNER = 4


class Promise(IntEnum):
    UNKNOWN = 0
    NONE = 1
    SOFT = 2
    HARD = 3


class TallyKind(IntEnum):
    RECLAIM = 0
    STALL = 1
    HIGH_RECLAIM = 2
    HIGH_SLEEP = 3


class Cause(IntEnum):
    NONE = 0
    LIMIT = 1
    HIGH = 2
    KSWAPD = 3
    DIRECT = 4
    PROACTIVE = 5


class Side(IntEnum):
    UNKNOWN = 0
    ABOVE_REQUEST = 1
    UNDER_REQUEST = 2
    UNDER_SOFT = 3
    UNDER_HARD = 4


class Circumstance(IntFlag):
    ON_MGLRU = 1
    ON_LOW_RETRY = 2
    JUST_REPAIRED = 4


class ChangeKind(IntEnum):
    BORN = 0
    REMOVED = 1
    WRITTEN = 2


def _each(field_type: type, names: str) -> list[tuple[str, type]]:
    return [(name, field_type) for name in names.split()]


class Lines(Structure):
    _fields_ = _each(c_uint64, "request floor") + _each(c_uint32, "role promise")


class TallyKey(Structure):
    _fields_ = (
        *_each(c_uint64, "cgroup limiter short_cgroup actor"),
        *_each(c_uint8, "kind cause side circumstances"),
        ("padding", c_uint32),
    )


class Tally(Structure):
    _fields_ = _each(c_uint64, "pages nanoseconds")


class Process(Structure):
    _fields_ = (("pid", c_uint32), ("comm", c_char * 16))


class Change(Structure):
    _fields_ = (
        *_each(c_uint64, "time cgroup"),
        ("kind", c_uint32),
        ("writer", Process),
        *_each(c_uint64, "file before after"),
    )


class Birth(Structure):
    _fields_ = (("change", Change), ("path", c_char * 384))


class Whereabouts(Structure):
    _fields_ = (
        ("cgroup", c_uint64),
        *_each(c_uint32, "level role"),
        *_each(c_char * 160, "parent_name name"),
    )


class Footprint(Structure):
    _fields_ = _each(c_uint64, "usage limit children_min") + _each(c_int64, "anon file shmem")


class Kill(Structure):
    _fields_ = (
        *_each(c_uint64, "sequence time limiter"),
        *_each(c_uint32, "limiter_level process_count"),
        ("victim_pages", c_int64),
        ("victim_score_adj", c_int32),
        *_each(c_uint8, "whole_group leaves_main_process stats_flushed padding"),
        *_each(Footprint, "at_limiter at_victim"),
        *_each(Whereabouts, "victim trigger"),
        ("trigger_process", Process),
        ("processes", Process * MAX_PROCESSES),
    )


class Status(Structure):
    _fields_ = _each(
        c_uint64, "kill_sequence lost_kills lost_changes lost_tallies lost_passes repaired_at"
    )


class Layout(Structure):
    _fields_ = _each(
        c_uint32,
        "memory_subsys kernfs_parent lruvec_in_node mglru_enabled proactive_byte proactive_mask "
        "low_retry_byte low_retry_mask stats stats_indirect stats_batched stat_anon stat_file "
        "stat_shmem overshoot_pages",
    )


def text(raw: bytes) -> str:
    """A name from the kernel, which a pod may have filled with any bytes."""
    return raw.decode(errors="backslashreplace")
