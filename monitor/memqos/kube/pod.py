"""What memqos keeps of a pod, and the arithmetic that Kubernetes does on it."""

import functools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from msgspec import Struct, structs

from memqos.errors import MemqosError
from memqos.kube.quantity import parse_quantity
from memqos.units import quoted

ContainerKind = Literal["app", "init", "sidecar", "ephemeral"]

CRITICAL_PRIORITY = 2_000_000_000
CONFIG_HASH = "kubernetes.io/config.hash"
CONFIG_MIRROR = "kubernetes.io/config.mirror"
CONFIG_SOURCE = "kubernetes.io/config.source"
_KEPT_ANNOTATIONS = (
    "memqos.io/",
    CONFIG_HASH,
    CONFIG_MIRROR,
    CONFIG_SOURCE,
    "unified-cgroup.crio.io",
    "io.kubernetes.cri-o.UnifiedCgroup",
    "run.oci.systemd.subgroup",
)
_CONFIG_HASH_FORM = re.compile(r"[0-9a-f]{32}")
_NRI_DOMAIN = ".nri.io"
CONTAINER_LISTS: dict[str, ContainerKind] = {
    "initContainers": "init",
    "containers": "app",
    "ephemeralContainers": "ephemeral",
}
_NOTHING: Mapping[str, Any] = {}


class QosClass(StrEnum):
    GUARANTEED = "Guaranteed"
    BURSTABLE = "Burstable"
    BEST_EFFORT = "BestEffort"


class Resources(Struct, frozen=True):
    """Memory in bytes and CPU in millicores. 0 means unset."""

    memory_request: int = 0
    memory_limit: int = 0
    cpu_request: int = 0
    cpu_limit: int = 0


class Container(Struct, frozen=True):
    """Figures are those that were actuated, not those of a resize that is still pending."""

    name: str
    kind: ContainerKind = "app"
    memory_request: int = 0
    memory_limit: int = 0
    cpu_request: int = 0
    cpu_limit: int = 0
    ids: tuple[str, ...] = ()  # The current one first, then the previous run's.
    running: bool = False
    started_at: float | None = None
    restart_count: int = 0
    has_devices: bool = False  # From a device plugin or a resource claim.

    def is_running_as(self, container_id: str) -> bool:
        return self.running and self.ids[:1] == (container_id,)


class Pod(Struct, frozen=True, kw_only=True):
    uid: str = ""  # As in the cgroup's name: for a static pod, its config hash.
    api_uid: str = ""
    namespace: str = "default"
    name: str = ""
    qos_class: QosClass = QosClass.BEST_EFFORT
    class_is_reported: bool = False  # The class comes from the status, not from the spec.
    containers: tuple[Container, ...] = ()
    memory_request: int = 0  # With overhead.
    memory_limit: int = 0  # With overhead; 0 unless it bounds every container.
    cpu_request: int = 0
    # The kubelet's QoS sums read the spec, even while a resize is deferred or infeasible.
    desired_memory_request: int = 0
    pod_level: Resources | None = None  # spec.resources
    overhead: Resources = Resources()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    priority: int = 0
    priority_class: str = ""
    static: bool = False
    phase: str = ""
    active: bool = True  # Counts in the QoS sums.
    terminating: bool = False
    started_at: float | None = None
    resizing: bool = False  # A resize is pending or in flight.
    resized: bool = False  # It may have been resized since it was created.
    runtime: str = ""
    eviction_message: str = ""  # Set only if the kubelet evicted it for memory.

    @property
    def critical(self) -> bool:
        """Spared from eviction and swap (pkg/kubelet/types/pod_update.go)."""
        return self.static or self.priority >= CRITICAL_PRIORITY

    @property
    def has_pod_level(self) -> bool:
        return self.pod_level not in (None, Resources())


