"""The protection that the kernel gives a cgroup, after its ancestors have had their say.

This follows effective_protection() in mm/page_counter.c. memory.min and memory.low are separate
chains, and a cgroup has a different value for each cgroup whose limit can cause reclaim.
"""

from collections.abc import Sequence
from itertools import pairwise

from msgspec import Struct


class Level(Struct, frozen=True):
    """One cgroup of a chain, in bytes."""

    usage: int
    setting: int
    children_claim: int = 0  # The sum, over its children, of min(usage, setting).


def effective_protection(chain: Sequence[Level], recursive: bool, page_size: int) -> list[int]:
    """The effective value at each level, in bytes.

    `chain` runs from the limiting cgroup's direct child down to the cgroup asked about.
    `recursive` is the mount option memory_recursiveprot.
    """
    pages = [
        Level(each.usage // page_size, each.setting // page_size, each.children_claim // page_size)
        for each in chain
    ]
    effective = [level.setting for level in pages[:1]]
    for parent, level in pairwise(pages):
        effective.append(_share(level, parent, effective[-1], recursive))
    return [count * page_size for count in effective]


def _share(level: Level, parent: Level, available: int, recursive: bool) -> int:
    claim = min(level.usage, level.setting)
    # Files are not read at one instant, so the parent's sum can lag behind this child's own claim.
    claims = max(parent.children_claim, claim)
    if claims > available:
        return claim * available // claims
    if recursive and parent.usage > claims:
        unprotected = parent.usage - claims
        own = min(level.usage - claim, unprotected)
        return claim + (available - claims) * own // unprotected
    return claim
