"""The daemon's side of enforcement. In observe mode it only reads the journal."""

import logging
import time

from memqos.config import Config
from memqos.enforce.enforcer import TRUCE_SECONDS, Enforcer, Rivalry
from memqos.enforce.journal import Journal
from memqos.enforce.writer import Outcome, Result
from memqos.errors import MemqosError
from memqos.live.registry import Registry
from memqos.policy.audit import Audit
from memqos.policy.corrections import EXPLANATIONS, Plan, plan_corrections
from memqos.policy.findings import Finding, Kind, Severity, show
from memqos.report import metrics
from memqos.report.incident import Incident, IncidentKind
from memqos.report.metrics import NODE, Ledger
from memqos.report.reporter import Reporter
from memqos.units import format_duration, printable

log = logging.getLogger(__name__)

_SLICE_SECONDS = 0.5  # Of writing, after which the loop gets a turn.
_RECHECK_SECONDS = 2.0


class Corrector:
    def __init__(self, config: Config, registry: Registry, ledger: Ledger, reporter: Reporter):
        self._config, self._registry, self._state = config, registry, registry.state
        self._ledger, self._reporter = ledger, reporter
        self._journal = Journal(config.state_dir)
        self._enforcer = Enforcer(registry.mount, self._journal)
        self._stuck: set[str] = set()
        self._withheld: tuple[str, ...] = ()
        self.findings: list[Finding] = []
        self.due_at = float("inf")
        self.is_busy = False

    def follow_journal(self) -> bool:
        """Notice what `memqos apply` or `memqos undo` did."""
        if not self._journal.reload():
            return False
        self._state.corrected = self._journal.values(self._state.cgroups)
        self._registry.touched_pods.update(("", *self._registry.pods))
        return True

    def note_throttled(self, stuck_for: dict[str, float]) -> None:
        allowed = self._config.relieve_throttling_after_seconds
        stuck = {path for path, seconds in stuck_for.items() if 0 < allowed <= seconds}
        if stuck - self._stuck:
            self._registry.touched_pods.add("")
        self._stuck = stuck

    def correct(self, audit: Audit, doubt: str) -> None:
        self.due_at, self.is_busy = float("inf"), False
        if self._config.mode != "enforce":
            return
        if doubt:
            plan = Plan(withheld=(doubt,))
            self.due_at = time.monotonic() + _RECHECK_SECONDS
        else:
            plan = plan_corrections(audit, self._state, self._config, self._stuck)
        self._announce_withheld(plan.withheld)
        try:
            self._carry_out(plan)
        except MemqosError as error:
            self._announce_withheld((*plan.withheld, str(error)))
            self.due_at = time.monotonic() + _RECHECK_SECONDS
        now = time.monotonic()
        truces = [each for each in self._enforcer.rivalries.values() if each.truce_until > now]
        self.findings = list(map(self._describe_rival, truces))
        self.due_at = min(self.due_at, self._enforcer.due_at, *(t.truce_until for t in truces))

    def _carry_out(self, plan: Plan) -> None:
        with self._journal.locked(wait=False) as locked:
            # If a command holds the lock, or has just written, this plan is out of date.
            if not locked or self.follow_journal():
                self.due_at = time.monotonic() + _SLICE_SECONDS
                return
            deadline = time.monotonic() + _SLICE_SECONDS
            for outcome in self._enforcer.carry_out(plan, self._state):
                self._take_in(outcome)
                if time.monotonic() > deadline:
                    self.due_at, self.is_busy = deadline, True
                    break
            self._journal.compact(self._state.cgroups)

    def _take_in(self, outcome: Outcome) -> None:
        correction, state = outcome.correction, self._state
        cgroup = state.cgroups[correction.cgroup]
        if entry := self._journal.entries.get((cgroup.id, correction.file)):
            state.corrected.setdefault(cgroup.path, {})[entry.file] = entry.new
        self._registry.reread([cgroup])
        self._registry.touched_pods.add(cgroup.place.pod_uid)
        if outcome.result is Result.SKIPPED:
            return
        state.unit_values.pop(cgroup.path, None)
        self._ledger.add(metrics.CORRECTIONS, NODE, 1, correction.reason, outcome.result)
        verb = "Changed" if outcome.took_effect else "Did not change"
        incident = Incident(
            time=time.time(),
            kind=IncidentKind.CORRECTION,
            **self._registry.identify(cgroup).subject.fields(),
            message=f"{verb} {correction.file} of the {cgroup.place.role} cgroup from "
            f"{show(correction.old)} to {show(correction.new)}: "
            f"{EXPLANATIONS[correction.reason]}. {outcome.note}".strip(),
            details={
                "cgroup": correction.cgroup,
                "file": correction.file,
                "old": correction.old,
                "new": correction.new,
                "reason": correction.reason.value,
                "result": outcome.result.value,
            },
        )
        self._reporter.report(incident)

    def _announce_withheld(self, reasons: tuple[str, ...]) -> None:
        for reason in reasons:
            if reason not in self._withheld:
                log.warning("Corrections are withheld: %s", printable(reason))
        self._withheld = reasons

    def _describe_rival(self, rivalry: Rivalry) -> Finding:
        correction, rival = rivalry.correction, rivalry.rival
        who = f"{printable(rival.process)} (PID {rival.pid})" if rival else "Another writer"
        return Finding(
            kind=Kind.COMPETING_WRITER,
            severity=Severity.WARNING,
            **self._registry.identify(self._state.cgroups.get(correction.cgroup)).subject.fields(),
            cgroup=correction.cgroup,
            file=correction.file,
            expected=correction.new,
            actual=correction.old,
            message=f"{who} keeps changing {correction.file} back, so memqos leaves it alone for "
            f"{format_duration(TRUCE_SECONDS)}.",
            remedy="Stop that writer, or annotate the pod `memqos.io/protection: unmanaged`.",
            writer=rival,
        )
