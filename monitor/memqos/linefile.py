"""A file of JSON lines under a header with a format version. Damage costs only its own lines."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from memqos.errors import MemqosError

log = logging.getLogger(__name__)

Record = TypeVar("Record")
_LONGEST_LINE = 2**16


class _Header(msgspec.Struct):
    memqos: str
    format: int


class LineFile(Generic[Record]):
    def __init__(self, path: Path, name: str, version: int, record: type[Record]) -> None:
        self.path = path
        self._header = _Header(name, version)
        self._decoder = msgspec.json.Decoder(record)

    def size(self) -> int:
        try:
            return self.path.stat().st_size
        except FileNotFoundError:
            return 0

    def decode(self, line: bytes) -> Record | None:
        """None for the header, and for a line that is damaged."""
        try:
            return self._decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return None

    def read(self) -> Iterator[Record]:
        damaged = 0
        try:
            with self.path.open("rb") as file:
                while line := file.readline(_LONGEST_LINE):
                    if line.startswith(b'{"memqos":') and self._is_header(line):
                        continue
                    record = self.decode(line)
                    if record is None:
                        damaged += bool(line.strip())
                    else:
                        yield record
        except FileNotFoundError:
            return
        except OSError as error:
            remedy = "Run memqos as root." if isinstance(error, PermissionError) else ""
            raise MemqosError(f"Cannot read {self.path}: {error.strerror}.", remedy) from error
        if damaged:
            log.warning("Skipped %d damaged lines of %s.", damaged, self.path)

    def append(self, record: Record, *, durable: bool = False) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.path.open("a+b", buffering=0) as file:
            size = file.tell()
            if size == 0:
                lead = _line(self._header)
            else:  # A write that was cut short must not take this line with it.
                lead = b"" if os.pread(file.fileno(), 1, size - 1) == b"\n" else b"\n"
            data = lead + _line(record)
            if file.write(data) < len(data):
                file.truncate(size)
                raise OSError(f"no space left for {self.path}")
            if durable:
                os.fdatasync(file.fileno())
        if durable and size == 0:
            self._sync_folder()

    def rewrite(self, records: Iterable[Record]) -> None:
        staged = self.path.with_suffix(".new")
        with staged.open("wb") as file:
            file.writelines(map(_line, (self._header, *records)))
            file.flush()
            os.fdatasync(file.fileno())
        staged.replace(self.path)
        self._sync_folder()

    def _is_header(self, line: bytes) -> bool:
        try:
            header = msgspec.json.decode(line, type=_Header)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return False
        if header.format > self._header.format:
            raise MemqosError(
                f"{self.path} has format {header.format}, which a later memqos wrote.",
                "Upgrade memqos, or move the file away.",
            )
        return True

    def _sync_folder(self) -> None:
        folder = os.open(self.path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _line(record: object) -> bytes:
    return msgspec.json.encode(record) + b"\n"
