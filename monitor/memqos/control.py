"""The socket on which commands reach the daemon. Only root can open it.

A client connects and reads one JSON document, a `Status`, to the end.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import msgspec

from memqos.errors import MemqosError
from memqos.live.activity import Status

_TIMEOUT_SECONDS = 20


class ControlSocket:
    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._listener = socket.socket(socket.AF_UNIX)
        self._sending = threading.BoundedSemaphore(4)
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(path) == 0:
                    raise MemqosError(
                        "Another memqos daemon is running.", "Stop it: systemctl stop memqos"
                    )
            self._path.unlink(missing_ok=True)
            os.fchmod(self._listener.fileno(), 0o600)  # The file takes its mode from the socket.
            self._listener.bind(path)
        except OSError as error:
            raise MemqosError(
                f"Cannot create {path}: {error.strerror or error}.",
                "Check `socket` and its folder.",
            ) from error
        self._listener.listen()
        self._listener.setblocking(False)

    def fileno(self) -> int:
        return self._listener.fileno()

    def answer(self, status: Callable[[], Status]) -> None:
        """The answer is made in the caller's thread and sent from another."""
        try:
            client, _ = self._listener.accept()
        except BlockingIOError:
            return
        if not self._sending.acquire(blocking=False):
            client.close()
            return
        data = msgspec.json.encode(status())
        threading.Thread(target=self._send, args=(client, data), daemon=True).start()

    def close(self) -> None:
        self._listener.close()
        self._path.unlink(missing_ok=True)

    def _send(self, client: socket.socket, data: bytes) -> None:
        with client, suppress(OSError):
            client.settimeout(_TIMEOUT_SECONDS)
            client.sendall(data)
        self._sending.release()


def ask_daemon(path: str) -> Status | None:
    """None if no daemon is running."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_TIMEOUT_SECONDS)
        try:
            connection.connect(path)
            with connection.makefile("rb") as stream:
                return msgspec.json.decode(stream.read(), type=Status)
        except (FileNotFoundError, ConnectionRefusedError):
            return None
        except PermissionError as error:
            raise MemqosError("Only root can reach the daemon.", "Run it with sudo.") from error
        except (OSError, msgspec.DecodeError) as error:
            raise MemqosError(
                f"The daemon gave no usable answer: {error}.",
                "If memqos was just upgraded, restart it. Otherwise see `journalctl -u memqos`.",
            ) from error
