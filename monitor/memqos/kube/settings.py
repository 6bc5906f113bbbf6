"""The settings a kubelet runs with, once its defaults are applied, and what it would reject."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
from msgspec import Struct

from memqos.errors import MemqosError
from memqos.kube.quantity import parse_bytes
from memqos.policy.versions import (
    NEWEST_KNOWN,
    Policy,
    Rules,
    SumFile,
    Version,
    format_version,
    rules_for,
)
from memqos.units import format_bytes, printable, quoted

_VERSION = re.compile(r"(?:Kubernetes )?v?([0-9]{1,3})\.([0-9]{1,3})(?:[-+.].*)?")
_PERCENTAGE = re.compile(r"([0-9]{1,3}(?:\.[0-9]*)?|\.[0-9]+)%")
_DEFAULT_EVICTION = "100Mi"
_FORMER_DEFAULT_FACTOR = 0.9

_Boolean = bool | Literal["y", "Y", "n", "N"]  # Single letters are booleans in the kubelet's YAML.
_Amounts = dict[str, str | int | float | None]


class KubeletSettings(Struct, frozen=True, kw_only=True):
    """What is in effect: with the gate off the policy is None, and there is no factor."""

    version: Version
    memory_qos: bool = False
    reservation_policy: str = Policy.NONE.value  # A Policy, unless a newer kubelet adds one.
    throttling_factor: float | None = None
    factor_is_implicit: bool = False  # Throttling relies on a default, which 1.37 drops.
    kube_reserved: int = 0
    system_reserved: int = 0
    kube_reserved_cgroup: str = ""
    system_reserved_cgroup: str = ""
    enforce_node_allocatable: tuple[str, ...] = ("pods",)
    cgroup_root: str = ""
    cgroups_per_qos: bool = True
    qos_reserved_percent: int | None = None
    eviction_bytes: int = 0  # The hard memory.available threshold is this or the next.
    eviction_fraction: float = 0.0
    swap_behavior: str = "NoSwap"
    fail_swap_on: bool = True
    single_process_oom_kill: bool = False
    sidecars: bool = True
    pod_level_resources: bool = True
    defaults_pod_level_limits: bool = True
    ignores_empty_pod_level: bool = True

    @property
    def rules(self) -> Rules:
        return rules_for(self.version)

    @property
    def periodic_sums(self) -> frozenset[SumFile]:
        """The (level, file) pairs that this kubelet rewrites every 60 s."""
        files: set[SumFile] = set()
        if self.memory_qos:
            files.update(self.rules.periodic_sums.get(self.reservation_policy, ()))
        if self.qos_reserved_percent is not None:
            files.update((("burstable", "memory.max"), ("besteffort", "memory.max")))
        return frozenset(files if self.cgroups_per_qos else ())

    def allocatable(self, capacity: int) -> int:
        """The figure behind memory.high. Unlike the Node's, it leaves eviction out."""
        return max(0, capacity - self.kube_reserved - self.system_reserved)

    def eviction_threshold(self, capacity: int) -> int:
        return self.eviction_bytes or int(capacity * self.eviction_fraction)


class _Swap(Struct, rename="camel"):
    swap_behavior: str | None = None


class _Config(Struct, rename="camel"):
    """The fields of a KubeletConfiguration that bear on memory. A null takes the default."""

    feature_gates: dict[str, _Boolean | None] = {}
    memory_throttling_factor: float | None = None
    memory_reservation_policy: str = ""
    kube_reserved: _Amounts = {}
    system_reserved: _Amounts = {}
    kube_reserved_cgroup: str = ""
    system_reserved_cgroup: str = ""
    reserved_system_cpus: str = msgspec.field(default="", name="reservedSystemCPUs")
    enforce_node_allocatable: tuple[str, ...] = ("pods",)
    cgroup_root: str = ""
    cgroups_per_qos: _Boolean = msgspec.field(default=True, name="cgroupsPerQOS")
    qos_reserved: _Amounts = {}
    eviction_hard: _Amounts | None = None
    merge_default_eviction_settings: _Boolean = False
    memory_swap: _Swap = msgspec.field(default_factory=_Swap)
    fail_swap_on: _Boolean = True
    single_process_oom_kill: _Boolean = msgspec.field(default=False, name="singleProcessOOMKill")


def parse_version(text: str) -> Version:
    """Major and minor from forms such as 1.37, v1.34.3-eks-abc and v1.31.4+k3s1."""
    match = _VERSION.fullmatch(text.strip())
    if not match:
        raise MemqosError(
            f"{quoted(text)} is not a kubelet version.", "Write it like 1.37 or v1.34.3."
        )
    return int(match[1]), int(match[2])


