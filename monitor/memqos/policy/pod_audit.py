"""One pod's cgroups against its promise, and the floor that each container can count on."""

from collections.abc import Iterator

from msgspec import Struct

from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.kube.pod import Container
from memqos.node import NodeState, PodView
from memqos.policy.findings import PROTECTION_FILES, Finding, Kind, Severity, about, amount, show
from memqos.policy.intent import (
    ANNOTATION,
    MIB,
    PodIntent,
    cache_headroom,
    intend_pod,
    is_overridden,
)
from memqos.policy.mismatch import Expectation, History, explain_mismatch, unit_mismatches
from memqos.policy.promise import PodPromise, Values, promise_pod, protection_file

_DEFAULTS: Values = {"memory.min": 0, "memory.low": 0, "memory.high": "max", "memory.oom.group": 0}


class Floor(Struct, frozen=True):
    """What a container was promised, after any opt-out or guard."""

    request: int
    file: str | None = None
    size: int = 0


class PodAudit(Struct, frozen=True):
    view: PodView
    promise: PodPromise  # The kubelet's.
    intent: PodIntent  # What enforcing would set, whatever the mode.
    floors: dict[str, Floor]  # A container that is being resized has none yet.
    findings: tuple[Finding, ...]


def audit_pod(view: PodView, state: NodeState, config: Config) -> PodAudit:
    auditor = _Auditor(view, state, config)
    floors = {}
    if not view.pod.resizing:
        floors = {each.name: auditor.floor(each, cgroups[0]) for each, cgroups in view.placed()}
    findings = tuple(auditor.findings(floors))
    return PodAudit(view, auditor.promise, auditor.intent, floors, findings)


