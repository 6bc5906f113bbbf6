"""What a kubelet writes, as the files read back. Other files have the kernel's default."""

from collections.abc import Iterable

from msgspec import Struct

from memqos.kube.pod import Container, Pod, QosClass, aggregate, as_seen_with
from memqos.kube.settings import KubeletSettings
from memqos.policy.versions import Policy

Values = dict[str, int | str]

MAX = "max"
GUARANTEED_SCORE = -997
BEST_EFFORT_SCORE = 1000
NODE_CRITICAL = "system-node-critical"
UNMANAGED_RESERVED: Values = {"memory.min": 0, "memory.max": MAX}

_LARGEST_COUNTER = 2**63 - 1


class Machine(Struct, frozen=True):
    capacity: int
    page_size: int = 4096
    swap: int = 0

    def read_back(self, amount: int) -> int | str:
        """The kernel keeps whole pages, and shows its largest count as "max"."""
        pages = amount // self.page_size
        return MAX if pages >= _LARGEST_COUNTER // self.page_size else pages * self.page_size


class PodPromise(Struct, frozen=True):
    pod: Values  # Empty if cgroupsPerQOS is false.
    containers: dict[str, Values]


class NodePromise(Struct, frozen=True):
    kubepods: Values
    burstable: Values
    besteffort: Values
    # Only those whose memory the kubelet manages. One that is merely named may hold anything.
    reserved: dict[str, Values]


def kubelet_view(pod: Pod, settings: KubeletSettings) -> Pod:
    """The pod without the features that this kubelet's version or gates lack."""
    return as_seen_with(
        pod,
        sidecars=settings.sidecars,
        pod_level=settings.pod_level_resources,
        ignore_empty_pod_level=settings.ignores_empty_pod_level,
    )


def protection_file(qos_class: QosClass, settings: KubeletSettings) -> str | None:
    """The file that holds the request of a pod of this class, and those of its containers."""
    match settings.reservation_policy:
        case Policy.HARD | Policy.LEGACY:
            return "memory.min"
        case Policy.TIERED:
            return "memory.min" if qos_class is QosClass.GUARANTEED else "memory.low"
        case Policy.SOFT:
            return "memory.low"
    return None


def promise_pod(pod: Pod, settings: KubeletSettings, machine: Machine) -> PodPromise:
    pod = kubelet_view(pod, settings)
    return PodPromise(
        _pod_values(pod, settings, machine) if settings.cgroups_per_qos else {},
        {each.name: _container_values(each, pod, settings, machine) for each in pod.containers},
    )


def promise_node(pods: Iterable[Pod], settings: KubeletSettings, machine: Machine) -> NodePromise:
    """The sums count what active pods ask for, a resize that was not granted included."""
    if not settings.cgroups_per_qos:
        return NodePromise({}, {}, {}, {})
    requests = dict.fromkeys(QosClass, 0)
    for pod in pods:
        if pod.active:
            seen = kubelet_view(pod, settings)
            requests[seen.qos_class] += seen.desired_memory_request
    guaranteed, burstable = requests[QosClass.GUARANTEED], requests[QosClass.BURSTABLE]

    root: dict[str, int] = {}
    tier: dict[str, int] = {}
    if file := protection_file(QosClass.GUARANTEED, settings):
        root[file] = guaranteed + burstable
    if file := protection_file(QosClass.BURSTABLE, settings):
        tier[file] = burstable
        if settings.rules.kubepods_gets_low:
            root.setdefault(file, burstable)

    allocatable = settings.allocatable(machine.capacity)
    enforced = "pods" in settings.enforce_node_allocatable
    root["memory.max"] = allocatable if enforced else machine.capacity
    best_effort: dict[str, int] = {}
    if (percent := settings.qos_reserved_percent) is not None:
        tier["memory.max"] = allocatable - guaranteed * percent // 100
        best_effort["memory.max"] = tier["memory.max"] - burstable * percent // 100
    return NodePromise(
        _files(root, machine),
        _files(tier, machine),
        _files(best_effort, machine),
        _reserved_values(settings, machine),
    )


