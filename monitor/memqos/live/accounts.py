"""From the kernel's tallies to verdicts, counters and incidents."""

import mmap
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from memqos.cgroups.tree import Cgroup
from memqos.live.auditor import Auditor
from memqos.live.registry import Identity, Registry
from memqos.live.stalls import Stalls
from memqos.node import parent_path
from memqos.policy.verdicts import OWN_SCOPES, UNEXPECTED, Loss, Scope, Verdict, judge
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.report.metrics import Ledger, Subject
from memqos.report.reporter import Reporter
from memqos.tracing.records import Cause, Circumstance, Side, Tally, TallyKey, TallyKind
from memqos.units import format_bytes, printable

RECENT_MINUTES = 15
# Even a correct kernel takes a little from a cgroup that is growing. That is counted, not logged.
INCIDENT_BYTES = 2**20
INCIDENT_SECONDS = 60
_CHANGE_SECONDS = 5
_MOST_HELD = 8192
_CAUSES = {cause.value: cause.name.lower() for cause in Cause}
_PATHS = {
    "kswapd": "kswapd",
    "direct": "node-wide direct reclaim",
    "proactive": "memory.reclaim",
    "limit": "reclaim at a shared limit",
    "high": "reclaim at a shared memory.high",
}


@dataclass(slots=True)
class _Held:
    key: TallyKey
    since: float
    scope: Scope
    cgroup: Cgroup | None = None
    pages: int = 0
    nanoseconds: int = 0


@dataclass(slots=True)
class _Breach:
    identity: Identity
    file: str
    began: float = field(default_factory=time.monotonic)
    reported: bool = False
    size: int = 0
    short_cgroup: str = ""
    mglru: bool = False
    causes: Counter[str] = field(default_factory=Counter)
    actors: Counter[str] = field(default_factory=Counter)


