"""A node at one moment. The read-only commands work from this, taken live or loaded from a file."""

import time

from msgspec import Struct, structs

from memqos import __version__
from memqos.cgroups.files import find_mount
from memqos.config import Config, TierRule
from memqos.control import ask_daemon
from memqos.errors import MemqosError
from memqos.kube.pod import Pod
from memqos.live.activity import Activity, Status
from memqos.node import NodeState
from memqos.policy.audit import audit, in_reading_order
from memqos.policy.findings import Finding, Kind
from memqos.report.incident import Incident
from memqos.report.incident_log import read_incidents
from memqos.tracing.hooks import SIGNALS
from memqos.units import format_duration

FORMAT = 1
NO_DAEMON = (
    "No daemon is running, so reclaim, stalls and writers are unknown, and no new incident is "
    "logged. Start it: systemctl start memqos"
)


class Choices(Struct, frozen=True):
    """The keys of the memqos configuration that bear on what is promised."""

    enforcing: bool = False
    tiered: bool = False
    tiers: tuple[TierRule, ...] = ()
    guard_kubelet_values: bool = False

    def as_config(self) -> Config:
        return Config(
            mode="enforce" if self.enforcing else "observe",
            reservation="tiered" if self.tiered else "kubelet",
            tiers=self.tiers,
            guard_kubelet_values=self.guard_kubelet_values,
        )


class Daemon(Struct, frozen=True, kw_only=True):
    """The parts of its `Status` that are not the node's state."""

    version: str
    started_at: float
    loader: str | None
    signals: tuple[str, ...]
    recent_seconds: int
    findings: tuple[Finding, ...]
    gone_pods: tuple[Pod, ...]
    activity: tuple[Activity, ...]


class Snapshot(Struct, frozen=True, kw_only=True):
    memqos: str = "snapshot"
    format: int = FORMAT
    version: str = __version__
    choices: Choices = Choices()
    missing: tuple[str, ...] = ()  # What could not be learnt and why, in sentences.
    state: NodeState  # With the usage of every cgroup.
    daemon: Daemon | None = None
    incidents: tuple[Incident, ...] = ()

    def findings(self) -> list[Finding]:
        """The daemon's, which include those that take time to confirm, or those of one look."""
        if self.daemon:
            return in_reading_order(self.daemon.findings)
        return findings_at_a_look(self.state, self.choices.as_config())


def findings_at_a_look(state: NodeState, config: Config) -> list[Finding]:
    return in_reading_order(each for each in audit(state, config).findings if not each.patience)


def findings_with_history(state: NodeState, config: Config) -> list[Finding]:
    """One look, and what only a daemon can add if one answers: writers, and what has lasted."""
    try:
        status = ask_daemon(config.socket)
    except MemqosError:
        status = None
    if status is None:
        return findings_at_a_look(state, config)
    state.writes = {
        path: {file: write for file, write in writes.items() if write.after == now.values.get(file)}
        for path, writes in status.state.writes.items()
        if (now := state.cgroups.get(path))
    }
    lasting = {each.identity for each in status.findings}
    seen = [f for f in audit(state, config).findings if not f.patience or f.identity in lasting]
    rivals = [each for each in status.findings if each.kind is Kind.COMPETING_WRITER]
    return in_reading_order([*seen, *rivals])


def take_snapshot(config: Config, *, usage: bool = True, incidents: bool = True) -> Snapshot:
    # Imported here, so that reading a file does not load what reads a node.
    from memqos.survey import read_usages, survey

    try:
        status = ask_daemon(config.socket)
        missing = _blind_spots(status) if status else [NO_DAEMON]
    except MemqosError as error:
        status, missing = None, [f"Reclaim, stalls and writers are unknown. {error}"]
    state = status.state if status else survey(config)
    state.taken_at = time.time()
    if usage:
        read_usages(find_mount(config.cgroup_mount), state, state.cgroups)

    logged: tuple[Incident, ...] = ()
    try:
        logged = tuple(read_incidents(config.state_dir)) if incidents else ()
    except MemqosError as error:
        missing.append(f"Past incidents are unknown. {error}")
    return Snapshot(
        choices=Choices(
            (status.mode if status else config.mode) == "enforce",
            config.reservation == "tiered",
            config.tiers,
            config.guard_kubelet_values,
        ),
        missing=tuple(missing),
        state=state,
        daemon=_daemon_parts(status) if status else None,
        incidents=logged,
    )


def _daemon_parts(status: Status) -> Daemon:
    fields = structs.asdict(status)
    return Daemon(**{name: fields[name] for name in Daemon.__struct_fields__})


def _blind_spots(status: Status) -> list[str]:
    notes = []
    if unseen := [name.replace("_", " ") for name in SIGNALS if name not in status.signals]:
        notes.append(f"The daemon cannot trace {', '.join(unseen)}. `memqos doctor` says why.")
    if status.pods_stale_seconds:
        notes.append(f"The pod list is {format_duration(status.pods_stale_seconds)} out of date.")
    if problem := status.state.kubelet.problem:
        notes.append(f"What the kubelet promised is unknown. {problem}")
    return notes
