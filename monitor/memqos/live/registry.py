"""Who is who on the node, including those that have just gone."""

import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from memqos.cgroups.files import Mount, read_keyed
from memqos.cgroups.layout import Role, kubepods_paths, locate
from memqos.cgroups.tree import Cgroup, read_cgroup
from memqos.kube.pod import Container, Pod
from memqos.node import NodeState, PodView, Write, join_pod, name_container, reserved_paths
from memqos.policy.verdicts import Scope
from memqos.report.metrics import Subject
from memqos.survey import scan_cgroups
from memqos.tracing.records import ChangeKind
from memqos.tracing.tracer import Change

GONE_POD_SECONDS = 600
_GONE_PODS = 512
_GONE_CGROUP_SECONDS = 10  # Its last tallies are read within two, and then keep it themselves.
_GONE_CGROUPS = 2048
_SCOPES = {Role.KUBEPODS: Scope.KUBEPODS, Role.QOS: Scope.KUBEPODS, Role.POD: Scope.POD}
_Key = TypeVar("_Key")


class Identity(NamedTuple):
    cgroup: Cgroup | None = None
    pod: Pod | None = None
    container: Container | None = None

    @property
    def subject(self) -> Subject:
        if self.pod:
            return Subject.of(self.pod, self.container.name if self.container else "")
        return Subject(qos_class=(self.cgroup and self.cgroup.place.qos) or "")

    @property
    def is_complete(self) -> bool:
        """False while more may be learnt. A sandbox never gets a name."""
        if self.cgroup is None:
            return False
        if self.cgroup.place.role is Role.CONTAINER:
            return self.container is not None
        return self.pod is not None or not self.cgroup.place.pod_uid