def resolve_settings(config: Mapping[str, Any], version: Version) -> KubeletSettings:
    """Raises for a value that cannot be read. `validate` judges those that can."""
    fields = _read(config)
    rules = rules_for(version)
    gates = _gates(fields, rules)
    memory_qos = "MemoryQoS" in gates
    if not memory_qos:
        policy = Policy.NONE.value
    elif rules.policies:
        policy = fields.memory_reservation_policy or Policy.NONE.value
    else:
        policy = Policy.LEGACY.value
    given = fields.memory_throttling_factor
    factor = (rules.default_factor if given is None else given) if memory_qos else None
    eviction_bytes, eviction_fraction = _eviction(fields, rules)
    swap = fields.memory_swap.swap_behavior if "NodeSwap" in gates else None
    qos_reserved = _qos_reserved(fields)
    return KubeletSettings(
        version=version,
        memory_qos=memory_qos,
        reservation_policy=policy,
        throttling_factor=factor,
        factor_is_implicit=factor is not None and given is None,
        kube_reserved=_bytes("kubeReserved.memory", fields.kube_reserved.get("memory")),
        system_reserved=_bytes("systemReserved.memory", fields.system_reserved.get("memory")),
        kube_reserved_cgroup=fields.kube_reserved_cgroup,
        system_reserved_cgroup=fields.system_reserved_cgroup,
        enforce_node_allocatable=fields.enforce_node_allocatable,
        cgroup_root=fields.cgroup_root,
        cgroups_per_qos=_is_on(fields.cgroups_per_qos),
        qos_reserved_percent=qos_reserved if "QOSReserved" in gates else None,
        eviction_bytes=eviction_bytes,
        eviction_fraction=eviction_fraction,
        swap_behavior=swap or "NoSwap",
        fail_swap_on=_is_on(fields.fail_swap_on),
        single_process_oom_kill=rules.single_process_oom_kill
        and _is_on(fields.single_process_oom_kill),
        sidecars="SidecarContainers" in gates,
        pod_level_resources="PodLevelResources" in gates,
        defaults_pod_level_limits="PodLevelResourcesFixDefaulting" in gates,
        ignores_empty_pod_level="PodLevelResourcesFixKubeletQOSClass" in gates,
    )


def validate(config: Mapping[str, Any], version: Version, capacity: int | None = None) -> list[str]:
    """Why that kubelet would not start, a sentence each. Only fields about memory are judged."""
    try:
        settings = resolve_settings(config, version)
    except MemqosError as error:
        return [str(error)]
    fields = _read(config)
    problems = [
        *_gate_problems(fields, version),
        *_memory_qos_problems(fields, settings),
        *_enforcement_problems(fields, settings),
        *_other_problems(fields, settings),
    ]
    if capacity is not None:
        withheld = settings.kube_reserved + settings.system_reserved
        withheld += settings.eviction_threshold(capacity)
        if withheld > capacity:
            problems.append(
                f"kubeReserved, systemReserved and evictionHard withhold {format_bytes(withheld)}, "
                f"which is more than the node's {format_bytes(capacity)}."
            )
    return problems


def ignored_fields(config: Mapping[str, Any], version: Version) -> list[str]:
    """Fields about memory that this kubelet would pass over with no more than a log line."""
    rules = rules_for(version)
    exists = dict.fromkeys(_Config.__struct_encode_fields__, True) | {
        "memoryReservationPolicy": bool(rules.policies),
        "singleProcessOOMKill": rules.single_process_oom_kill,
        "mergeDefaultEvictionSettings": rules.merges_eviction_defaults,
    }
    spellings = {name.lower(): name for name in exists}
    notes = []
    for key in config:
        if key in exists:
            if not exists[key]:
                notes.append(f"Kubelet {format_version(version)} has no {key}, and ignores it.")
        elif close := difflib.get_close_matches(key[:80].lower(), spellings, 1, cutoff=0.9):
            notes.append(f"The kubelet ignores {quoted(key)}. Did you mean {spellings[close[0]]}?")
    return notes


def _read(config: Mapping[str, Any]) -> _Config:
    try:
        return msgspec.convert({k: v for k, v in config.items() if v is not None}, _Config)
    except msgspec.ValidationError as error:
        cause, _, place = printable(str(error)).partition(" - at `$.")
        raise MemqosError(
            f"{place.rstrip('`').removesuffix('[...]')} in the kubelet configuration "
            f"has the wrong type: {cause}.",
            "Write numbers and booleans without quotes.",
        ) from None


def _is_on(value: _Boolean | None) -> bool:
    return value in (True, "y", "Y")


def _gates(fields: _Config, rules: Rules) -> set[str]:
    given = fields.feature_gates
    return {
        name
        for name, gate in rules.gates.items()
        if _is_on(given.get(name, given.get(f"All{gate.stage.title()}", gate.default)))
    }


def _bytes(field: str, value: object) -> int:
    try:
        return 0 if value is None else parse_bytes(value)
    except MemqosError as error:
        raise MemqosError(f"{field}: {error.problem}", error.remedy) from None


def _percentage(field: str, value: object) -> float:
    match = _PERCENTAGE.fullmatch(str(value))
    if not match or float(match[1]) > 100:
        raise MemqosError(f"{field}: {quoted(value)} is not a percentage.", "Write 0% to 100%.")
    return float(match[1])


