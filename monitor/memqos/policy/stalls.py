"""Whether a container is stuck, from one window of what it lost."""

from enum import StrEnum

from msgspec import Struct

_MIB = 2**20
# Entering takes these shares of the time. Leaving takes less than half of them.
THROTTLED_SHARE = 0.5
THRASHING_SHARE = 0.2


class Stuck(StrEnum):
    THROTTLED = "throttled"
    THRASHING = "thrashing"


class Window(Struct):
    seconds: float = 0.0
    reclaimed: int = 0
    reclaimed_by_own_limit: int = 0
    refaulted: int = 0
    asleep: float = 0.0  # At memory.high, summed over tasks.
    stalled: float = 0.0  # In reclaim, summed over tasks.
    pressure: float | None = None  # Wall time in which some task waited, if there is PSI.


def judge_window(window: Window, was: Stuck | None) -> Stuck | None:
    leeway = window.seconds * (0.5 if was else 1)
    # Many tasks that each lose a little add up to a lot, so PSI has to agree.
    waited = window.asleep + window.stalled if window.pressure is None else window.pressure
    if min(window.asleep, waited) >= THROTTLED_SHARE * leeway:
        return Stuck.THROTTLED
    # Reading a large file once also reclaims at the limit, but nothing comes back.
    comes_back = window.refaulted >= max(window.reclaimed / 2, _MIB * window.seconds)
    own_limit = window.reclaimed_by_own_limit > window.reclaimed / 2
    if own_limit and comes_back and waited >= THRASHING_SHARE * leeway:
        return Stuck.THRASHING
    return None
