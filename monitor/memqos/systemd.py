"""Telling the service manager how the daemon is doing, as sd_notify(3) does."""

import logging
import os
import socket

log = logging.getLogger(__name__)


def notify(state: str) -> None:
    """Send a state such as "READY=1" or "WATCHDOG=1". Outside a notify unit, do nothing."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    if address.startswith("@"):
        address = "\0" + address[1:]
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.settimeout(1)
            sender.sendto(state.encode(errors="replace"), address)
    except OSError as error:
        log.warning("systemd could not be notified: %s.", error)
