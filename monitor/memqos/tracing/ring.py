"""A BPF ring buffer reader that can look ahead, so that a record is stored before it is consumed.

libbpf's own reader consumes each record as it delivers it.
"""

import mmap
from collections.abc import Iterator

_HEADER = 8
_BUSY, _DISCARDED = 1 << 31, 1 << 30


class Ring:
    def __init__(self, fd: int, size: int) -> None:
        self.fd = fd
        self._size = size
        page = mmap.PAGESIZE
        self._consumer = memoryview(mmap.mmap(fd, page)).cast("Q")
        # The kernel offers the data twice over, to hide the wrap; mapping it once halves the RSS.
        area = memoryview(mmap.mmap(fd, page + size, prot=mmap.PROT_READ, offset=page))
        self._producer = area[:page].cast("Q")
        self._data = area[page:]
        self._words = self._data.cast("I")
        self._seen: int = self._consumer[0]

    def unseen(self) -> Iterator[tuple[bytes, int]]:
        """Each new record, with the position that `consume` takes to release it."""
        produced = self._producer[0]
        while self._seen < produced:
            start = self._seen % self._size
            header = self._words[start // 4]
            if header & _BUSY:
                return
            length = header & (_DISCARDED - 1)
            self._seen += _HEADER + (length + 7 & ~7)
            if not header & _DISCARDED:
                end = start + _HEADER + length
                wrapped = self._data[: max(0, end - self._size)]
                yield bytes(self._data[start + _HEADER : end]) + wrapped, self._seen

    def consume(self, position: int) -> None:
        self._consumer[0] = position

    def fullness(self) -> float:
        return (self._producer[0] - self._consumer[0]) / self._size
