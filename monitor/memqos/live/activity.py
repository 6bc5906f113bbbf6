"""What the daemon knows and one look at the node cannot tell."""

from msgspec import Struct

from memqos.kube.pod import Pod
from memqos.node import NodeState
from memqos.policy.findings import Finding


class Activity(Struct, frozen=True, kw_only=True):
    """One container's. With no container, the pod's own charges."""

    namespace: str
    pod: str
    container: str
    # Since the daemon started, by metric name and then by the values of the metric's own labels,
    # joined with commas.
    totals: dict[str, dict[str, float]] = {}
    recent_reclaim: dict[str, int] = {}  # Bytes by verdict, over `Status.recent_seconds`.
    reclaim_rate: float = 0.0  # Bytes a second, in the last few seconds.
    stall_rate: float = 0.0  # Seconds lost each second, likewise.
    stuck: str | None = None


class Status(Struct, frozen=True, kw_only=True):
    """The daemon's answer on its socket."""

    version: str
    started_at: float
    mode: str
    loader: str | None
    signals: tuple[str, ...]
    pods_stale_seconds: float
    recent_seconds: int
    state: NodeState
    findings: tuple[Finding, ...]
    gone_pods: tuple[Pod, ...]
    activity: tuple[Activity, ...]
