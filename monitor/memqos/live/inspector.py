"""Reads, a little at a time, what no trace announces: scores, systemd's properties and usage."""

import logging
import time
from collections import deque
from itertools import islice

from memqos.cgroups.layout import is_systemd
from memqos.cgroups.units import Systemd
from memqos.errors import MemqosError
from memqos.kernel import probe_kernel
from memqos.live.auditor import Auditor
from memqos.live.registry import Registry
from memqos.policy.findings import Kind
from memqos.policy.risks import is_short_of_memory
from memqos.survey import read_scores, read_shortage, read_units, read_usages

log = logging.getLogger(__name__)

_BUDGET_SECONDS = 0.05
_UNITS_AT_ONCE = 8
_SHORTAGE_SECONDS = 60
_SUSPECTS_AT_ONCE = 8


class Inspector:
    def __init__(self, registry: Registry, auditor: Auditor, guarding: bool) -> None:
        self._registry, self._state, self._auditor = registry, registry.state, auditor
        self._guarding = guarding
        self._systemd: Systemd | None = None
        self._round: deque[str] = deque()
        self._shortage_read_at = -float(_SHORTAGE_SECONDS)
        self.waiting: dict[str, None] = {}

    def work(self) -> None:
        """Each tick: the pods that have changed, and the units that someone wrote behind."""
        deadline = time.monotonic() + _BUDGET_SECONDS
        while self.waiting and time.monotonic() < deadline:
            uid = next(iter(self.waiting))
            del self.waiting[uid]
            self._inspect(uid)
        self._read_units()

    def patrol(self) -> None:
        """Every few seconds: the node, the next pod in turn, and those whose findings may clear."""
        registry, state = self._registry, self._state
        self._round = self._round or deque(registry.pods)
        if self._round:
            self.waiting[self._round.popleft()] = None
        suspects = (
            finding
            for finding in self._auditor.findings
            if finding.kind in (Kind.UNIT_PROPERTY_MISMATCH, Kind.OOM_SCORE_ADJ)
        )
        for finding in islice(suspects, _SUSPECTS_AT_ONCE):
            if cgroup := state.cgroups.get(finding.cgroup or ""):
                self.waiting[cgroup.place.pod_uid] = None
                if finding.kind is Kind.UNIT_PROPERTY_MISMATCH:
                    registry.written_directly.add(cgroup.path)

        kernel, was_short = probe_kernel(registry.mount), is_short_of_memory(state)
        views = []
        if time.monotonic() - self._shortage_read_at > _SHORTAGE_SECONDS:
            views = [audit.view for audit in self._auditor.pods.values()]
        read_shortage(registry.mount, state, views)
        is_short = is_short_of_memory(state)
        if views and is_short:
            self._shortage_read_at = time.monotonic()
        if kernel != state.kernel or was_short != is_short or (views and is_short):
            state.kernel = kernel
            registry.touched_pods.add("")

    def _inspect(self, uid: str) -> None:
        registry, state = self._registry, self._state
        if (pod := registry.pods.get(uid)) is None:
            return
        paths = [cgroup.path for cgroup in registry.cgroups_of(uid)]
        before = [(state.score_adjs.get(path), state.usage.get(path)) for path in paths]
        registry.reread(registry.cgroups_of(uid))
        read_scores(registry.mount, state, registry.view(pod))
        if self._guarding and any("memory.min" in state.corrected.get(path, ()) for path in paths):
            read_usages(registry.mount, state, paths)
        after = [(state.score_adjs.get(path), state.usage.get(path)) for path in paths]
        # Most readings are as promised, and touching a pod costs an audit of the whole node.
        if before != after and self._auditor.is_outdated(pod):
            registry.touched_pods.add(uid)

    def _read_units(self) -> None:
        registry, state = self._registry, self._state
        if not is_systemd(state.kubepods):
            registry.written_directly.clear()
        paths = list(islice(registry.written_directly, _UNITS_AT_ONCE))
        if not paths:
            return
        registry.written_directly.difference_update(paths)
        self._systemd = self._systemd or Systemd.connect()
        if self._systemd is None:
            registry.written_directly.clear()
            return
        try:
            read_units(self._systemd, state, paths)
        except MemqosError as error:
            log.warning("%s", error)
        suspected = {finding.cgroup for finding in self._auditor.findings}
        for path in paths:
            cgroup, stored = state.cgroups.get(path), state.unit_values.get(path, {})
            if cgroup and (path in suspected or not stored.items() <= cgroup.values.items()):
                registry.touched_pods.add(cgroup.place.pod_uid)