class Registry:
    def __init__(self, mount: Mount, state: NodeState) -> None:
        self.mount, self.state = mount, state
        self.pods: dict[str, Pod] = {}
        self.gone_pods: dict[str, tuple[Pod, float]] = {}
        self.by_id: dict[int, Cgroup] = {}
        self.gone_cgroups: dict[int, tuple[Cgroup, float]] = {}
        self.resized_at: dict[str, float] = {}
        # Ids only grow. What an older cgroup's files had counted before the daemon is not news.
        self.newest_at_start = 0
        self._by_pod: dict[str, dict[int, Cgroup]] = defaultdict(dict)
        self._earlier_runs: dict[str, dict[str, str]] = {}  # Pod, container id: container name.
        # For the caller to take.
        self.touched_pods: set[str] = set()  # "" stands for the cgroups above the pods.
        self.removed_ids: list[int] = []
        self.written_directly: set[str] = set()
        self.may_have_moved = False  # Something that looks like another kubepods was made.

    def view(self, pod: Pod) -> PodView:
        return join_pod(pod, self.cgroups_of(pod.uid))

    def cgroups_of(self, pod_uid: str) -> list[Cgroup]:
        return list(self._by_pod.get(pod_uid, {}).values())

    def find(self, cgroup_id: int) -> Cgroup | None:
        gone = self.gone_cgroups.get(cgroup_id)
        return gone[0] if gone else self.by_id.get(cgroup_id)

    def identify(self, cgroup: Cgroup | None) -> Identity:
        uid = cgroup.place.pod_uid if cgroup else ""
        pod = self.pods.get(uid) or self.gone_pods.get(uid, (None,))[0]
        if not cgroup or not pod or cgroup.place.role is not Role.CONTAINER:
            return Identity(cgroup, pod)
        name = self._earlier_runs.get(uid, {}).get(cgroup.place.container_id)
        earlier = next((each for each in pod.containers if each.name == name), None)
        return Identity(cgroup, pod, earlier or name_container(pod, cgroup))

    def has_processes(self, cgroup: Cgroup) -> bool:
        return bool((read_keyed(self.mount, cgroup.path, "cgroup.events") or {}).get("populated"))

    def scope(self, cgroup_id: int, limiter_id: int) -> Scope:
        if limiter_id == 0:
            return Scope.NODE
        limiter = self.find(limiter_id)
        if limiter is None:
            return Scope.CONTAINER if limiter_id == cgroup_id else Scope.NODE
        if limiter.place.pod_uid and limiter.place.role is not Role.POD:
            return Scope.CONTAINER
        return _SCOPES.get(limiter.place.role, Scope.NODE)

    def update_pods(self, pods: dict[str, Pod], deleted: Iterable[Pod]) -> list[Pod]:
        """Returns those that are new, changed or deleted."""
        now = time.monotonic()
        changed = [pod for uid, pod in pods.items() if self.pods.get(uid) is not pod]
        gone = {pod.uid: pod for pod in (*self.pods.values(), *deleted) if pod.uid not in pods}
        for pod in (*changed, *gone.values()):
            self.gone_pods.pop(pod.uid, None)
            self.touched_pods.add(pod.uid)
            if before := self.pods.get(pod.uid):
                self._note_differences(before, pod, now)
        self.gone_pods |= {uid: (pod, now) for uid, pod in gone.items()}
        self.pods, self.state.pods = pods, list(pods.values())
        return [*changed, *gone.values()]

    def rescan(self) -> None:
        before = self.by_id
        scan_cgroups(self.mount, self.state)
        present = {cgroup.id: cgroup for cgroup in self.state.cgroups.values()}
        for cgroup in list(before.values()):
            if cgroup.id not in present:
                self._remove(cgroup)
        for cgroup in present.values():
            self._put(cgroup)

    def apply(self, changes: Iterable[Change]) -> None:
        """Records say where to look. The files have the last word while there are any."""
        stale: dict[int, None] = {}
        for change in changes:
            known = self.by_id.get(change.cgroup)
            if change.kind == ChangeKind.BORN and known is None:
                self._born(change)
            elif known and change.kind == ChangeKind.REMOVED:
                self._remove(known)
            elif known and change.kind == ChangeKind.WRITTEN:
                self._written(known, change)
            stale[change.cgroup] = None
        self.reread(cgroup for each in stale if (cgroup := self.by_id.get(each)))

    def reread(self, cgroups: Iterable[Cgroup]) -> None:
        for cgroup in list(cgroups):
            current = read_cgroup(self.mount, cgroup.path, self.state.kubepods)
            if current and current.id == cgroup.id:
                self._put(current)

    def expire(self) -> None:
        for uid in _expired(self.gone_pods, GONE_POD_SECONDS, _GONE_PODS):
            self._earlier_runs.pop(uid, None)
            self.resized_at.pop(uid, None)
        _expired(self.gone_cgroups, _GONE_CGROUP_SECONDS, _GONE_CGROUPS)

    def _note_differences(self, before: Pod, pod: Pod, now: float) -> None:
        sizes = [[each.memory_request for each in one.containers] for one in (before, pod)]
        if before.resizing != pod.resizing or sizes[0] != sizes[1][: len(sizes[0])]:
            self.resized_at[pod.uid] = now
        # The status names only a container's last two runs.
        kept = {run for each in pod.containers for run in each.ids}
        dropped = {r: each.name for each in before.containers for r in each.ids if r not in kept}
        if dropped:
            earlier = self._earlier_runs.get(pod.uid, {}) | dropped
            self._earlier_runs[pod.uid] = dict(list(earlier.items())[-16:])

    def _born(self, change: Change) -> None:
        state, path = self.state, change.path
        place = locate(path, state.kubepods)
        watched = (state.kubepods, *reserved_paths(state.kubelet.settings, state.kubepods).values())
        if place.role is Role.OUTSIDE and not any(f"{w}/".startswith(f"{path}/") for w in watched):
            candidates = kubepods_paths(state.kubelet.settings.cgroup_root)
            self.may_have_moved |= any(each in path for each in candidates)
        elif place.role is not Role.NESTED:
            self._put(Cgroup(change.cgroup, path, place, {}))

    def _written(self, cgroup: Cgroup, change: Change) -> None:
        self._put(structs.replace(cgroup, values=cgroup.values | {change.file: change.after}))
        write = Write(change.at, change.pid, change.process, change.before, change.after)
        self.state.writes.setdefault(cgroup.path, {})[change.file] = write
        self.state.unit_values.pop(cgroup.path, None)
        if change.pid != 1:  # What systemd writes is what it holds.
            self.written_directly.add(cgroup.path)

    def _put(self, cgroup: Cgroup) -> None:
        if self.by_id.get(cgroup.id) == cgroup:
            return
        predecessor = self.state.cgroups.get(cgroup.path)
        if predecessor and predecessor.id > cgroup.id:  # An old record, read after a scan.
            self.gone_cgroups[cgroup.id] = (cgroup, time.monotonic())
            return
        self.by_id[cgroup.id] = self.state.cgroups[cgroup.path] = cgroup
        self._by_pod[cgroup.place.pod_uid][cgroup.id] = cgroup
        self.touched_pods.add(cgroup.place.pod_uid)

    def _remove(self, cgroup: Cgroup) -> None:
        state, uid = self.state, cgroup.place.pod_uid
        del self.by_id[cgroup.id], self._by_pod[uid][cgroup.id]
        if not self._by_pod[uid]:
            del self._by_pod[uid]
        if state.cgroups.get(cgroup.path, cgroup).id == cgroup.id:
            tables = (state.cgroups, state.usage, state.score_adjs, state.unit_values, state.writes)
            for table in (*tables, state.corrected):
                table.pop(cgroup.path, None)
        self.gone_cgroups[cgroup.id] = (cgroup, time.monotonic())
        self.touched_pods.add(uid)
        self.removed_ids.append(cgroup.id)


def _expired(table: dict[_Key, tuple[Any, float]], seconds: float, capacity: int) -> list[_Key]:
    """Drop what is too old or too much from a table of (value, time), oldest first."""
    cutoff = time.monotonic() - seconds
    excess = len(table) - capacity
    keys = [
        key for index, (key, (_, at)) in enumerate(table.items()) if index < excess or at < cutoff
    ]
    for key in keys:
        del table[key]
    return keys
