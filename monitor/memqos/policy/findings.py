"""What an audit can find. Kinds are stable: alerts and scripts select by them."""

from collections.abc import Hashable
from enum import StrEnum
from typing import Any

from msgspec import Struct

from memqos.kube.pod import Pod
from memqos.node import Write
from memqos.units import format_bytes, printable

KUBELET_CYCLE = 60.0
# How long a sum may disagree before the kubelet's lag can no longer explain it.
SUM_PATIENCE = 2 * KUBELET_CYCLE + 10
PROTECTION_FILES = ("memory.min", "memory.low")


class Severity(StrEnum):
    ERROR = "error"  # A promise is not being delivered.
    WARNING = "warning"  # There is a risk of harm.
    INFO = "info"


class Kind(StrEnum):
    DRIFT = "drift"
    UNIT_PROPERTY_MISMATCH = "unit_property_mismatch"
    STALE_PROTECTION = "stale_protection"
    STALE_THROTTLE = "stale_throttle"
    STALE_AFTER_RESIZE = "stale_after_resize"
    AWAITING_RECREATION = "awaiting_recreation"
    PROTECTION_VOIDED = "protection_voided"
    PROTECTION_DILUTED = "protection_diluted"
    RUNTIME_IGNORES_SETTINGS = "runtime_ignores_settings"
    CONTAINER_OUTSIDE_POD = "container_outside_pod"
    PAGE_CACHE_OOM_RISK = "page_cache_oom_risk"
    RESERVATION_HOLDS_CACHE = "reservation_holds_cache"
    RESERVATION_TOO_LARGE = "reservation_too_large"
    OOM_SCORE_ADJ = "oom_score_adj"
    KERNEL_IGNORES_MIN = "kernel_ignores_min"
    IMPLICIT_THROTTLING_FACTOR = "implicit_throttling_factor"
    KUBELET_TOO_NEW = "kubelet_too_new"
    KUBELET_CONFIG_CHANGED = "kubelet_config_changed"
    PROTECTION_OFF = "protection_off"
    CHOICE_REFUSED = "choice_refused"
    COMPETING_WRITER = "competing_writer"


class Finding(Struct, frozen=True, kw_only=True):
    kind: Kind
    severity: Severity
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None
    qos_class: str | None = None
    cgroup: str | None = None
    file: str | None = None
    expected: int | str | None = None
    actual: int | str | None = None
    message: str
    remedy: str
    writer: Write | None = None
    # Seconds for which it must hold unchanged before it is reported. One look never suffices.
    patience: float = 0.0

    @property
    def identity(self) -> Hashable:
        """The same for as long as the finding holds unchanged."""
        subject = (self.namespace, self.pod, self.container)
        return self.kind, subject, self.cgroup, self.file, self.actual


def about(pod: Pod, container: str | None = None) -> dict[str, Any]:
    """The fields of a Finding or an Incident that name its subject."""
    return {
        "namespace": pod.namespace,
        "pod": pod.name,
        "container": container,
        "qos_class": pod.qos_class.value,
    }


def amount(value: int | str | None) -> float:
    """A file's value as a number that can be compared."""
    return float("inf") if value == "max" else int(value or 0)


def show(value: int | str | None) -> str:
    return format_bytes(value) if isinstance(value, int) and value > 1 else str(value)


def blame(write: Write | None) -> str:
    return f" Written by {printable(write.process)} (PID {write.pid})." if write else ""