class Accounts:
    def __init__(
        self,
        registry: Registry,
        auditor: Auditor,
        stalls: Stalls,
        ledger: Ledger,
        reporter: Reporter,
    ) -> None:
        self._registry, self._auditor, self._stalls = registry, auditor, stalls
        self._ledger, self._reporter = ledger, reporter
        self._held: dict[bytes, _Held] = {}
        self._breaches: dict[tuple[Subject, Verdict], _Breach] = {}
        self._minutes: dict[int, dict[Subject, Counter[str]]] = {}

    def book(self, tallies: list[tuple[TallyKey, Tally]], patience: float) -> None:
        """`patience` is how long a tally may wait for its container's name."""
        now = time.monotonic()
        for key, tally in tallies:
            if (held := self._held.get(bytes(key))) is None:
                scope = self._registry.scope(key.cgroup, key.limiter)
                held = self._held[bytes(key)] = _Held(TallyKey.from_buffer_copy(key), now, scope)
            held.pages += tally.pages
            held.nanoseconds += tally.nanoseconds
        crowded = len(self._held) > _MOST_HELD
        for name, held in list(self._held.items()):
            held.cgroup = self._registry.find(held.key.cgroup) or held.cgroup
            identity = self._registry.identify(held.cgroup)
            named = identity.is_complete or not held.key.cgroup
            if named or crowded or now - held.since >= patience:
                del self._held[name]
                self._book(held, identity)
        self._report_breaches(now)

    def recent(self, subject: Subject) -> dict[str, int]:
        """Bytes by verdict."""
        self._this_minute()
        return dict(
            sum((each.get(subject, Counter()) for each in self._minutes.values()), Counter())
        )

    def _this_minute(self) -> dict[Subject, Counter[str]]:
        minute = int(time.monotonic() // 60)
        if minute not in self._minutes:
            self._minutes = {m: v for m, v in self._minutes.items() if m > minute - RECENT_MINUTES}
            self._minutes[minute] = defaultdict(Counter)
        return self._minutes[minute]

    def _book(self, held: _Held, identity: Identity) -> None:
        key, subject = held.key, identity.subject
        size, seconds = held.pages * mmap.PAGESIZE, held.nanoseconds / 1e9
        scope = held.scope
        if not key.cgroup and key.cause in (Cause.LIMIT, Cause.HIGH):
            scope = Scope.CONTAINER  # Outside Kubernetes, a limit is taken to be the cgroup's own.
        window = self._stalls.window(identity)

        if key.kind == TallyKind.RECLAIM:
            self._ledger.add(metrics.RECLAIMED, subject, size, _CAUSES[key.cause], scope)
            window.reclaimed += size
            window.reclaimed_by_own_limit += size * (scope in OWN_SCOPES)
            self._judge(key, identity, scope, size)
        elif key.kind == TallyKind.STALL:
            self._ledger.add(metrics.STALLED, subject, seconds, scope)
            window.stalled += seconds
            if scope not in OWN_SCOPES:
                self._ledger.add(metrics.CAUSED, subject, size, scope)
        else:
            self._ledger.add(metrics.THROTTLED, subject, seconds)
            if key.kind == TallyKind.HIGH_SLEEP:
                window.asleep += seconds
            else:
                window.stalled += seconds

    def _judge(self, key: TallyKey, identity: Identity, scope: Scope, size: int) -> None:
        file = "memory.min" if key.side == Side.UNDER_HARD else "memory.low"
        under_floor = key.side >= Side.UNDER_SOFT
        faulty = self._find_fault(key, identity, file) if under_floor else ""
        verdict = judge(
            Loss(
                scope,
                key.side,
                key.circumstances,
                has_request=self._may_have_request(identity),
                files_delivered=not key.short_cgroup,
                audit_found_fault=bool(faulty),
                promise_changing=under_floor and self._is_changing(identity),
            )
        )
        subject = identity.subject
        self._ledger.add(metrics.JUDGED, subject, size, verdict)
        self._this_minute()[subject][verdict.value] += size
        if verdict not in UNEXPECTED:
            return
        self._ledger.add(metrics.UNEXPECTED, subject, size, verdict)
        breach = self._breaches.setdefault((subject, verdict), _Breach(identity, file))
        breach.size += size
        breach.short_cgroup = faulty
        breach.mglru = bool(key.circumstances & Circumstance.ON_MGLRU)
        breach.causes[_CAUSES[key.cause]] += size
        if actor := self._registry.identify(self._registry.find(key.actor)).subject.name:
            breach.actors[actor] += size

    def _may_have_request(self, identity: Identity) -> bool:
        if identity.container:
            return identity.container.memory_request > 0
        cgroup = identity.cgroup
        unknown_pod = cgroup is not None and bool(cgroup.place.container_id) and not identity.pod
        return unknown_pod and cgroup is not None and cgroup.place.qos != "BestEffort"

    def _is_changing(self, identity: Identity) -> bool:
        kubelet = self._registry.state.kubelet
        resized_at = self._registry.resized_at.get(identity.pod.uid) if identity.pod else None
        return (
            bool(kubelet.problem)
            or 0 <= time.time() - kubelet.started_at < _CHANGE_SECONDS
            or (resized_at is not None and time.monotonic() - resized_at < _CHANGE_SECONDS)
        )

    def _find_fault(self, key: TallyKey, identity: Identity, file: str) -> str:
        """The cgroup that the kernel saw fall short, or else the lowest that the audit faults."""
        limiter, short = self._registry.find(key.limiter), self._registry.find(key.short_cgroup)
        if short and self._auditor.had_fault(short.path, file):
            return short.path
        path = identity.cgroup.path if identity.cgroup else ""
        while path and path != (limiter and limiter.path):
            if self._auditor.had_fault(path, file):
                return path
            path = parent_path(path)
        return ""

    def _report_breaches(self, now: float) -> None:
        """One incident at once, and then one a minute for as long as it goes on."""
        for (subject, verdict), breach in list(self._breaches.items()):
            over = now - breach.began >= INCIDENT_SECONDS
            if breach.size >= INCIDENT_BYTES and (over or not breach.reported):
                self._reporter.report(_incident(breach, verdict), breach.identity.pod)
                self._breaches[subject, verdict] = _Breach(breach.identity, breach.file, now, True)
            elif over:
                del self._breaches[subject, verdict]


def _incident(breach: _Breach, verdict: Verdict) -> Incident:
    cause = breach.causes.most_common(1)[0][0]
    lru = "mglru" if breach.mglru else "classic"
    actors = [name for name, _ in breach.actors.most_common(3)]
    message = f"Lost {format_bytes(breach.size)} from under its {breach.file} to {_PATHS[cause]}"
    message += f", driven by {', '.join(actors)}. " if actors else ". "
    if verdict is Verdict.MISCONFIGURED:
        message += f"{breach.file} of {printable(breach.short_cgroup)} does not deliver the floor."
    else:
        blamed = "MGLRU" if breach.mglru else "classic LRU"
        message += f"The files were right, and the kernel's {blamed} did not honour them."
    return Incident(
        time=time.time(),
        kind=IncidentKind.UNEXPECTED_RECLAIM,
        **breach.identity.subject.fields(),
        message=message,
        details={
            "verdict": verdict.value,
            "bytes": breach.size,
            "file": breach.file,
            "cgroup": breach.short_cgroup or None,
            "cause": cause,
            "lru": lru,
            "driven_by": actors,
        },
    )
