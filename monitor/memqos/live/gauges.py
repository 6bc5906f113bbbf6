"""The metrics that describe how things stand, and the end of a deleted pod's series."""

from collections.abc import Iterable, Sequence
from itertools import chain

from memqos import __version__
from memqos.cgroups.files import read_keyed, read_pressure
from memqos.config import Config
from memqos.kube.pod import Pod
from memqos.kube.sources import PodSource
from memqos.live.registry import Registry
from memqos.policy.findings import Finding
from memqos.policy.intent import reserving_settings
from memqos.policy.pod_audit import PodAudit
from memqos.policy.verdicts import UNEXPECTED, Scope
from memqos.report import metrics
from memqos.report.metrics import NODE, Ledger, Subject
from memqos.tracing.hooks import SIGNALS
from memqos.tracing.pins import Attachment

_PROTECTION = {None: "none", "memory.low": "soft", "memory.min": "hard"}
STALE_PODS_SECONDS = 60


class Gauges:
    def __init__(
        self, ledger: Ledger, registry: Registry, config: Config, attachment: Attachment | None
    ) -> None:
        self._ledger, self._registry, self._config = ledger, registry, config
        self._attachment = attachment or Attachment("", "none", "none", frozenset())
        self._shown: dict[str, PodAudit] = {}

    def show_audit(self, pods: dict[str, PodAudit], findings: Sequence[Finding]) -> None:
        outdated = (each for uid, each in self._shown.items() if pods.get(uid) is not each)
        fresh = (each for uid, each in pods.items() if self._shown.get(uid) is not each)
        with self._ledger.at_once():
            for subject, protection, _ in chain.from_iterable(map(_floors, outdated)):
                self._ledger.discard(metrics.FLOOR, subject, protection)
            for audit in fresh:
                self._show_pod(audit)
        self._shown = dict(pods)
        self._ledger.replace(
            metrics.FINDING, ((_subject(each), (each.kind, each.severity), 1) for each in findings)
        )

    def show_node(self, source: PodSource, losses: dict[str, int], can_store: bool) -> None:
        ledger, registry, state = self._ledger, self._registry, self._registry.state
        kubelet, attachment = state.kubelet, self._attachment
        settings = kubelet.settings
        if self._config.mode == "enforce":
            settings = reserving_settings(self._config, settings)
        info = (
            __version__,
            kubelet.version or "unknown",
            "unknown" if kubelet.problem else settings.reservation_policy,
            str(settings.throttling_factor or "none"),
            state.kernel.release,
            "mglru" if state.kernel.mglru else "classic",
            self._config.mode,
            attachment.loader,
            attachment.probes,
        )
        ledger.replace(metrics.NODE_INFO, [(NODE, info, 1)])

        signals = {name: name in attachment.signals for name in SIGNALS}
        signals["pods"] = source.synced and source.stale_for() < STALE_PODS_SECONDS
        signals["promise"] = not kubelet.problem
        signals["incident_log"] = can_store
        signals["psi"] = any(read_pressure(registry.mount, at) for at in (state.kubepods, ""))
        ledger.replace(metrics.SIGNAL, ((NODE, (name,), on) for name, on in signals.items()))
        ledger.set(metrics.PODS_STALE, NODE, source.stale_for())
        if not kubelet.problem:
            ledger.set(metrics.ALLOCATABLE, NODE, settings.allocatable(state.machine.capacity))
        if root := read_keyed(registry.mount, "", "cgroup.stat"):
            ledger.set(metrics.DYING, NODE, root["nr_dying_descendants"])
        for kind, count in losses.items():
            ledger.set(metrics.LOST, NODE, count, kind)

    def retire_series(self) -> None:
        """A deleted pod's counters stay for a while if they moved, so that alerts can see them."""
        registry = self._registry
        living = _names(registry.pods.values())
        recent = _names(pod for pod, _ in registry.gone_pods.values())
        for subject in self._ledger.subjects():
            name = subject.namespace, subject.pod
            lingers = name in recent and self._ledger.counters(subject)
            if subject.pod and name not in living and not lingers:
                self._ledger.forget(subject)

    def _show_pod(self, audit: PodAudit) -> None:
        """Counters start at zero, but only those that can be traced: what is not seen is absent."""
        signals = self._attachment.signals
        for subject, protection, size in _floors(audit):
            self._ledger.set(metrics.FLOOR, subject, size, protection)
            if "oom_kills" in signals:
                self._ledger.add(metrics.OOM_KILLS, subject, 0, Scope.CONTAINER)
            if "throttling" in signals:
                self._ledger.add(metrics.THROTTLED, subject, 0)
            if "reclaim" in signals and size:
                for verdict in UNEXPECTED:
                    self._ledger.add(metrics.UNEXPECTED, subject, 0, verdict)


def _floors(audit: PodAudit) -> list[tuple[Subject, str, int]]:
    return [
        (Subject.of(audit.view.pod, name), _PROTECTION[floor.file], floor.size)
        for name, floor in audit.floors.items()
    ]


def _subject(finding: Finding) -> Subject:
    names = (finding.namespace, finding.pod, finding.container, finding.qos_class)
    return Subject(*(name or "" for name in names))


def _names(pods: Iterable[Pod]) -> set[tuple[str, str]]:
    return {(pod.namespace, pod.name) for pod in pods}
