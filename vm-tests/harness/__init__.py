"""Boots Debian guests under QEMU, and sets up Kubernetes nodes and memqos inside them."""

from .cache import HarnessError, Unavailable
from .guest import CommandError, Guest, Result, wait_until

__all__ = ["CommandError", "Guest", "HarnessError", "Result", "Unavailable", "wait_until"]
