"""The daemon's side of the pins. It loads nothing."""

import ctypes
import mmap
import time
from collections.abc import Iterator
from typing import NamedTuple

from memqos.tracing import records
from memqos.tracing.maps import SHAPES, Map
from memqos.tracing.pins import Attachment
from memqos.tracing.ring import Ring

_UNLIMITED_PAGES = (2**63 - 1) // mmap.PAGESIZE


class Change(NamedTuple):
    kind: int
    at: float
    cgroup: int
    pid: int
    process: str
    path: str = ""
    file: str = ""
    before: int | str = 0
    after: int | str = 0


def wall_time(nanoseconds: int) -> float:
    return time.time() - time.monotonic() + nanoseconds / 1e9


def page_bytes(pages: int) -> int | str:
    return "max" if pages >= _UNLIMITED_PAGES else pages * mmap.PAGESIZE


class Tracer:
    def __init__(self, attachment: Attachment) -> None:
        self.attachment = attachment
        self.kills, self.changes = (
            Ring(Map.open(name).fd, SHAPES[name].entries) for name in ("kills", "changes")
        )
        self._status = Map.open("status")
        self._cgroups = Map.open("cgroups")
        self._epoch = Map.open("epoch")
        self._tallies = (Map.open("tallies_even"), Map.open("tallies_odd"))
        self._filling: int = self._epoch.read_only_value(ctypes.c_uint32).value
        # What an earlier daemon published stays in force until this one knows better.
        self.published: dict[int, bytes] = dict.fromkeys(self._cgroups.ids(), b"")
        self.unpublishable = 0

    def take_tallies(self) -> list[tuple[records.TallyKey, records.Tally]]:
        """Empty the map that was closed by the last call, and close the other.

        A program that chose a map just before it was closed has long finished by the next call.
        """
        closed = 1 - self._filling
        tallies = list(self._tallies[closed].take_tallies())
        self._epoch.write_only_value(bytes(ctypes.c_uint32(closed)))
        self._filling = closed
        return tallies

    def take_changes(self) -> Iterator[Change]:
        for data, position in self.changes.unseen():
            self.changes.consume(position)
            raw = records.Change.from_buffer_copy(data)
            process = records.text(raw.writer.comm)
            change = Change(raw.kind, wall_time(raw.time), raw.cgroup, raw.writer.pid, process)
            if raw.kind == records.ChangeKind.BORN:
                path = records.Birth.from_buffer_copy(data).path
                change = change._replace(path=records.text(path))
            elif raw.kind == records.ChangeKind.WRITTEN:
                change = change._replace(
                    file=records.MEMORY_FILES[raw.file],
                    before=page_bytes(raw.before),
                    after=page_bytes(raw.after),
                )
            yield change

    def unseen_kills(self) -> Iterator[tuple[records.Kill, int]]:
        """A record from an older build is shorter, and reads as zero where it ends."""
        for data, position in self.kills.unseen():
            padded = data.ljust(ctypes.sizeof(records.Kill), b"\0")
            yield records.Kill.from_buffer_copy(padded), position

    def losses(self) -> dict[str, int]:
        status = self._status.read_only_value(records.Status)
        return {
            "kills": status.lost_kills,
            "changes": status.lost_changes,
            "tallies": status.lost_tallies,
            "passes": status.lost_passes,
            "floors": self.unpublishable,
        }

    def publish(self, cgroup: int, lines: records.Lines) -> None:
        value = bytes(lines)
        if self.published.get(cgroup) != value:
            try:
                self._cgroups.update(bytes(ctypes.c_uint64(cgroup)), value)
                self.published[cgroup] = value
            except OSError:
                self.unpublishable += 1

    def withdraw(self, cgroup: int) -> None:
        if self.published.pop(cgroup, None) is not None:
            self._cgroups.discard(bytes(ctypes.c_uint64(cgroup)))
