"""Something that happened on the node, as it is logged."""

from enum import StrEnum
from typing import Any

from msgspec import Struct


class IncidentKind(StrEnum):
    OOM_KILL = "oom_kill"
    EVICTION = "eviction"
    UNEXPECTED_RECLAIM = "unexpected_reclaim"
    THROTTLED = "throttled"
    THRASHING = "thrashing"
    BROKEN_PROMISE = "broken_promise"
    CORRECTION = "correction"
    RECORDS_LOST = "records_lost"


class Incident(Struct, frozen=True, kw_only=True):
    time: float
    kind: str  # An IncidentKind, unless a later release wrote it.
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    qos_class: str | None = None
    message: str
    details: dict[str, Any] = {}
    id: str = ""  # Set on what could be seen twice, such as a kill read again after a crash.

    @property
    def subject(self) -> str:
        return "/".join(name for name in (self.namespace, self.pod, self.container) if name)
