"""Carries out plans: patiently, in order, at a limited rate and without fighting anyone."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from memqos.cgroups.files import Mount
from memqos.enforce.journal import Journal, Key
from memqos.enforce.writer import Outcome, Result, Writer
from memqos.node import NodeState, Write
from memqos.policy.corrections import Correction, Hazard, Plan

MOST_REVERSALS = 3
REVERSAL_SECONDS = 600
TRUCE_SECONDS = 1800
BURST = 200
PER_SECOND = 20
_RETRY_SECONDS = {Result.FAILED: 30, Result.SKIPPED: 30}
_NEVER = float("inf")


@dataclass(slots=True)
class Rivalry:
    correction: Correction
    reversals: list[float] = field(default_factory=list)
    rival: Write | None = None
    truce_until: float = 0.0


class Enforcer:
    def __init__(self, mount: Mount, journal: Journal) -> None:
        self._journal = journal
        self._writer = Writer(mount, journal)
        self.rivalries: dict[Key, Rivalry] = {}
        self.due_at = _NEVER  # When a correction that had to wait can be made.
        self.rate_limited = False
        self._wanted_since: dict[tuple[Key, bool], float] = {}
        self._retry_at: dict[Correction, float] = {}
        self._tokens, self._counted_at = float(BURST), time.monotonic()

    def carry_out(self, plan: Plan, state: NodeState) -> Iterator[Outcome]:
        """The caller holds the journal's lock, and may stop early."""
        now = time.monotonic()
        self._prune(plan, state, now)
        self.due_at, self.rate_limited = _NEVER, False
        stopped: list[Correction] = []
        for correction in plan.corrections:
            ready_at = self._ready_at(correction)
            if ready_at <= time.monotonic() and not self._has_token():
                # The rest waits too, which keeps the order.
                self.due_at, self.rate_limited = time.monotonic() + 1, True
                return
            if ready_at > time.monotonic():
                self.due_at = min(self.due_at, ready_at)
                if correction.old != correction.new:
                    stopped.append(correction)
                continue
            if any(_depends_on(correction, earlier) for earlier in stopped):
                continue
            if self._gives_up(correction, state.writes):
                outcome = Outcome(correction, Result.ABANDONED, "Someone keeps changing it back.")
            else:
                self._tokens -= 1
                outcome = self._writer.apply(correction, state.kubepods)
            if not outcome.took_effect and correction.old != correction.new:
                stopped.append(correction)
            if delay := _RETRY_SECONDS.get(outcome.result):
                self._retry_at[correction] = time.monotonic() + delay
                self.due_at = min(self.due_at, self._retry_at[correction])
            yield outcome

    def _prune(self, plan: Plan, state: NodeState, now: float) -> None:
        self._wanted_since = {
            key: self._wanted_since.get(key, now)
            for key in ((_key(each), each.raises) for each in plan.corrections)
        }
        self._retry_at = {c: self._retry_at[c] for c in plan.corrections if c in self._retry_at}
        self.rivalries = {
            key: rivalry
            for key, rivalry in self.rivalries.items()
            if rivalry.correction.cgroup in state.cgroups
            and now < max(rivalry.truce_until, rivalry.reversals[-1] + REVERSAL_SECONDS)
        }

    def _has_token(self) -> bool:
        now = time.monotonic()
        self._tokens = min(BURST, self._tokens + (now - self._counted_at) * PER_SECOND)
        self._counted_at = now
        return self._tokens >= 1

    def _ready_at(self, correction: Correction) -> float:
        rivalry = self.rivalries.get(_key(correction))
        return max(
            self._wanted_since[_key(correction), correction.raises] + correction.patience,
            self._retry_at.get(correction, 0.0),
            rivalry.truce_until if rivalry else 0.0,
        )

    def _gives_up(self, correction: Correction, writes: Mapping[str, Mapping[str, Write]]) -> bool:
        if correction.hazard is Hazard.STARTING:  # The runtime's own writes are no rivalry.
            return False
        last = self._journal.entries.get(_key(correction))
        if last is None or last.new == correction.old or correction in self._retry_at:
            return False
        now = time.monotonic()
        rivalry = self.rivalries.setdefault(_key(correction), Rivalry(correction))
        rivalry.correction = correction
        rivalry.rival = writes.get(correction.cgroup, {}).get(correction.file) or rivalry.rival
        rivalry.reversals = [at for at in rivalry.reversals if now - at < REVERSAL_SECONDS] + [now]
        if len(rivalry.reversals) < MOST_REVERSALS:
            return False
        rivalry.truce_until = now + TRUCE_SECONDS
        return True


def _key(correction: Correction) -> Key:
    return correction.cgroup_id, correction.file


def _depends_on(later: Correction, earlier: Correction) -> bool:
    """Whether making `later` without `earlier` would take protection from someone."""
    if later.file == "memory.high" or earlier.file == "memory.high":
        return False
    is_under = f"{later.cgroup}/".startswith(f"{earlier.cgroup}/")
    if later.raises:  # It would overcommit an ancestor, unless that is only waiting on the kubelet.
        return is_under and earlier.file == later.file and not earlier.patience
    if earlier.raises:  # It would drop the old protection before the new is in place.
        return is_under and earlier.file != later.file
    return earlier.file == later.file and earlier.cgroup.startswith(f"{later.cgroup}/")