class _Auditor:
    def __init__(self, view: PodView, state: NodeState, config: Config) -> None:
        self.view, self.state, self.pod = view, state, view.pod
        self.enforcing = config.mode == "enforce"
        self.promise = promise_pod(view.pod, state.kubelet.settings, state.machine)
        self.intent = intend_pod(view, state, config)
        self.file = protection_file(view.pod.qos_class, state.kubelet.settings)
        # A container is judged once the status says that it runs: by then its files are written.
        self.running = [
            (container, cgroups)
            for container, cgroups in view.placed()
            if container.is_running_as(cgroups[0].place.container_id)
        ]
        self.made_under_policy = self._has_witness()

    def floor(self, container: Container, cgroup: Cgroup) -> Floor:
        request = container.memory_request
        corrected = self.state.corrected.get(cgroup.path, {})
        file = self.file
        if self.enforcing and self.intent.file in corrected:
            file = self.intent.file
        if file is None:
            return Floor(request)
        if file in corrected:
            return Floor(request, file, int(min(request, amount(corrected[file]))))

        size = int(amount(self.state.machine.read_back(request)))
        in_doubt = self.state.kubelet.doubtful_files or is_overridden(self.pod, container.name)
        if in_doubt and cgroup.values.get(file) != size:
            return Floor(request)
        # Either level may be older than the policy, and then nothing was promised.
        for level, owner in ((cgroup, container), (self.view.cgroup, None)):
            if level and amount(level.values.get(file)) < size:
                history = self._history(level, file, owner)
                if history.predates_policy and not history.was_lowered_from(size):
                    return Floor(request)
        return Floor(request, file, size)

    def findings(self, floors: dict[str, Floor]) -> Iterator[Finding]:
        if self.intent.refusal:
            yield self._finding(
                Kind.CHOICE_REFUSED,
                self.intent.refusal,
                f"Correct or remove the {ANNOTATION} annotation, or the rule under `tiers`.",
            )
        if not self.running or self.pod.resizing or self.pod.terminating:
            return
        if self.view.cgroup:
            yield from self._compare(self.view.cgroup, None)
        for container, cgroups in self.running:
            if not is_overridden(self.pod, container.name):
                yield from self._audit_container(container, cgroups, floors[container.name])
            yield from self._score(container, cgroups[-1])
        yield from self._cache_risk()

    def _has_witness(self) -> bool:
        """Whether something as old as the pod bears this policy's mark, so that the rest must."""
        if self.file is None:
            return False
        marks = [(self.view.cgroup, self.promise.pod)] + [
            (cgroups[0], self.promise.containers[container.name])
            for container, cgroups in self.view.placed()
            if not container.restart_count and not self.pod.resized
        ]
        return any(
            cgroup
            and self.file not in self.state.corrected.get(cgroup.path, {})
            and 0 != promised.get(self.file) == cgroup.values.get(self.file)
            for cgroup, promised in marks
        )

    def _history(self, cgroup: Cgroup, file: str, container: Container | None) -> History:
        born = container.started_at if container and container.running else self.pod.started_at
        older = born is not None and born < self.state.kubelet.started_at
        vouched_for = file == self.file and self.made_under_policy
        # The kubelet's settings can have changed only when it started.
        return History(
            predates_policy=older and not vouched_for,
            resized=self.pod.resized,
            write=self.state.writes.get(cgroup.path, {}).get(file),
        )

    def _compare(self, cgroup: Cgroup, container: Container | None) -> Iterator[Finding]:
        def level(values: PodPromise) -> Values:
            return values.containers[container.name] if container else values.pod

        subject = about(self.pod, container.name if container else None)
        corrected = self.state.corrected.get(cgroup.path, {})
        intended = level(self.intent.values)
        for file, promised in level(self.promise).items():
            actual = cgroup.values.get(file)
            own = self.enforcing and file in corrected and file in PROTECTION_FILES
            expected = intended[file] if own else promised
            if actual not in (None, expected, corrected.get(file)):
                history = self._history(cgroup, file, container)
                expectation = Expectation(cgroup, file, expected, own)
                yield explain_mismatch(expectation, history, subject, self.state)
        yield from unit_mismatches(cgroup, subject, self.state)

    def _audit_container(
        self, container: Container, cgroups: tuple[Cgroup, ...], floor: Floor
    ) -> Iterator[Finding]:
        scope = cgroups[0]
        if scope.place.stray and floor.size:
            yield self._finding(
                Kind.CONTAINER_OUTSIDE_POD,
                "The container's cgroup is not inside its pod's, so the pod's protection and "
                "limit do not reach it.",
                "Give the container runtime the same cgroup driver as the kubelet.",
                Severity.ERROR,
                container,
                scope,
                floor.file,
            )
        found = [each for cgroup in cgroups for each in self._compare(cgroup, container)]
        ignored = [
            each
            for each in found
            if each.kind is Kind.DRIFT and each.actual == _DEFAULTS.get(each.file or "")
        ]
        if ignored and self._runtime_ignores(cgroups, ignored):
            worst = min(ignored, key=lambda each: each.severity is not Severity.ERROR)
            yield self._finding(
                Kind.RUNTIME_IGNORES_SETTINGS,
                "The container runtime did not apply "
                f"{', '.join(dict.fromkeys(str(each.file) for each in ignored))}.",
                "Use containerd, or CRI-O with runc or with crun 1.18 or later.",
                worst.severity,
                container,
                scope,
                worst.file,
                worst.expected,
            )
            found = [each for each in found if each not in ignored]
        yield from found

    def _runtime_ignores(self, cgroups: tuple[Cgroup, ...], missing: list[Finding]) -> bool:
        if any(each.writer for each in missing):
            return False
        scope = cgroups[0]
        untouched = all(scope.values.get(file) == value for file, value in _DEFAULTS.items())
        # Before 1.18, crun wrote its child and left the scope alone.
        only_scope = len(cgroups) > 1 and all(each.cgroup == scope.path for each in missing)
        no_group_kill = len(missing) > 1 and "memory.oom.group" in {each.file for each in missing}
        return only_scope or (untouched and (self.pod.runtime == "docker" or no_group_kill))

    def _score(self, container: Container, cgroup: Cgroup) -> Iterator[Finding]:
        expected = self.promise.containers[container.name]["oom_score_adj"]
        scores = self.state.score_adjs.get(cgroup.path)
        # One process with the right score is enough: servers often raise their workers' own.
        if not scores or expected in scores:
            return
        # A Burstable score follows the request and the capacity as they were at the start.
        may_be_old = self.pod.resized or self._history(cgroup, "", container).predates_policy
        if may_be_old and all(0 < amount(each) < 1000 for each in (expected, scores[0])):
            return
        yield Finding(
            kind=Kind.OOM_SCORE_ADJ,
            severity=Severity.WARNING,
            **about(self.pod, container.name),
            cgroup=cgroup.path,
            file="oom_score_adj",
            expected=expected,
            actual=scores[0],
            message=f"oom_score_adj is {scores[0]}, not {expected}, so a node-wide OOM kill may "
            "not follow the order BestEffort, Burstable, Guaranteed.",
            remedy="Find what sets it in the container or its runtime, then restart the container.",
        )

    def _cache_risk(self) -> Iterator[Finding]:
        floors = {
            container.name: int(amount(cgroups[-1].values.get("memory.min")))
            for container, cgroups in self.running
        }
        for container, cgroups in self.running:
            if floors[container.name] and cache_headroom(self.view, container, floors) < MIB:
                yield self._finding(
                    Kind.PAGE_CACHE_OOM_RISK,
                    f"memory.min ({show(floors[container.name])}) leaves no room under the limit, "
                    "so file I/O that fills the pod gets it OOM-killed instead of reclaimed.",
                    "Set `guard_kubelet_values: true` and enforce, or request less than the limit.",
                    Severity.WARNING,
                    container,
                    cgroups[-1],
                    "memory.min",
                )

    def _finding(
        self,
        kind: Kind,
        message: str,
        remedy: str,
        severity: Severity = Severity.WARNING,
        container: Container | None = None,
        cgroup: Cgroup | None = None,
        file: str | None = None,
        expected: int | str | None = None,
    ) -> Finding:
        return Finding(
            kind=kind,
            severity=severity,
            **about(self.pod, container.name if container else None),
            cgroup=cgroup.path if cgroup else None,
            file=file,
            expected=expected,
            actual=cgroup.values.get(file) if cgroup and file else None,
            message=message,
            remedy=remedy,
        )
