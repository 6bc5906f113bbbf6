"""Every difference between kubelet versions, as data. #n is a kubernetes/kubernetes PR or issue."""

import functools
from collections.abc import Mapping
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct, structs

Version = tuple[int, int]
SumFile = tuple[Literal["kubepods", "burstable", "besteffort"], str]

OLDEST_KNOWN: Version = (1, 22)
NEWEST_KNOWN: Version = (1, 38)
NEWEST_RELEASED: Version = (1, 37)  # Rules for later versions follow pre-release code.


class Policy(StrEnum):
    NONE = "None"
    TIERED = "TieredReservation"
    SOFT = "Soft"
    HARD = "Hard"
    LEGACY = "Legacy"  # Our name for what the gate alone does through 1.35: the same as Hard.


class Gate(Struct, frozen=True):
    stage: Literal["alpha", "beta", "ga"]
    default: bool


_ALPHA = Gate("alpha", False)
_BETA = Gate("beta", True)
_GA = Gate("ga", True)

_ROOT_MIN: SumFile = ("kubepods", "memory.min")
_ROOT_LOW: SumFile = ("kubepods", "memory.low")
_BURSTABLE_MIN: SumFile = ("burstable", "memory.min")
_BURSTABLE_LOW: SumFile = ("burstable", "memory.low")
_TIERED_SUMS = frozenset({_ROOT_MIN, _ROOT_LOW, _BURSTABLE_LOW})
_ALL_SUMS = _TIERED_SUMS | {_BURSTABLE_MIN}


class Rules(Struct, frozen=True, kw_only=True):
    """The defaults here are those of 1.22."""

    # The feature gates that matter here. One that is absent is unknown to that kubelet.
    gates: Mapping[str, Gate] = {}
    # What memoryReservationPolicy accepts. Empty: the field does not exist.
    policies: tuple[Policy, ...] = ()
    default_factor: float | None = 0.8
    # With the gate off, a factor other than the former default is rejected.
    factor_needs_gate: bool = False

    # memory.high is request + factor x (limit - request), not factor x limit.
    high_starts_at_request: bool = False
    # A container with neither request nor limit gets memory.high.
    throttles_unsized: bool = True
    # With spec.resources, memory.high goes on the pod, not on its containers without a limit.
    pod_level_high: bool = False

    # By policy, the files that the kubelet rewrites every 60 s while the gate is on.
    periodic_sums: Mapping[str, frozenset[SumFile]] = {}
    # The files zeroed at start when nothing is to be protected.
    cleared_at_start: frozenset[SumFile] = frozenset()
    cleared_at_start_if_tiered: frozenset[SumFile] = frozenset()
    writes_zero_sum: bool = False
    kubepods_gets_low: bool = False
    # Pod min, low and high follow a resize, and even then only one that moves the pod's limit.
    pod_follows_resize: bool = False

    oom_group: bool = False
    single_process_oom_kill: bool = False
    sidecar_score_follows_apps: bool = False
    # Before 1.30 what memory.swap.max holds is up to the runtime.
    sets_swap_max: bool = False
    critical_pods_may_swap: bool = True
    swap_behaviors: tuple[str, ...] = ("LimitedSwap", "UnlimitedSwap")
    compressible_enforcement: bool = False
    merges_eviction_defaults: bool = False


_CHANGES: dict[Version, dict[str, Any]] = {
    (1, 22): {
        "gates": {"MemoryQoS": _ALPHA, "NodeSwap": _ALPHA, "QOSReserved": _ALPHA},
        "periodic_sums": {Policy.LEGACY: frozenset({_ROOT_MIN, _BURSTABLE_MIN})},
    },
    # Request and limit are both 0 in a BestEffort container, so it is skipped (#137685).
    (1, 27): {"default_factor": 0.9, "high_starts_at_request": True, "throttles_unsized": False},
    (1, 28): {
        "gates": {"SidecarContainers": _ALPHA, "NodeSwap": Gate("beta", False)},
        "oom_group": True,  # #117793
    },
    (1, 29): {"gates": {"SidecarContainers": _BETA}},
    (1, 30): {
        "gates": {"NodeSwap": _BETA},
        "sets_swap_max": True,
        "swap_behaviors": ("NoSwap", "LimitedSwap"),
    },
    (1, 31): {"critical_pods_may_swap": False},  # #125277
    (1, 32): {
        "gates": {"PodLevelResources": _ALPHA},
        "single_process_oom_kill": True,
        "sidecar_score_follows_apps": True,  # #128029
        "compressible_enforcement": True,
    },
    (1, 33): {"gates": {"SidecarContainers": _GA}, "merges_eviction_defaults": True},
    (1, 34): {"gates": {"PodLevelResources": _BETA, "NodeSwap": _GA}},
    (1, 36): {
        "policies": (Policy.NONE, Policy.TIERED),
        "periodic_sums": dict.fromkeys(  # #137719
            (Policy.NONE, Policy.TIERED), frozenset({_ROOT_MIN, _BURSTABLE_LOW})
        ),
        "writes_zero_sum": True,
    },
    (1, 37): {
        "gates": {
            "MemoryQoS": _BETA,
            "PodLevelResourcesFixDefaulting": _BETA,  # #136120
            "PodLevelResourcesFixKubeletQOSClass": _BETA,  # #135082
        },
        "default_factor": None,
        "factor_needs_gate": True,
        "throttles_unsized": True,  # #138139
        "pod_level_high": True,  # #140262
        "pod_follows_resize": True,  # #140262
        "kubepods_gets_low": True,  # #140267
        "periodic_sums": {Policy.TIERED: _TIERED_SUMS},
        "cleared_at_start": _TIERED_SUMS,  # #138903
    },
    (1, 38): {
        "gates": {"NodeMemoryReservationPolicy": _ALPHA},
        "policies": (Policy.NONE, Policy.TIERED, Policy.SOFT, Policy.HARD),
        "periodic_sums": {
            Policy.TIERED: _TIERED_SUMS,
            Policy.SOFT: _ALL_SUMS,
            Policy.HARD: _ALL_SUMS,
        },
        "cleared_at_start": _ALL_SUMS
        | {("besteffort", "memory.min"), ("besteffort", "memory.low")},
        "cleared_at_start_if_tiered": frozenset({_BURSTABLE_MIN}),
    },
}


@functools.cache
def rules_for(version: Version) -> Rules:
    """A version outside the known range gets the rules of the nearest known one."""
    rules = Rules()
    for since, changes in _CHANGES.items():
        if since <= max(version, OLDEST_KNOWN):
            gates = {**rules.gates, **changes.get("gates", {})}
            rules = structs.replace(rules, **{**changes, "gates": gates})
    return rules


def format_version(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
