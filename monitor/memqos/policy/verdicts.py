"""The verdict on reclaimed pages, from what the kernel recorded when it took them."""

from enum import StrEnum
from typing import NamedTuple

from memqos.tracing.records import Circumstance, Side


class Scope(StrEnum):
    """Whose limit it was."""

    CONTAINER = "container"
    POD = "pod"
    KUBEPODS = "kubepods"
    NODE = "node"


class Verdict(StrEnum):
    OWN_LIMIT = "own_limit"
    ABOVE_RESERVATION = "above_reservation"
    UNPROTECTED = "unprotected"
    SOFT_YIELD = "soft_yield"
    UNJUDGED = "unjudged"
    MISCONFIGURED = "misconfigured"
    KERNEL_BREACH = "kernel_breach"


UNEXPECTED = (Verdict.MISCONFIGURED, Verdict.KERNEL_BREACH)
OWN_SCOPES = (Scope.CONTAINER, Scope.POD)
_YIELDING = Circumstance.ON_MGLRU | Circumstance.ON_LOW_RETRY


class Loss(NamedTuple):
    scope: Scope
    side: int  # A Side.
    circumstances: int = 0
    has_request: bool = True
    files_delivered: bool = True  # As the kernel's own values stood.
    audit_found_fault: bool = False  # In the files on the way up, now or a moment ago.
    promise_changing: bool = False  # The pod was just resized, or the kubelet just restarted.


def judge(loss: Loss) -> Verdict:
    if loss.scope in OWN_SCOPES:
        return Verdict.OWN_LIMIT
    if loss.side == Side.ABOVE_REQUEST or not loss.has_request:
        return Verdict.ABOVE_RESERVATION
    if loss.side == Side.UNDER_REQUEST:
        return Verdict.UNPROTECTED
    if loss.side == Side.UNKNOWN or loss.promise_changing:
        return Verdict.UNJUDGED
    # An overcommitted ancestor hovers at its setting, so it can look sufficient at any instant.
    if loss.audit_found_fault:
        return Verdict.MISCONFIGURED
    if not loss.files_delivered or loss.circumstances & Circumstance.JUST_REPAIRED:
        return Verdict.UNJUDGED
    if loss.side == Side.UNDER_SOFT and loss.circumstances & _YIELDING:
        return Verdict.SOFT_YIELD
    return Verdict.KERNEL_BREACH
