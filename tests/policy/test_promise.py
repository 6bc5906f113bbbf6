import json
from pathlib import Path

import pytest

from memqos.kube.pod import parse_pod
from memqos.kube.settings import parse_version, resolve_settings, validate
from memqos.policy.promise import Machine, kubelet_view, promise_node, promise_pod

VECTORS = json.loads((Path(__file__).parents[1] / "data/kubelet-vectors.json").read_text())
MI = 1 << 20
MACHINE = Machine(16 << 30)
GATE_ON = {"featureGates": {"MemoryQoS": True}}


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
def test_vector(case):
    version = parse_version(case["kubelet_version"])
    settings = resolve_settings(case["config"], version)
    capacity = case["node_capacity_bytes"]
    machine = Machine(capacity, case["page_size"], case.get("node_swap_bytes", 0))
    pods = [parse_pod(each) for each in (case["pod"], *case.get("other_pods", ()))]
    node = promise_node(pods, settings, machine)
    promise = promise_pod(pods[0], settings, machine)
    expected = case["expected"]

    assert validate(case["config"], version, capacity) == []
    assert settings.allocatable(capacity) == case["node_allocatable_bytes"]
    assert pods[0].qos_class == expected["qos_class"]
    assert node.kubepods == expected["kubepods"]
    assert node.burstable == expected["burstable"]
    assert node.besteffort == expected["besteffort"]
    assert promise.pod == expected["pod"]
    assert promise.containers == expected["containers"]
    assert node.reserved == {
        case["config"][f"{owner}ReservedCgroup"]: values
        for owner in ("kube", "system")
        if (values := expected.get(f"{owner}_reserved")) and values["memory.max"] != "max"
    }


def container(name, request, **fields):
    return {"name": name, "resources": {"requests": {"memory": request}}, **fields}


@pytest.mark.parametrize(
    ("version", "gates", "request_mib", "score"),
    [
        ((1, 27), {}, 256, 997),
        ((1, 28), {}, 256, 997),
        ((1, 28), {"SidecarContainers": True}, 320, 997),
        ((1, 31), {}, 320, 997),
        ((1, 32), {}, 320, 985),
    ],
)
def test_sidecars_count_by_version_and_gate(version, gates, request_mib, score):
    spec = {
        "initContainers": [container("proxy", "64Mi", restartPolicy="Always")],
        "containers": [container("app", "256Mi")],
    }
    settings = resolve_settings({"featureGates": {"MemoryQoS": True, **gates}}, version)
    promise = promise_pod(parse_pod({"spec": spec}), settings, MACHINE)
    assert promise.pod["memory.min"] == request_mib * MI
    assert promise.containers["proxy"]["oom_score_adj"] == score


@pytest.mark.parametrize(
    ("version", "gates", "limit"),
    [
        ((1, 33), {}, "max"),
        ((1, 33), {"PodLevelResources": True}, 512 * MI),
        ((1, 34), {}, 512 * MI),
        ((1, 34), {"PodLevelResources": False}, "max"),
    ],
)
def test_pod_level_resources_count_by_version_and_gate(version, gates, limit):
    spec = {"resources": {"limits": {"memory": "512Mi"}}, "containers": [{"name": "app"}]}
    settings = resolve_settings({"featureGates": gates}, version)
    promise = promise_pod(parse_pod({"spec": spec}), settings, MACHINE)
    assert promise.pod["memory.max"] == promise.containers["app"]["memory.max"] == limit


@pytest.mark.parametrize(
    ("minor", "qos_class"), [(33, "Burstable"), (34, "BestEffort"), (37, "Burstable")]
)
def test_an_empty_pod_level_block_misclassifies_until_1_37(minor, qos_class):
    pod = parse_pod({"spec": {"resources": {}, "containers": [container("app", "1Mi")]}})
    assert kubelet_view(pod, resolve_settings({}, (1, minor))).qos_class == qos_class


def test_sums_follow_the_spec_and_cgroups_what_was_actuated():
    pod = parse_pod(
        {
            "spec": {"containers": [container("app", "200Mi")]},
            "status": {"containerStatuses": [container("app", "100Mi")]},
        }
    )
    settings = resolve_settings(GATE_ON, (1, 34))
    promise = promise_pod(pod, settings, MACHINE)
    assert promise.pod["memory.min"] == promise.containers["app"]["memory.min"] == 100 * MI
    assert promise_node([pod], settings, MACHINE).burstable["memory.min"] == 200 * MI


def test_overhead_protects_a_best_effort_pod_but_is_in_no_sum():
    pod = parse_pod({"spec": {"overhead": {"memory": "8Mi"}, "containers": [{"name": "app"}]}})
    settings = resolve_settings({"memoryReservationPolicy": "TieredReservation"}, (1, 37))
    assert promise_pod(pod, settings, MACHINE).pod["memory.low"] == 8 * MI
    assert promise_node([pod], settings, MACHINE).kubepods["memory.min"] == 0


def test_without_qos_cgroups_only_containers_are_promised():
    pod = parse_pod({"spec": {"containers": [container("app", "1Mi")]}})
    settings = resolve_settings({**GATE_ON, "cgroupsPerQOS": False}, (1, 34))
    promise = promise_pod(pod, settings, MACHINE)
    assert (promise.pod, promise.containers["app"]["memory.min"]) == ({}, MI)
    assert promise_node([pod], settings, MACHINE).kubepods == {}


def test_the_largest_limit_reads_back_as_max():
    spec = {"containers": [{"name": "app", "resources": {"limits": {"memory": "8Ei"}}}]}
    promise = promise_pod(parse_pod({"spec": spec}), resolve_settings({}, (1, 37)), MACHINE)
    assert promise.containers["app"]["memory.max"] == "max"
