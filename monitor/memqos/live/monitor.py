"""Observe, judge, act: one pass over whatever has happened."""

import time
from collections import defaultdict
from collections.abc import Callable

from memqos import __version__
from memqos.cgroups.files import Mount
from memqos.cgroups.layout import Role
from memqos.config import Config
from memqos.discovery import Discovery, describe_machine
from memqos.kernel import probe_kernel
from memqos.kube.pod import Pod
from memqos.live.accounts import RECENT_MINUTES, Accounts
from memqos.live.activity import Activity, Status
from memqos.live.auditor import Auditor
from memqos.live.corrector import Corrector
from memqos.live.gauges import STALE_PODS_SECONDS, Gauges
from memqos.live.inspector import Inspector
from memqos.live.kills import Kills
from memqos.live.kubelet_watch import KubeletWatch
from memqos.live.notices import eviction_id, eviction_incident, finding_incident, loss_incident
from memqos.live.polling import Polling
from memqos.live.registry import Registry
from memqos.live.stalls import Stalls
from memqos.node import NodeState
from memqos.policy.findings import Finding, Severity
from memqos.policy.promise import Machine
from memqos.policy.stalls import Stuck
from memqos.report import metrics
from memqos.report.metrics import NODE, Ledger, Subject
from memqos.report.pod_events import PodEvents
from memqos.report.reporter import Reporter
from memqos.survey import read_usage
from memqos.tracing.hooks import SIGNALS
from memqos.tracing.tracer import Tracer

# How long a record waits for a name: while the pod list is current, and while it is not.
NAME_SECONDS = 30
NAME_SECONDS_WHILE_STALE = 600
# Audits may take this share of a CPU, and save up this many seconds of it for a burst.
_AUDIT_SHARE = 0.1
_AUDIT_BURST_SECONDS = 0.5
_LONGEST_AUDIT_PAUSE = 0.2
# A kretprobe follows only a few calls at once, as few as one for each CPU, so it can miss a write.
_KPROBE_SCAN_SECONDS = 30


