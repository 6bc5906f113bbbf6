"""The BPF maps: their shapes, their pins, and access to them."""

import ctypes
import errno
import os
from collections.abc import Iterator
from ctypes import byref, c_uint32, c_uint64, sizeof
from pathlib import Path
from typing import NamedTuple, TypeVar

from memqos.tracing import records
from memqos.tracing.libbpf import checked, library

PIN_ROOT = Path("/sys/fs/bpf/memqos")
HASH, ARRAY, PERF_EVENT_ARRAY, LRU_HASH, RING = 1, 2, 4, 9, 27
TASK_STATE_SIZE = 120
PENDING_KILL_SIZE = sizeof(records.Kill) + 24
_BATCH = 256

Record = TypeVar("Record", ctypes.c_uint32, records.Status)


class Shape(NamedTuple):
    kind: int
    key_size: int
    value_size: int
    entries: int


_TALLIES = Shape(HASH, sizeof(records.TallyKey), sizeof(records.Tally), 4096)
# An upgrade keeps a pinned map whose shape is unchanged. If its meaning changes, rename it.
SHAPES = {
    "layout": Shape(ARRAY, 4, sizeof(records.Layout), 1),
    "status": Shape(ARRAY, 4, sizeof(records.Status), 1),
    "epoch": Shape(ARRAY, 4, 4, 1),
    "cgroups": Shape(HASH, 8, sizeof(records.Lines), 8192),
    # Each CPU holds up to 128 free entries back from the others.
    "tasks": Shape(LRU_HASH, 4, TASK_STATE_SIZE, 2048 + 128 * (os.cpu_count() or 1)),
    "tallies_even": _TALLIES,
    "tallies_odd": _TALLIES,
    "pending_kill": Shape(ARRAY, 4, PENDING_KILL_SIZE, 1),
    "kills": Shape(RING, 0, 0, 2**20),
    "changes": Shape(RING, 0, 0, 2**18),
}


def pin(fd: int, path: Path) -> None:
    checked(library().bpf_obj_pin(fd, bytes(path)), f"pin {path}")


class Map:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._libbpf = library()

    @classmethod
    def create(cls, name: str, shape: Shape, flags: int = 0) -> "Map":
        # struct bpf_map_create_opts: its size in two words, three BTF ids, inner map, flags.
        options = (c_uint32 * 8)(32, 0, 0, 0, 0, 0, 0, flags)
        fd = library().bpf_map_create(shape.kind, name.encode(), *shape[1:], options)
        return cls(checked(fd, f"create the BPF map {name}"))

    @classmethod
    def open(cls, name: str) -> "Map":
        path = PIN_ROOT / name
        return cls(checked(library().bpf_obj_get(bytes(path)), f"open {path}"))

    @classmethod
    def provide(cls, name: str) -> "Map":
        """The pinned map, with what it holds, if it still fits; otherwise a new one, pinned."""
        path = PIN_ROOT / name
        if path.exists():
            pinned = cls.open(name)
            if pinned.shape() == SHAPES[name]:
                return pinned
            os.close(pinned.fd)
            path.unlink()
        created = cls.create(name, SHAPES[name])
        pin(created.fd, path)
        return created

    def shape(self) -> Shape:
        info = (c_uint32 * 5)()  # the start of struct bpf_map_info
        size = c_uint32(sizeof(info))
        checked(self._libbpf.bpf_obj_get_info_by_fd(self.fd, info, byref(size)), "inspect a map")
        return Shape(info[0], info[2], info[3], info[4])

    def read_only_value(self, record: type[Record]) -> Record:
        value = record()
        found = self._libbpf.bpf_map_lookup_elem(self.fd, byref(c_uint32(0)), byref(value))
        checked(found, "read a BPF map")
        return value

    def write_only_value(self, value: bytes) -> None:
        self.update(bytes(4), value)

    def update(self, key: bytes, value: bytes) -> None:
        checked(self._libbpf.bpf_map_update_elem(self.fd, key, value, 0), "write to a BPF map")

    def discard(self, key: bytes) -> None:
        self._libbpf.bpf_map_delete_elem(self.fd, key)

    def ids(self) -> Iterator[int]:
        key = None
        following = c_uint64()
        while self._libbpf.bpf_map_get_next_key(self.fd, key, byref(following)) == 0:
            yield following.value
            key = bytes(following)

    def take_tallies(self) -> Iterator[tuple[records.TallyKey, records.Tally]]:
        """Empty a tally map that the programs have stopped filling."""
        position, resume = c_uint32(), None
        while True:
            keys, values = (records.TallyKey * _BATCH)(), (records.Tally * _BATCH)()
            count = c_uint32(_BATCH)
            result = self._libbpf.bpf_map_lookup_and_delete_batch(
                self.fd, resume, byref(position), keys, values, byref(count), None
            )
            if result != -errno.ENOENT:
                checked(result, "empty a BPF map")
            yield from zip(keys[: count.value], values[: count.value], strict=True)
            if result:
                return
            resume = byref(position)
