"""What is pinned, and how to remove it.

Maps are pinned at the top, and outlive an upgrade. Each attachment has a folder of links, named
BUILD-LOADER-PROBES-RANDOM, and the symbolic link `current` points at the one that is complete.
"""

import os
import shutil
from typing import NamedTuple

from memqos.errors import MemqosError
from memqos.tracing.hooks import visible_signals
from memqos.tracing.maps import PIN_ROOT

CURRENT = PIN_ROOT / "current"


class Attachment(NamedTuple):
    build: str
    loader: str
    probes: str
    signals: frozenset[str]


def require_root(purpose: str) -> None:
    if os.geteuid():
        raise MemqosError(f"memqos needs root to {purpose}.", "Run it with sudo.")


def current_attachment() -> Attachment | None:
    try:
        build, loader, probes, _ = CURRENT.readlink().name.split("-")
        handlers = {link.name for link in os.scandir(CURRENT)}
    except FileNotFoundError:
        return None
    return Attachment(build, loader, probes, visible_signals(handlers))


def detach() -> bool:
    """Remove every pin. False if there was none."""
    require_root("remove its BPF programs")
    if not PIN_ROOT.exists():
        return False
    shutil.rmtree(PIN_ROOT)
    return True
