"""The record of every change, written before the change is made."""

import fcntl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, structs

from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.errors import MemqosError
from memqos.kernel import boot_id
from memqos.linefile import LineFile
from memqos.policy.corrections import Correction, Reason
from memqos.policy.promise import Values

FORMAT = 1
COMPACT_AT = 2**20

Key = tuple[int, str]  # A cgroup's id and a file.


class Entry(Struct, frozen=True, kw_only=True):
    """Each carries what undoing needs, so the last for a file is the only one that counts."""

    time: float
    boot: str
    cgroup_id: int
    cgroup: str
    file: str
    old: int | str
    new: int | str
    reason: str
    original: int | str  # Before memqos's first change since anyone else's.
    original_property: int | str | None = None  # Set if memqos has changed systemd's property.
    closed: bool = False  # Nothing is left to undo.

    @property
    def key(self) -> Key:
        return self.cgroup_id, self.file

    def left(self, value: int | str | None) -> bool:
        """Whether memqos can have left this value. It may have died before its last write."""
        return value in (self.new, self.old)


class Journal:
    def __init__(self, state_dir: str) -> None:
        self._folder = Path(state_dir)
        self._file = LineFile(self._folder / "journal.jsonl", "journal", FORMAT, Entry)
        self._seen: tuple[int, int] | None = (0, 0)
        self._compacted_size = 0
        self.entries: dict[Key, Entry] = {}

    def reload(self) -> bool:
        """Take in what another process wrote. False if there is nothing new."""
        signature = self._signature()
        if signature == self._seen:
            return False
        self.entries = {}
        for entry in self._file.read():
            self._take(entry)
        self._seen = signature
        return True

    @contextmanager
    def locked(self, wait: bool) -> Iterator[bool]:
        """The right to write to cgroups, if it can be had."""
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self._folder / "write.lock").open("a")
        except OSError as error:
            raise self._unwritable(error) from error
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            except BlockingIOError:
                yield False
            else:
                yield True

    def record(self, correction: Correction, old_property: int | str | None) -> None:
        """`old_property` is what systemd holds, if that is about to change."""
        last = self.entries.get((correction.cgroup_id, correction.file))
        ours = last is not None and last.left(correction.old)
        original_property = last.original_property if last else None
        if old_property is not None and not (
            last and original_property is not None and last.left(old_property)
        ):
            original_property = old_property
        self._append(
            Entry(
                time=time.time(),
                boot=boot_id(),
                cgroup_id=correction.cgroup_id,
                cgroup=correction.cgroup,
                file=correction.file,
                old=correction.old,
                new=correction.new,
                reason=correction.reason,
                original=last.original if last and ours else correction.old,
                original_property=original_property,
            )
        )

    def close(self, key: Key) -> None:
        entry = self.entries[key]
        self._append(structs.replace(entry, time=time.time(), reason=Reason.UNDO, closed=True))

    def compact(self, cgroups: Mapping[str, Cgroup]) -> None:
        """Keep only what can still be undone, once the file has grown."""
        if self._file.size() < max(COMPACT_AT, 2 * self._compacted_size):
            return
        self.entries = {entry.key: entry for entry in self.standing(cgroups)}
        try:
            self._file.rewrite(self.entries.values())
        except OSError as error:
            raise self._unwritable(error) from error
        self._seen, self._compacted_size = self._signature(), self._file.size()

    def standing(self, cgroups: Mapping[str, Cgroup]) -> list[Entry]:
        """Those whose cgroup is still there."""
        return [
            entry
            for entry in self.entries.values()
            if (cgroup := cgroups.get(entry.cgroup)) and cgroup.id == entry.cgroup_id
        ]

    def values(self, cgroups: Mapping[str, Cgroup]) -> dict[str, Values]:
        corrected: dict[str, Values] = {}
        for entry in self.standing(cgroups):
            corrected.setdefault(entry.cgroup, {})[entry.file] = entry.new
        return corrected

    def _append(self, entry: Entry) -> None:
        try:
            self._file.append(entry, durable=True)
        except OSError as error:
            raise self._unwritable(error) from error
        self._take(entry)
        self._seen = self._signature()

    def _take(self, entry: Entry) -> None:
        if entry.closed:
            self.entries.pop(entry.key, None)
        elif entry.boot == boot_id():  # Cgroup ids start again at each boot.
            self.entries[entry.key] = entry

    def _signature(self) -> tuple[int, int] | None:
        try:
            status = self._file.path.stat()
        except FileNotFoundError:
            return 0, 0
        except OSError:
            return None  # Reading will say why.
        return status.st_ino, status.st_size

    def _unwritable(self, error: OSError) -> MemqosError:
        return MemqosError(
            f"Nothing is changed without a journal, and {self._folder} cannot be written: "
            f"{error.strerror or error}.",
            "Run memqos as root, and make room there.",
        )


def corrected_values(config: Config, cgroups: Mapping[str, Cgroup]) -> dict[str, Values]:
    journal = Journal(config.state_dir)
    journal.reload()
    return journal.values(cgroups)
