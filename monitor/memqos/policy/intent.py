"""What memqos would set when it enforces: the kubelet's promise, with the operator's choices."""

from collections import Counter
from collections.abc import Iterable, Mapping

from msgspec import Struct, structs

from memqos.cgroups.tree import Cgroup
from memqos.config import Config
from memqos.kube.pod import Container, Pod, QosClass
from memqos.kube.settings import KubeletSettings
from memqos.node import NodeState, PodView, Usage
from memqos.policy.findings import PROTECTION_FILES
from memqos.policy.promise import (
    NodePromise,
    PodPromise,
    Values,
    promise_node,
    promise_pod,
    protection_file,
)
from memqos.policy.versions import Policy
from memqos.units import quoted

ANNOTATION = "memqos.io/protection"
MIB = 2**20
_FILES = {"none": None, "soft": "memory.low", "hard": "memory.min"}
_STRENGTH = {None: 0, "memory.low": 1, "memory.min": 2}
_RUNTIME_OVERRIDES = ("unified-cgroup.crio.io", "io.kubernetes.cri-o.UnifiedCgroup")


class PodIntent(Struct, frozen=True):
    values: PodPromise
    file: str | None  # Where the pod's request goes.
    chosen: bool = False  # It differs from the kubelet's because someone asked for that.
    managed: bool = True  # False: memqos writes nothing to this pod.
    refusal: str = ""  # Why an annotation or a rule was not followed.


def tiered_refusal(config: Config, settings: KubeletSettings) -> str:
    """Why `reservation: tiered` cannot be given to this node, if it is asked for and cannot."""
    if config.reservation != "tiered" or settings.reservation_policy == Policy.TIERED:
        return ""
    if settings.reservation_policy != Policy.NONE:
        return "The kubelet already sets protection of its own."
    if not settings.cgroups_per_qos:
        return "With cgroupsPerQOS false, pods have no cgroups to protect."
    if any(file in PROTECTION_FILES for _, file in settings.periodic_sums):
        return "This kubelet would zero the protection of kubepods every minute."
    return ""


def reserving_settings(config: Config, settings: KubeletSettings) -> KubeletSettings:
    """The settings that decide which file holds each class's requests."""
    if config.reservation == "tiered" and not tiered_refusal(config, settings):
        return structs.replace(settings, reservation_policy=Policy.TIERED.value)
    return settings


def is_overridden(pod: Pod, container: str) -> bool:
    """Whether the runtime was asked, on purpose, to give this container other values."""
    for key in pod.annotations:
        domain, _, target = key.partition("/")
        if domain.endswith(".nri.io") and "memory" in domain:
            if target in ("", "pod", container, f"container.{container}"):
                return True
        elif key.startswith(_RUNTIME_OVERRIDES) and key.endswith(
            (f"/{container}", f".{container}", *_RUNTIME_OVERRIDES)
        ):
            return True
    return False


