"""Carries out one correction. Every write that memqos makes to a cgroup is in this file."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from msgspec import Struct

from memqos.cgroups.files import ABSENT, Mount, parse_value, read_file
from memqos.cgroups.layout import Role, is_systemd, locate, unit_name
from memqos.cgroups.tree import SETTINGS
from memqos.cgroups.units import Systemd
from memqos.enforce.journal import Journal
from memqos.errors import MemqosError
from memqos.policy.corrections import WRITABLE_FILES, Correction, side_effects


class Result(StrEnum):
    APPLIED = "applied"
    # The file is right, but systemd's property could not be set safely, so it may not last.
    FILE_ONLY = "file_only"
    SKIPPED = "skipped"  # The cgroup has gone or changed since the plan was made.
    FAILED = "failed"
    ABANDONED = "abandoned"  # Someone keeps changing it back.


class Outcome(Struct, frozen=True):
    correction: Correction
    result: Result
    note: str = ""

    @property
    def took_effect(self) -> bool:
        return self.result in (Result.APPLIED, Result.FILE_ONLY)


class _ChangedError(Exception):
    """The ground has moved since the plan was made."""


class Writer:
    def __init__(self, mount: Mount, journal: Journal) -> None:
        self._mount, self._journal = mount, journal
        self._systemd: Systemd | None = None

    def apply(self, correction: Correction, kubepods: str) -> Outcome:
        """Under the systemd driver this sets the unit's property too, or systemd would undo it."""
        return self._attempt(correction, kubepods, correction.new)

    def restore(self, correction: Correction, kubepods: str, stored: int | str | None) -> Outcome:
        """`stored` is the property to put back, if memqos changed it."""
        return self._attempt(correction, kubepods, stored)

    def _attempt(self, correction: Correction, kubepods: str, stored: int | str | None) -> Outcome:
        _check_bounds(correction, kubepods)
        has_unit = is_systemd(kubepods) and stored is not None
        try:
            with self._open(correction) as folder:
                unit = unit_name(correction.cgroup) if has_unit else None
                return self._apply(correction, folder, unit, stored or 0)
        except _ChangedError as change:
            return Outcome(correction, Result.SKIPPED, str(change))
        except OSError as error:
            if error.errno in ABSENT:
                return Outcome(correction, Result.SKIPPED, "The cgroup has gone.")
            return Outcome(correction, Result.FAILED, f"The write failed: {error.strerror}.")
        except MemqosError as error:
            return Outcome(correction, Result.FAILED, str(error))

    @contextmanager
    def _open(self, correction: Correction) -> Iterator[int]:
        """Files are opened through this descriptor, which a recreated cgroup cannot inherit."""
        path = self._mount.path + correction.cgroup
        folder = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(folder).st_ino != correction.cgroup_id:
                raise _ChangedError("The cgroup has been replaced.")
            yield folder
        finally:
            os.close(folder)

    def _apply(
        self, correction: Correction, folder: int, unit: str | None, stored: int | str
    ) -> Outcome:
        file = correction.file
        held = self._properties(unit) if unit and not correction.hazard else {}
        # After the bus, which can be slow: runtimes set a property first and then the file.
        values = {name: parse_value(read_file(name, folder)) for name in SETTINGS}
        if values[file] != correction.old:
            raise _ChangedError("The file has changed.")

        obstacle = ""
        sets_property = unit is not None and (held is None or held.get(file) != stored)
        if sets_property:
            obstacle = correction.hazard or _obstacle(held, values, file)
        if obstacle and correction.old == correction.new:
            return Outcome(correction, Result.SKIPPED, obstacle)

        if unit and held and sets_property and not obstacle:
            assert self._systemd
            self._journal.record(correction, held[file])
            self._systemd.set_runtime_properties(unit, {file: stored})
            # systemd writes from its loop, and an answer means that it has come round.
            self._properties(unit)
        else:
            self._journal.record(correction, None)
        _write(folder, file, correction.new)

        written = parse_value(read_file(file, folder))
        if written is None:
            raise _ChangedError("The cgroup has gone.")
        if written != correction.new:
            return Outcome(correction, Result.FAILED, f"It reads back as {written}.")
        return Outcome(correction, Result.FILE_ONLY if obstacle else Result.APPLIED, obstacle)

    def _properties(self, unit: str) -> dict[str, int | str] | None:
        self._systemd = self._systemd or Systemd.connect()
        return self._systemd.memory_properties([unit]).get(unit) if self._systemd else None


def _check_bounds(correction: Correction, kubepods: str) -> None:
    """No plan asks for these. They are checked again here because a wrong write does harm."""
    place = locate(correction.cgroup, kubepods)
    inside = f"{correction.cgroup}/".startswith(f"{kubepods}/") and "/../" not in correction.cgroup
    lowers_high = correction.file == "memory.high" and not correction.raises
    ours = inside and place.role not in (Role.OUTSIDE, Role.NESTED)
    if correction.file not in WRITABLE_FILES or not ours or lowers_high:
        raise ValueError(f"refusing to write {correction}")


def _obstacle(
    held: dict[str, int | str] | None, values: dict[str, int | str | None], file: str
) -> str:
    if held is None:
        return "systemd could not be asked about the unit."
    harmed = side_effects(held, values, file)
    return f"Setting systemd's property would also change {', '.join(harmed)}." if harmed else ""


def _write(folder: int, file: str, value: int | str) -> None:
    target = os.open(file, os.O_WRONLY | os.O_NOFOLLOW | os.O_TRUNC, dir_fd=folder)
    try:
        os.write(target, f"{value}\n".encode())
    finally:
        os.close(target)