class _Exact(NamedTuple):
    """Resources in thousandths, because Kubernetes rounds to bytes only after it has summed."""

    memory_request: int = 0
    memory_limit: int = 0
    cpu_request: int = 0
    cpu_limit: int = 0

    def rounded(self) -> tuple[int, int, int, int]:
        return -(-self[0] // 1000), -(-self[1] // 1000), self[2], self[3]


_Figures = Container | Resources | _Exact
_Parts = Sequence[tuple[ContainerKind, _Figures]]


def container_kind(spec_key: str, entry: Mapping[str, Any]) -> ContainerKind:
    kind = CONTAINER_LISTS[spec_key]
    return "sidecar" if kind == "init" and entry.get("restartPolicy") == "Always" else kind


def aggregate(amounts: Iterable[tuple[ContainerKind, int]]) -> int:
    """The most that the containers need at one time (k8s.io/component-helpers, resource)."""
    apps = sidecars = peak = 0
    for kind, amount in amounts:
        if kind == "app":
            apps += amount
        elif kind == "sidecar":
            sidecars += amount
        elif kind == "init":
            peak = max(peak, sidecars + amount)
    return max(peak, apps + sidecars)


def thousandths(quantity: object) -> int:
    """A quantity at the precision that the API server keeps in a resource list."""
    return _thousandths(quantity) if type(quantity) is str else _thousandths.__wrapped__(quantity)


@functools.lru_cache(maxsize=512)
def _thousandths(quantity: object) -> int:
    return 0 if quantity is None else math.ceil(parse_quantity(quantity) * 1000)


def parse_pod(obj: Mapping[str, Any]) -> Pod:
    """Read a v1 Pod, with or without a status."""
    try:
        return _parse_pod(obj)
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
        raise MemqosError(
            f"A pod does not have the form of a v1 Pod: {quoted(repr(error))}.",
            "Give pods as `kubectl get pods -o json` prints them.",
        ) from error


def as_seen_with(pod: Pod, *, sidecars: bool, pod_level: bool, ignore_empty_pod_level: bool) -> Pod:
    """The pod as a cluster sees it that has only the features given as True."""
    containers = pod.containers
    if not sidecars:
        containers = tuple(
            structs.replace(each, kind="init") if each.kind == "sidecar" else each
            for each in containers
        )
    block = pod.pod_level if pod_level else None
    if containers != pod.containers or block != pod.pod_level:
        parts = [(container.kind, container) for container in containers]
        total = _total(parts, block, pod.overhead)
        pod = structs.replace(
            pod,
            containers=containers,
            pod_level=block,
            qos_class=pod.qos_class if pod.class_is_reported else _classify(parts, block),
            memory_request=total.memory_request,
            memory_limit=total.memory_limit,
            cpu_request=total.cpu_request,
            desired_memory_request=total.memory_request,
        )
    if block == Resources() and not (ignore_empty_pod_level or pod.class_is_reported):
        # The class was taken from the empty block alone (kubernetes/kubernetes#135082).
        return structs.replace(pod, qos_class=QosClass.BEST_EFFORT)
    return pod


def _classify(parts: _Parts, pod_level: _Figures | None) -> QosClass:
    def is_set(each: _Figures) -> bool:
        return any((each.memory_request, each.memory_limit, each.cpu_request, each.cpu_limit))

    counted = [figures for kind, figures in parts if kind != "ephemeral"]
    if pod_level is not None and is_set(pod_level):
        counted = [pod_level]
    if not any(map(is_set, counted)):
        return QosClass.BEST_EFFORT
    if all(
        each.memory_request == each.memory_limit > 0 and each.cpu_request == each.cpu_limit > 0
        for each in counted
    ):
        return QosClass.GUARANTEED
    return QosClass.BURSTABLE


def _total(parts: _Parts, pod_level: _Figures | None, overhead: _Figures) -> _Exact:
    own = pod_level or _Exact()
    request = own.memory_request or aggregate((k, each.memory_request) for k, each in parts)
    cpu = own.cpu_request or aggregate((k, each.cpu_request) for k, each in parts)
    limit = own.memory_limit
    if not limit and all(each.memory_limit for kind, each in parts if kind != "ephemeral"):
        limit = aggregate((kind, each.memory_limit) for kind, each in parts)
    return _Exact(
        memory_request=request + overhead.memory_request,
        memory_limit=limit and limit + overhead.memory_request,
        cpu_request=cpu + overhead.cpu_request,
    )


def _read_resources(block: Mapping[str, Any] | None, *, limit_is_default: bool = False) -> _Exact:
    if not block:
        return _Exact()
    limits = block.get("limits") or _NOTHING
    requests = block.get("requests") or _NOTHING
    fallback = limits if limit_is_default else _NOTHING
    return _Exact(
        thousandths(requests.get("memory", fallback.get("memory"))),
        thousandths(limits.get("memory")),
        thousandths(requests.get("cpu", fallback.get("cpu"))),
        thousandths(limits.get("cpu")),
    )


def _actuated(desired: _Exact, status: Mapping[str, Any]) -> _Exact:
    if status.get("resources") is not None:
        actual = _read_resources(status["resources"])
    elif status.get("allocatedResources"):
        actual = _read_resources({"requests": status["allocatedResources"]})
        actual = actual._replace(memory_limit=desired.memory_limit, cpu_limit=desired.cpu_limit)
    else:
        return desired
    # A resize cannot remove a limit, so one that only the status has is inherited from the pod.
    return actual._replace(
        memory_limit=desired.memory_limit and actual.memory_limit,
        cpu_limit=desired.cpu_limit and actual.cpu_limit,
    )


def _timestamp(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def _container(
    entry: Mapping[str, Any], kind: ContainerKind, figures: _Exact, status: Mapping[str, Any]
) -> Container:
    resources = entry.get("resources") or _NOTHING
    state = status.get("state") or _NOTHING
    previous = (status.get("lastState") or _NOTHING).get("terminated") or _NOTHING
    ids = (status.get("containerID"), previous.get("containerID"))
    run = state.get("running") or state.get("terminated") or _NOTHING
    return Container(
        str(entry["name"]),
        kind,
        *figures.rounded(),
        ids=tuple(dict.fromkeys(each.rpartition("://")[2] for each in ids if each)),
        running=state.get("running") is not None,
        started_at=_timestamp(run.get("startedAt")),
        restart_count=int(status.get("restartCount") or 0),
        has_devices=bool(resources.get("claims"))
        or any("/" in name for name in resources.get("limits") or ()),
    )


def _eviction_message(status: Mapping[str, Any]) -> str:
    # The condition is set when the eviction starts, the reason only once the pod has stopped.
    for report in (status, *(status.get("conditions") or ())):
        message: str = report.get("message") or ""
        by_kubelet = report.get("reason") in ("Evicted", "TerminationByKubelet")
        if by_kubelet and "low on resource: memory" in message:
            return message.strip()
    return ""


def _parse_pod(obj: Mapping[str, Any]) -> Pod:
    metadata = obj.get("metadata") or _NOTHING
    spec = obj.get("spec") or _NOTHING
    status = obj.get("status") or _NOTHING

    containers = []
    desired: list[tuple[ContainerKind, _Exact]] = []
    actual: list[tuple[ContainerKind, _Exact]] = []
    runtime = ""
    resizable = False
    for spec_key in CONTAINER_LISTS:
        status_key = spec_key.removesuffix("s") + "Statuses"
        statuses = {each["name"]: each for each in status.get(status_key) or ()}
        for entry in spec.get(spec_key) or ():
            kind = container_kind(spec_key, entry)
            reported = statuses.get(entry["name"], _NOTHING)
            wanted = _read_resources(entry.get("resources"), limit_is_default=True)
            figures = _actuated(wanted, reported)
            desired.append((kind, wanted))
            actual.append((kind, figures))
            containers.append(_container(entry, kind, figures, reported))
            runtime = runtime or (reported.get("containerID") or "").rpartition("://")[0]
            resizable = resizable or "resources" in reported or "allocatedResources" in reported

    overhead = _read_resources({"requests": spec.get("overhead")})
    pod_level = None if spec.get("resources") is None else _read_resources(spec["resources"])
    total = Resources(*_total(actual, pod_level, overhead).rounded())
    resizing = (
        bool(status.get("resize"))
        or any(
            each.get("type") in ("PodResizePending", "PodResizeInProgress")
            and each.get("status") != "False"
            for each in status.get("conditions") or ()
        )
        # CPU is left out: the status reads it back from cgroup weights, which lose precision.
        or any(
            wanted.rounded()[:2] != figures.rounded()[:2]
            for (_, wanted), (_, figures) in zip(desired, actual, strict=True)
        )
    )
    annotations = {
        key: str(value)
        for key, value in (metadata.get("annotations") or _NOTHING).items()
        if key.startswith(_KEPT_ANNOTATIONS) or key.partition("/")[0].endswith(_NRI_DOMAIN)
    }
    static = CONFIG_MIRROR in annotations or annotations.get(CONFIG_SOURCE, "api") != "api"
    # Any pod can carry the other annotations, but a kubelet never runs one that has this.
    config_hash = annotations.get(CONFIG_MIRROR, "")
    api_uid = str(metadata.get("uid") or "")
    phase = str(status.get("phase") or "")
    # Pods have a generation from 1.33. Before that, any pod that could be resized may have been.
    generation = metadata.get("generation")
    return Pod(
        uid=config_hash if static and _CONFIG_HASH_FORM.fullmatch(config_hash) else api_uid,
        api_uid=api_uid,
        namespace=str(metadata.get("namespace") or "default"),
        name=str(metadata.get("name") or ""),
        qos_class=QosClass(status.get("qosClass") or _classify(desired, pod_level)),
        class_is_reported=bool(status.get("qosClass")),
        containers=tuple(containers),
        memory_request=total.memory_request,
        memory_limit=total.memory_limit,
        cpu_request=total.cpu_request,
        desired_memory_request=_total(desired, pod_level, overhead).rounded()[0],
        pod_level=None if pod_level is None else Resources(*pod_level.rounded()),
        overhead=Resources(*overhead.rounded()),
        labels={key: str(value) for key, value in (metadata.get("labels") or _NOTHING).items()},
        annotations=annotations,
        priority=int(spec.get("priority") or 0),
        priority_class=str(spec.get("priorityClassName") or ""),
        static=static,
        phase=phase,
        active=phase not in ("Succeeded", "Failed"),
        terminating=bool(metadata.get("deletionTimestamp")),
        started_at=_timestamp(status.get("startTime")),
        resizing=resizing,
        resized=resizing or (not static and (generation > 1 if generation else resizable)),
        runtime=runtime,
        eviction_message=_eviction_message(status),
    )
