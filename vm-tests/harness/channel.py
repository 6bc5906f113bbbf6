"""Requests to the agent in the guest.

Each virtio-serial port is a pair of FIFOs, and a caller locks one for the length of a request.
Threads and separate processes can so share a guest with no server between them.
"""

import binascii
import contextlib
import fcntl
import os
import pickle
import select
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .cache import HarnessError

PORTS = 16


def create_ports(directory: Path) -> list[str]:
    """Make the FIFOs, and return QEMU's arguments for them."""
    arguments = ["-device", "virtio-serial-pci"]
    for number in range(PORTS):
        for end in "in", "out":
            os.mkfifo(directory / f"port{number}.{end}")
        arguments += ["-chardev", f"pipe,id=port{number},path=port{number}"]
        arguments += ["-device", f"virtserialport,chardev=port{number},name=port{number}"]
    return arguments


@contextlib.contextmanager
def _free_port(directory: Path, deadline: float) -> Iterator[tuple[int, int]]:
    while time.monotonic() < deadline:
        for number in range(PORTS):
            with contextlib.ExitStack() as stack:
                ends = []
                for end in "in", "out":
                    ends.append(os.open(directory / f"port{number}.{end}", os.O_RDWR))
                    stack.callback(os.close, ends[-1])
                    os.set_blocking(ends[-1], False)
                try:
                    fcntl.flock(ends[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield ends[0], ends[1]
                return
        time.sleep(0.05)
    raise HarnessError(f"All {PORTS} ports to the guest stayed busy.")


def call(directory: Path, alive: Callable[[], bool], timeout: float, name: str, *args: Any) -> Any:
    deadline = time.monotonic() + timeout
    tag = uuid.uuid4().hex.encode() + b" "
    # The first newline ends whatever an interrupted caller left half written.
    unsent = memoryview(b"\n" + tag + binascii.b2a_base64(pickle.dumps((name, args))))
    received = bytearray()
    with _free_port(directory, deadline) as (to_guest, from_guest):
        while time.monotonic() < deadline:
            readable, writable, _ = select.select([from_guest], [to_guest] if unsent else [], [], 1)
            if writable:
                unsent = unsent[os.write(to_guest, unsent) :]
            if readable:
                received += (chunk := os.read(from_guest, 1 << 16))
                if b"\n" in chunk:
                    *lines, received = received.split(b"\n")
                    for line in lines:
                        if line.startswith(tag):
                            return _unpack(line[len(tag) :])
            if not (readable or writable or alive()):
                raise HarnessError("The guest has stopped.")
    raise HarnessError(f"The guest did not answer {name!r} within {timeout:.0f} s.")


def _unpack(payload: bytearray) -> Any:
    outcome, value = pickle.loads(binascii.a2b_base64(payload))
    if outcome == "errno":
        raise OSError(*value)
    if outcome == "error":
        raise HarnessError(f"In the guest:\n{value}")
    return value