def guard_margin(view: PodView, usage: Mapping[str, Usage]) -> int:
    """A MiB more than what the pod holds outside its containers and cannot give back."""

    def pinned(cgroup: Cgroup | None) -> int:
        held = usage.get(cgroup.path) if cgroup else None
        return held.current - held.cache if held else 0

    others = pinned(view.cgroup) - sum(pinned(own[0]) for own in view.containers.values())
    return MIB + max(1, -(-others // MIB)) * MIB


def cache_headroom(view: PodView, container: Container, floors: Mapping[str, int]) -> float:
    """How far the limits above a container's processes lie from its hard floor.

    At its own limit a cgroup's protection is ignored, but at an ancestor's it is not. If an
    ancestor fills while the container is still protected, none of its cache can be reclaimed.
    """
    pod = view.pod
    lasting = {each.name for each in pod.containers if each.kind in ("app", "sidecar")}
    if container.kind == "init":
        lasting = {each.name for each in pod.containers if each.kind == "sidecar"}
    together = sum(floors.get(name, 0) for name in lasting | {container.name})
    headroom = pod.memory_limit - together if pod.memory_limit else float("inf")
    if container.memory_limit and len(view.containers.get(container.name, ())) > 1:
        return min(headroom, container.memory_limit - floors.get(container.name, 0))
    return headroom


def intend_pod(view: PodView, state: NodeState, config: Config) -> PodIntent:
    pod, settings, machine = view.pod, state.kubelet.settings, state.machine
    promise = promise_pod(pod, settings, machine)
    kubelet_file = protection_file(pod.qos_class, settings)
    if pod.annotations.get(ANNOTATION) == "unmanaged":
        return PodIntent(promise, kubelet_file, managed=False)

    file, refusal = _choose_file(pod, settings, config)
    requests = {each.name: each.memory_request for each in pod.containers}
    floors = dict(requests)
    chosen = file != kubelet_file or (file == "memory.min" and config.guard_kubelet_values)
    if file == "memory.min":
        margin = guard_margin(view, state.usage)
        for container, cgroups in view.placed():
            promised = promise.containers[container.name][file]
            # A value that is not the kubelet's is memqos's, or is about to be.
            if chosen or any(each.values.get(file) != promised for each in cgroups):
                headroom = max(0, cache_headroom(view, container, requests))
                floors[container.name] -= int(max(0, margin - headroom))

    def protect(values: Values, request: int) -> Values:
        held = {file: machine.read_back(max(0, request))} if file else {}
        return {**values, **dict.fromkeys(PROTECTION_FILES, 0), **held} if values else values

    containers = {name: protect(each, floors[name]) for name, each in promise.containers.items()}
    values = PodPromise(protect(promise.pod, pod.memory_request), containers)
    return PodIntent(values, file, chosen, refusal=refusal)


def intend_node(
    pods: Iterable[tuple[Pod, PodIntent]], state: NodeState, config: Config
) -> NodePromise:
    """The kubelet's sums, raised where they would not cover the pods and it will not undo that."""
    settings = state.kubelet.settings
    promise = promise_node(state.pods, reserving_settings(config, settings), state.machine)
    needed: Counter[tuple[str, str]] = Counter()
    for pod, intent in pods:
        if pod.active and intent.file:
            for level in _levels_above(pod.qos_class):
                needed[level, intent.file] += pod.memory_request
    for (level, file), total in needed.items():
        values = getattr(promise, level)
        if values and (level, file) not in settings.periodic_sums:
            values[file] = max(values[file], state.machine.read_back(total))
    return promise


def _levels_above(qos_class: QosClass) -> tuple[str, ...]:
    if qos_class is QosClass.BEST_EFFORT:
        return ()
    return ("kubepods", "burstable") if qos_class is QosClass.BURSTABLE else ("kubepods",)


def _choose_file(pod: Pod, settings: KubeletSettings, config: Config) -> tuple[str | None, str]:
    usual = file = protection_file(pod.qos_class, reserving_settings(config, settings))
    if pod.qos_class is QosClass.BEST_EFFORT:
        return protection_file(pod.qos_class, settings), ""
    for rule in config.tiers:
        if rule.namespace == pod.namespace and rule.labels.items() <= pod.labels.items():
            file = max(file, _FILES[rule.tier], key=_STRENGTH.__getitem__)

    refusal = ""
    wish = pod.annotations.get(ANNOTATION)
    if wish in ("soft", "none"):
        file = min(file, _FILES[wish], key=_STRENGTH.__getitem__)
    elif wish is not None:
        refusal = f"{ANNOTATION} is {quoted(wish)}, but it can only be soft, none or unmanaged."

    if file and file != usual and not _sums_can_cover(pod.qos_class, file, settings):
        return usual, (
            f"This pod cannot have {file}: its ancestors' {file} would have to grow to spare its "
            "neighbours, and the kubelet rewrites that every minute."
        )
    return file, refusal


def _sums_can_cover(qos_class: QosClass, file: str, settings: KubeletSettings) -> bool:
    def counts_class(level: str) -> bool:
        owners = {qos_class, QosClass.GUARANTEED} if level == "kubepods" else {qos_class}
        return any(protection_file(owner, settings) == file for owner in owners)

    return all(
        (level, file) not in settings.periodic_sums or counts_class(level)
        for level in _levels_above(qos_class)
    )
