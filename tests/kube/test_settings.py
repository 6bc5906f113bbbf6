import re

import pytest

from memqos.errors import MemqosError
from memqos.kube.settings import ignored_fields, parse_version, resolve_settings, validate
from memqos.policy.versions import NEWEST_KNOWN, rules_for

ON = {"featureGates": {"MemoryQoS": True}}
OFF = {"featureGates": {"MemoryQoS": False}}
TIERED = {"memoryReservationPolicy": "TieredReservation"}


@pytest.mark.parametrize(
    "text", ["1.34", "v1.34.3-eks-abc", "v1.34.1+k3s1", "1.34+", "Kubernetes v1.34.3\n"]
)
def test_versions(text):
    assert parse_version(text) == (1, 34)


def test_a_word_is_no_version():
    with pytest.raises(MemqosError):
        parse_version("latest")


def test_a_newer_kubelet_gets_the_newest_rules():
    assert rules_for((1, 99)) == rules_for(NEWEST_KNOWN)


@pytest.mark.parametrize(
    ("minor", "config", "policy", "factor", "implicit"),
    [
        (26, ON, "Legacy", 0.8, True),
        (34, {}, "None", None, False),
        (34, {"featureGates": {"AllAlpha": True}}, "Legacy", 0.9, True),
        (34, {**ON, "memoryThrottlingFactor": None}, "Legacy", 0.9, True),
        (35, ON | TIERED, "Legacy", 0.9, True),
        (36, {**ON, "memoryThrottlingFactor": 0.9}, "None", 0.9, False),
        (37, TIERED, "TieredReservation", None, False),
    ],
)
def test_defaults(minor, config, policy, factor, implicit):
    settings = resolve_settings(config, (1, minor))
    assert settings.reservation_policy == policy
    assert (settings.throttling_factor, settings.factor_is_implicit) == (factor, implicit)
    assert validate(config, (1, minor)) == []


@pytest.mark.parametrize(
    ("minor", "config", "files"),
    [
        (35, {}, set()),
        (35, ON, {"kubepods min", "burstable min"}),
        (36, ON, {"kubepods min", "burstable low"}),
        (37, {}, set()),
        (37, TIERED, {"kubepods min", "kubepods low", "burstable low"}),
    ],
)
def test_sums_that_the_kubelet_keeps_rewriting(minor, config, files):
    found = resolve_settings(config, (1, minor)).periodic_sums
    assert {f"{level} {file.removeprefix('memory.')}" for level, file in found} == files


@pytest.mark.parametrize(
    ("config", "threshold"),
    [
        ({}, 100 << 20),
        ({"evictionHard": {"nodefs.available": "5%"}}, 0),
        ({"evictionHard": {}, "mergeDefaultEvictionSettings": True}, 100 << 20),
        ({"evictionHard": {"memory.available": "25%"}}, 256 << 20),
        ({"evictionHard": {"memory.available": "100%"}}, 0),
    ],
)
def test_eviction_threshold(config, threshold):
    assert resolve_settings(config, (1, 34)).eviction_threshold(1 << 30) == threshold


@pytest.mark.parametrize(
    ("minor", "config", "cause"),
    [
        (34, {"memoryThrottlingFactor": 0}, "above 0"),
        (37, {"memoryThrottlingFactor": 1.1}, "at most 1"),
        (37, {"memoryThrottlingFactor": "0.9"}, "memoryThrottlingFactor .* wrong type"),
        (37, {**OFF, "memoryThrottlingFactor": 0.8}, "needs the MemoryQoS"),
        (36, TIERED, "needs the MemoryQoS"),
        (37, {"memoryReservationPolicy": "Soft"}, "Choose one of None, TieredReservation"),
        (38, {"memoryReservationPolicy": "Hard"}, "needs the NodeMemoryReservationPolicy"),
        (37, {"featureGates": {"NodeMemoryReservationPolicy": True}}, "no feature gate"),
        (34, {"featureGates": {"MemoryQOS": True}}, "Write MemoryQoS"),
        (34, {"featureGates": {"SidecarContainers": False}}, "locked"),
        (34, {"kubeReserved": {"memory": "1GB"}}, "kubeReserved.memory.*1Gi"),
        (34, {"kubeReserved": {"cpu": 1}}, "in quotes"),
        (34, {"kubeReserved": {"memory": "4Gi"}}, "more than the node's 4 GiB"),
        (34, {"enforceNodeAllocatable": ["kube-reserved"]}, "kubeReservedCgroup must be set"),
        (34, {"enforceNodeAllocatable": ["none", "pods"]}, "nothing else"),
        (34, {"cgroupsPerQOS": False}, "must be set to"),
        (34, {"memorySwap": {"swapBehavior": "UnlimitedSwap"}}, "NoSwap, LimitedSwap"),
        (34, {"qosReserved": {"memory": "150%"}}, "percentage"),
    ],
)
def test_rejections(minor, config, cause):
    (problem,) = validate(config, (1, minor), 4 << 30)
    assert re.search(cause, problem)


def test_ignored_fields_are_named():
    config = {**TIERED, "memoryThrottlingfactor": 0.8, "kubeletCgroups": "/k", "cgroupDriver": "x"}
    assert ignored_fields(config, (1, 35)) == [
        "Kubelet 1.35 has no memoryReservationPolicy, and ignores it.",
        'The kubelet ignores "memoryThrottlingfactor". Did you mean memoryThrottlingFactor?',
    ]