def _qos_reserved(fields: _Config) -> int | None:
    value = fields.qos_reserved.get("memory")
    if value is None:
        return None
    if "." in str(value):
        raise MemqosError(f"qosReserved.memory is {quoted(value)}.", "Write a whole percentage.")
    return int(_percentage("qosReserved.memory", value))


def _eviction(fields: _Config, rules: Rules) -> tuple[int, float]:
    # Setting any one threshold drops the defaults of all the others, unless told to merge them.
    merge = rules.merges_eviction_defaults and _is_on(fields.merge_default_eviction_settings)
    default = _DEFAULT_EVICTION if merge or fields.eviction_hard is None else None
    value = (fields.eviction_hard or {}).get("memory.available", default)
    field = "evictionHard.memory.available"
    if str(value).endswith("%"):
        return 0, _percentage(field, value) % 100 / 100  # 100% turns the threshold off.
    return _bytes(field, value), 0.0


def _gate_problems(fields: _Config, version: Version) -> Iterator[str]:
    known = rules_for(version).gates
    for name, value in fields.feature_gates.items():
        if name in known:
            if known[name].stage == "ga" and not _is_on(value):
                yield f"The feature gate {name} is locked to true in {format_version(version)}."
        elif name in rules_for(NEWEST_KNOWN).gates:
            yield f"Kubelet {format_version(version)} has no feature gate {name}. Remove it."
        elif name.lower() == "memoryqos":
            yield f"There is no feature gate {name}. Write MemoryQoS."


def _memory_qos_problems(fields: _Config, settings: KubeletSettings) -> Iterator[str]:
    rules = settings.rules
    factor = fields.memory_throttling_factor
    if factor is not None and not 0 < factor <= 1:
        yield f"memoryThrottlingFactor is {factor}. It must be above 0 and at most 1."
    needs_gate = rules.factor_needs_gate and factor not in (None, _FORMER_DEFAULT_FACTOR)
    if needs_gate and not settings.memory_qos:
        yield "memoryThrottlingFactor needs the MemoryQoS feature gate. Remove it, or turn that on."
    policy = fields.memory_reservation_policy or Policy.NONE
    if not rules.policies or policy == Policy.NONE:
        return
    if policy not in rules.policies:
        yield (
            f"Kubelet {format_version(settings.version)} has no memoryReservationPolicy "
            f"{quoted(policy)}. Choose one of {', '.join(rules.policies)}."
        )
        return
    needed = ["MemoryQoS"] + ([] if policy == Policy.TIERED else ["NodeMemoryReservationPolicy"])
    for gate in needed:
        if gate not in _gates(fields, rules):
            yield f"memoryReservationPolicy {policy} needs the {gate} feature gate. Turn it on."


def _enforcement_problems(fields: _Config, settings: KubeletSettings) -> Iterator[str]:
    enforced = settings.enforce_node_allocatable
    valid = ["pods", "none"]
    for owner, cgroup in (
        ("system", settings.system_reserved_cgroup),
        ("kube", settings.kube_reserved_cgroup),
    ):
        options = [f"{owner}-reserved"]
        if settings.rules.compressible_enforcement:
            options.append(f"{owner}-reserved-compressible")
        valid += options
        chosen = [option for option in options if option in enforced]
        if chosen and not cgroup:
            yield f"enforceNodeAllocatable has {chosen[0]}, so {owner}ReservedCgroup must be set."
        if cgroup and fields.reserved_system_cpus:
            yield f"reservedSystemCPUs cannot be used with {owner}ReservedCgroup."
    for option in enforced:
        if option not in valid:
            yield f"enforceNodeAllocatable has {quoted(option)}. Choose from {', '.join(valid)}."
    if "none" in enforced and len(enforced) > 1:
        yield "enforceNodeAllocatable has none, so it may have nothing else."
    if not settings.cgroups_per_qos and set(enforced) - {"none"}:
        yield "With cgroupsPerQOS false, enforceNodeAllocatable must be set to []."


def _other_problems(fields: _Config, settings: KubeletSettings) -> Iterator[str]:
    behavior = fields.memory_swap.swap_behavior
    if behavior and "NodeSwap" not in _gates(fields, settings.rules):
        yield "memorySwap.swapBehavior needs the NodeSwap feature gate."
    elif behavior and behavior not in settings.rules.swap_behaviors:
        choices = ", ".join(settings.rules.swap_behaviors)
        yield f"memorySwap.swapBehavior is {quoted(behavior)}. Choose one of {choices}."
    for field, amounts in (
        ("kubeReserved", fields.kube_reserved),
        ("systemReserved", fields.system_reserved),
        ("evictionHard", fields.eviction_hard or {}),
    ):
        for name, value in amounts.items():
            if isinstance(value, int | float):
                yield f"{field}.{printable(name)} must be a string. Put it in quotes."