class Monitor:
    def __init__(
        self,
        config: Config,
        mount: Mount,
        discovery: Discovery,
        tracer: Tracer | None,
        wake: Callable[[], None],
    ) -> None:
        self._config, self._discovery, self._tracer = config, discovery, tracer
        self._started_at = time.time()
        self._kubelet = KubeletWatch(discovery, wake)
        self._state = state = NodeState(
            taken_at=self._started_at,
            kubelet=self._kubelet.kubelet,
            machine=Machine(1),
            kernel=probe_kernel(mount),
            kubepods="",
        )
        self._registry = registry = Registry(mount, state)
        self.ledger = ledger = Ledger()
        events = PodEvents(discovery.client) if config.pod_events and discovery.client else None
        self._reporter = reporter = Reporter(config.state_dir, events)
        self._auditor = auditor = Auditor(registry, config, tracer)
        self._inspector = Inspector(registry, auditor, guarding=config.mode == "enforce")
        self._stalls = Stalls(registry, auditor, ledger, reporter)
        self._accounts = Accounts(registry, auditor, self._stalls, ledger, reporter)
        self._kills = Kills(tracer, registry, ledger, reporter) if tracer else None
        self._gauges = Gauges(ledger, registry, config, tracer.attachment if tracer else None)
        self._corrector = Corrector(config, registry, ledger, reporter)
        self._losses = tracer.losses() if tracer else {}
        self._pods_changed = False
        self._pause_until = 0.0

        self._follow_kubelet(relocate=True)
        registry.written_directly.update(state.cgroups)
        registry.newest_at_start = max(registry.by_id, default=0)
        self._missing = frozenset(SIGNALS) - (tracer.attachment.signals if tracer else frozenset())
        self._scanned_at, self._scan_seconds = time.monotonic(), float("inf")
        if "writers" in self._missing:
            self._scan_seconds = 0
        elif tracer and tracer.attachment.probes == "kprobe":
            self._scan_seconds = _KPROBE_SCAN_SECONDS
        self._polling = Polling(self._missing, registry, auditor, ledger, reporter)

        def on_pods() -> None:
            self._pods_changed = True
            wake()

        discovery.pods.start(on_pods)

    def react(self) -> float:
        """Take in what has arrived. Returns when to be called again at the latest."""
        registry = self._registry
        if self._pods_changed:
            self._pods_changed = False
            source = self._discovery.pods
            for pod in registry.update_pods(source.pods(), source.take_deleted()):
                self._inspector.waiting[pod.uid] = None
                self._note_eviction(pod)
        if self._tracer:
            # Twice: reading a cgroup's files can show a write whose record has only just come.
            for _ in range(2):
                registry.apply(self._tracer.take_changes())
        if self._kills:
            self._kills.process(self._patience())

        now = time.monotonic()
        due_at = now if registry.touched_pods else min(self._auditor.due_at, self._corrector.due_at)
        if now < max(due_at, self._pause_until):
            return max(due_at, self._pause_until)
        self._audit()
        return now

    def tick(self) -> None:
        """Once a second."""
        self._follow_kubelet(self._registry.may_have_moved)
        self._inspector.work()
        if self._tracer:
            tallies = self._tracer.take_tallies()
            short = {key.short_cgroup for key, _ in tallies} & self._registry.by_id.keys()
            self._registry.reread(self._registry.by_id[each] for each in short)
            if tallies and self._registry.touched_pods:
                self._audit()  # A verdict needs to know of a fault that has just appeared.
            self._accounts.book(tallies, self._patience())
            self._note_losses(self._tracer.losses())

    def patrol(self) -> None:
        """Every few seconds."""
        if time.monotonic() >= self._scanned_at + self._scan_seconds:
            self._registry.rescan()
            self._scanned_at = time.monotonic()
        if self._missing & {"reclaim", "oom_kills"}:
            self._polling.poll()
        self._kubelet.review_files()
        self._corrector.follow_journal()
        self._inspector.patrol()
        self._stalls.close_windows()
        self._corrector.note_throttled(self._stalls.stuck_for(Stuck.THROTTLED))
        self._reporter.store()
        self._registry.expire()
        self._gauges.retire_series()
        self._show_node()

    def close(self) -> None:
        """Store what can be named. The rest stays in the kernel for the next daemon."""
        self.react()
        if events := self._reporter.events:
            events.stop()

    def status(self) -> Status:
        if self._registry.touched_pods:
            self._audit()
        attachment = self._tracer.attachment if self._tracer else None
        return Status(
            version=__version__,
            started_at=self._started_at,
            mode=self._config.mode,
            loader=attachment.loader if attachment else None,
            signals=tuple(sorted(attachment.signals)) if attachment else (),
            pods_stale_seconds=self._discovery.pods.stale_for(),
            recent_seconds=RECENT_MINUTES * 60,
            state=self._state,
            findings=(*self._auditor.findings, *self._corrector.findings),
            gone_pods=tuple(pod for pod, _ in self._registry.gone_pods.values()),
            activity=tuple(self._activity()),
        )

    def _patience(self) -> float:
        return NAME_SECONDS_WHILE_STALE if self._discovery.pods.stale_for() else NAME_SECONDS

    def _audit(self) -> None:
        began = time.thread_time()
        # A new kubelet's first writes must not be judged by the old one's settings.
        self._follow_kubelet(urgent="" in self._registry.touched_pods)
        self._corrector.follow_journal()
        auditor, pods = self._auditor, self._discovery.pods
        new = auditor.refresh()
        if pods.synced:
            self._report_findings(new)
        self._corrector.correct(auditor.audit, self._doubt())
        auditor.forget_harmless_writes()
        findings = [*auditor.findings, *self._corrector.findings] if pods.synced else []
        self._gauges.show_audit(auditor.pods, findings)
        self._pace(time.thread_time() - began)

    def _report_findings(self, new: list[Finding]) -> None:
        """One write can be both drift and a voided promise, and is still one incident."""
        told = set()
        for finding in new:
            place = finding.cgroup, finding.file
            if (finding.severity is Severity.ERROR or finding.writer) and place not in told:
                told.add(place)
                pod = self._registry.identify(self._state.cgroups.get(finding.cgroup or "")).pod
                self._reporter.report(finding_incident(finding), pod)

    def _pace(self, spent: float) -> None:
        now = time.monotonic()
        saved_since = now - _AUDIT_BURST_SECONDS / _AUDIT_SHARE
        paid_at = max(self._pause_until, saved_since) + spent / _AUDIT_SHARE
        self._pause_until = min(paid_at, now + _LONGEST_AUDIT_PAUSE * (not self._corrector.is_busy))

    def _doubt(self) -> str:
        """Why the daemon's picture is not one to write by."""
        pods = self._discovery.pods
        if not pods.synced or pods.stale_for() > STALE_PODS_SECONDS or pods.problem:
            return f"The pod list is not current. {pods.problem}"
        return "" if self._kubelet.running else "The kubelet is not running."

    def _follow_kubelet(self, relocate: bool = False, urgent: bool = False) -> None:
        state, registry = self._state, self._registry
        kubelet = self._kubelet.refresh(urgent)
        if kubelet is state.kubelet and not relocate:
            return
        registry.may_have_moved = False
        same_promise = (kubelet.settings, kubelet.started_at) == (
            state.kubelet.settings,
            state.kubelet.started_at,
        )
        state.kubelet = kubelet
        if node := self._kubelet.node:
            state.name, state.machine = node.name, describe_machine(node)
        kubepods = self._discovery.find_kubepods(registry.mount, kubelet)
        if not same_promise or kubepods != state.kubepods:
            state.kubepods = kubepods
            registry.rescan()
            for cgroup_id in list(self._tracer.published) if self._tracer else ():
                cgroup = registry.by_id.get(cgroup_id)
                if cgroup is None or cgroup.place.role is Role.OUTSIDE:
                    registry.removed_ids.append(cgroup_id)
        registry.touched_pods.update(("", *registry.pods))
        self._show_node()

    def _note_eviction(self, pod: Pod) -> None:
        if not pod.eviction_message or eviction_id(pod) in self._reporter:
            return
        cgroup = self._registry.view(pod).cgroup
        running = cgroup and self._registry.has_processes(cgroup)
        usage = read_usage(self._registry.mount, cgroup.path) if cgroup and running else None
        self.ledger.add(metrics.EVICTIONS, Subject.of(pod), 1)
        self._reporter.report(eviction_incident(pod, usage))

    def _note_losses(self, losses: dict[str, int]) -> None:
        if losses["changes"] > self._losses["changes"]:
            self._registry.rescan()
        # The kernel's count includes what was lost while no daemon ran.
        if losses["kills"] and (notice := loss_incident(losses["kills"])).id not in self._reporter:
            self._reporter.report(notice)
        self._losses = losses

    def _show_node(self) -> None:
        reporter = self._reporter
        losses = self._losses | {"incidents": reporter.dropped}
        self._gauges.show_node(self._discovery.pods, losses, not reporter.unstored)
        for result in ("sent", "dropped", "failed") if reporter.events else ():
            self.ledger.set(metrics.POD_EVENTS, NODE, getattr(reporter.events, result), result)

    def _activity(self) -> list[Activity]:
        followed = {each.identity.subject: each for each in self._stalls.followed.values()}
        activity = []
        for subject in self.ledger.subjects():
            totals: dict[str, dict[str, float]] = defaultdict(dict)
            for (metric, labels), value in self.ledger.counters(subject).items():
                totals[metric.name][",".join(labels)] = value
            if not totals or not subject.pod:
                continue
            own = followed.get(subject)
            reclaim_rate, stall_rate = own.rates() if own else (0.0, 0.0)
            activity.append(
                Activity(
                    namespace=subject.namespace,
                    pod=subject.pod,
                    container=subject.container,
                    totals=totals,
                    recent_reclaim=self._accounts.recent(subject),
                    reclaim_rate=reclaim_rate,
                    stall_rate=stall_rate,
                    stuck=own.stuck if own else None,
                )
            )
        return activity
