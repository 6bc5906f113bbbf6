import mmap
import os
import struct

from memqos.tracing.ring import Ring

PAGE = SIZE = mmap.PAGESIZE


def test_reading_ahead_wrapping_and_resuming(tmp_path):
    """A file stands in for the map: a consumer page, a producer page and the data."""
    fd = os.open(tmp_path / "ring", os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 2 * PAGE + SIZE)
    position = SIZE - 32
    os.pwrite(fd, struct.pack("Q", position), 0)
    records = [
        (b"first", 0),
        (b"wraps around the end", 0),
        (b"discarded", 1 << 30),
        (b"busy", 1 << 31),
    ]
    for data, flags in records:
        for byte in struct.pack("II", len(data) | flags, 0) + data.ljust(len(data) + 7 & ~7, b"\0"):
            os.pwrite(fd, bytes([byte]), 2 * PAGE + position % SIZE)
            position += 1
    os.pwrite(fd, struct.pack("Q", position), PAGE)

    ring = Ring(fd, SIZE)
    (first, after_first), (second, _) = ring.unseen()
    assert (first, second) == (b"first", b"wraps around the end")
    assert list(ring.unseen()) == []
    ring.consume(after_first)
    assert [data for data, _ in Ring(fd, SIZE).unseen()] == [second]