def oom_score_adj(
    container: Container, pod: Pod, settings: KubeletSettings, machine: Machine
) -> int:
    """For a pod from `kubelet_view` (pkg/kubelet/qos/policy.go)."""
    node_critical = pod.critical and pod.priority_class == NODE_CRITICAL
    if node_critical or pod.qos_class is QosClass.GUARANTEED:
        return GUARANTEED_SCORE
    if pod.qos_class is QosClass.BEST_EFFORT:
        return BEST_EFFORT_SCORE
    request = container.memory_request
    if container.kind == "sidecar" and settings.rules.sidecar_score_follows_apps:
        apps = [each.memory_request for each in pod.containers if each.kind == "app"]
        request = max(request, min(apps, default=0))
    if pod.pod_level and pod.pod_level.memory_request:
        claimed = aggregate((each.kind, each.memory_request) for each in pod.containers)
        sharers = sum(each.kind != "ephemeral" for each in pod.containers)
        request += max(0, pod.pod_level.memory_request - claimed) // max(1, sharers)
    score = 1000 - 1000 * request // machine.capacity
    return max(1000 + GUARANTEED_SCORE, min(score, BEST_EFFORT_SCORE - 1))


def _files(written: dict[str, int], machine: Machine) -> Values:
    """The four files of a cgroup. An amount of 0 is never written."""
    values: Values = {"memory.min": 0, "memory.low": 0, "memory.high": MAX, "memory.max": MAX}
    for file, amount in written.items():
        if amount > 0:
            values[file] = machine.read_back(amount)
    return values


def _reserved_values(settings: KubeletSettings, machine: Machine) -> dict[str, Values]:
    reserved: dict[str, Values] = {}
    for option, cgroup, amount in (
        ("system-reserved", settings.system_reserved_cgroup, settings.system_reserved),
        ("kube-reserved", settings.kube_reserved_cgroup, settings.kube_reserved),
    ):
        if option in settings.enforce_node_allocatable and cgroup and amount:
            # The gate alone decides this: the reservation policy is not consulted.
            value = machine.read_back(amount)
            reserved[cgroup] = {
                "memory.min": value if settings.memory_qos else 0,
                "memory.max": value,
            }
    return reserved


def _pod_values(pod: Pod, settings: KubeletSettings, machine: Machine) -> Values:
    limit = 0 if pod.qos_class is QosClass.BEST_EFFORT else pod.memory_limit
    written = {"memory.max": limit}
    if file := protection_file(pod.qos_class, settings):
        written[file] = pod.memory_request
    if settings.rules.pod_level_high and pod.has_pod_level and limit:
        written["memory.high"] = _high(pod.memory_request, limit, settings, machine)
    return _files(written, machine)


def _container_values(
    container: Container, pod: Pod, settings: KubeletSettings, machine: Machine
) -> Values:
    rules = settings.rules
    request, limit = container.memory_request, container.memory_limit
    pod_limit = pod.pod_level.memory_limit if pod.pod_level else 0
    written = {"memory.max": limit or pod_limit}
    if file := protection_file(pod.qos_class, settings):
        written[file] = request
    left_to_pod = rules.pod_level_high and pod_limit and not limit
    if not left_to_pod and (request or limit or rules.throttles_unsized):
        ceiling = limit or settings.allocatable(machine.capacity)
        written["memory.high"] = _high(request, ceiling, settings, machine)

    values = _files(written, machine)
    values["memory.oom.group"] = int(rules.oom_group and not settings.single_process_oom_kill)
    if rules.sets_swap_max:
        values["memory.swap.max"] = machine.read_back(_swap(container, pod, settings, machine))
    values["oom_score_adj"] = oom_score_adj(container, pod, settings, machine)
    return values


def _high(request: int, ceiling: int, settings: KubeletSettings, machine: Machine) -> int:
    """0 if none is due. In doubles, like the kubelet: exact arithmetic can be a page off."""
    factor = settings.throttling_factor
    if factor is None:
        return 0
    if settings.rules.high_starts_at_request:
        high = int(float(request) + (float(ceiling) - float(request)) * factor)
        high -= high % machine.page_size
    else:
        high = int(float(ceiling) * factor)
    return high if high > request else 0


def _swap(container: Container, pod: Pod, settings: KubeletSettings, machine: Machine) -> int:
    request = container.memory_request
    if (
        settings.swap_behavior != "LimitedSwap"
        or pod.qos_class is not QosClass.BURSTABLE
        or (pod.critical and not settings.rules.critical_pods_may_swap)
        or request == container.memory_limit
        or request > machine.capacity
    ):
        return 0
    return int(float(request) / float(machine.capacity) * float(machine.swap))
