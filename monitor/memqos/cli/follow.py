"""Reading the incident log while it is written and rotated."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import BinaryIO

from memqos.report.incident import Incident
from memqos.report.incident_log import log_files


class LogFollower:
    def __init__(self, state_dir: str) -> None:
        self._older, self._current = log_files(state_dir)
        # Held open, so that it can be read to its end whatever becomes of its name.
        self._held: BinaryIO | None = None
        for file in (self._older, self._current):
            next(file.read(), None)  # Raises if it is unreadable, or of a later format.

    def take(self) -> list[Incident]:
        """What has been logged since the last call; at first, everything."""
        with ExitStack() as stack:
            # The newer first: if it is rotated meanwhile it is seen twice, rather than not at all.
            found: dict[int, BinaryIO] = {}
            for file in (self._current, self._older):
                with suppress(FileNotFoundError):
                    stream: BinaryIO = stack.enter_context(file.path.open("rb"))
                    found.setdefault(_inode(stream), stream)
            unread: list[BinaryIO] = []
            for inode, stream in found.items():
                if self._held and inode == _inode(self._held):
                    break
                unread.insert(0, stream)

            incidents = list(self._read(self._held)) if self._held else []
            for stream in unread:
                self.close()
                self._held = os.fdopen(os.dup(stream.fileno()), "rb")
                incidents += self._read(self._held)
            return incidents

    def close(self) -> None:
        if self._held:
            self._held.close()
        self._held = None

    def _read(self, stream: BinaryIO) -> Iterator[Incident]:
        if os.fstat(stream.fileno()).st_size < stream.tell():  # Someone has emptied it.
            stream.seek(0)
        *lines, unfinished = stream.read().split(b"\n")
        stream.seek(-len(unfinished), os.SEEK_CUR)
        return filter(None, map(self._current.decode, lines))


def _inode(stream: BinaryIO) -> int:
    return os.fstat(stream.fileno()).st_ino
