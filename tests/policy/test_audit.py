import pytest
from msgspec import structs

from memqos.config import Config
from memqos.policy.audit import audit
from memqos.policy.pod_audit import Floor
from states import (
    BURSTABLE,
    CASES,
    GATE_ON,
    KUBEPODS,
    MIB,
    TIERED,
    container_path,
    from_vector,
    kubelet,
    node,
    pod_path,
    put,
    sized,
    tamper,
)

RISKS = {"page_cache_oom_risk", "implicit_throttling_factor", "protection_off"}


def found(state, patient=False):
    """Kind, severity and cgroup of all but the standing risks."""
    return {
        (each.kind, each.severity, each.cgroup)
        for each in audit(state, Config()).findings
        if bool(each.patience) == patient and each.kind not in RISKS
    }


def floor(state):
    return audit(state, Config()).pods[0].floors["app"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_node_laid_out_from_a_vector_is_healthy(case):
    expected = set()
    if case["kubelet_version"] == "1.36" and "memoryReservationPolicy" in case["config"]:
        expected = {("protection_voided", "error", KUBEPODS)}
    assert found(from_vector(case)) == expected
    assert found(from_vector(case), patient=True) == set()


def test_a_zeroed_pod_is_drift_that_voids_its_containers():
    state = node(pod := sized("db", 64, 64))
    put(state, pod_path(pod), {"memory.min": 0})
    assert found(state) == {
        ("drift", "error", pod_path(pod)),
        ("protection_voided", "error", pod_path(pod)),
    }
    assert floor(state) == Floor(64 * MIB, "memory.min", 64 * MIB)


def test_a_kubelet_restart_does_not_excuse_a_pod_that_was_made_under_the_policy():
    state = node(pod := sized("db", 64, 64, age=500))
    put(state, pod_path(pod), {"memory.min": 0})
    assert ("drift", "error", pod_path(pod)) in found(state)
    assert floor(state).size == 64 * MIB


def test_an_old_pod_with_nothing_set_waits_unless_someone_was_seen_to_zero_it():
    pod = sized("db", 64, 64, age=500)
    state = node(pod)
    for path in pod_path(pod), container_path(pod):
        tamper(state, path, "memory.min", 0)
    assert {kind for kind, *_ in found(state)} == {"drift", "protection_voided"}
    assert floor(state).size == 64 * MIB

    state.writes.clear()
    assert {each[:2] for each in found(state)} == {("awaiting_recreation", "warning")}
    assert floor(state) == Floor(64 * MIB)


def test_a_container_that_restarts_in_an_old_pod_is_promised_nothing_yet():
    old = sized("db", 64, 64, age=500)
    fresh = structs.replace(sized("db", 64, 64).containers[0], restart_count=1)
    state = node(pod := structs.replace(old, containers=(fresh,)))
    put(state, pod_path(pod), {"memory.min": 0})
    assert found(state) == {("awaiting_recreation", "warning", pod_path(pod))}
    assert floor(state).file is None


def test_an_upgrade_from_1_35_leaves_burstable_memory_min():
    state = node(pod := sized("web", 64, 128, age=500), version="1.35", config=GATE_ON)
    state.kubelet = kubelet("1.37", {})
    state.taken_at = state.kubelet.started_at + 5
    put(state, KUBEPODS, {"memory.min": 0})
    assert found(state) == {
        ("stale_protection", "warning", BURSTABLE),
        ("stale_protection", "warning", pod_path(pod)),
        ("stale_protection", "warning", container_path(pod)),
        ("stale_throttle", "warning", container_path(pod)),
    }


def test_a_sum_that_lags_a_deletion_or_a_new_pod_needs_patience():
    state = node(sized("stays", 64, 128), gone := sized("gone", 32, 64))
    state.pods.remove(gone)
    assert found(state) == set()
    assert {kind for kind, *_ in found(state, patient=True)} == {"drift"}

    state = node(sized("stays", 64, 128))
    state.pods.append(sized("pending", 32, 64))
    assert found(state) == set()


def test_a_kubelet_has_a_cycle_to_sum_the_pods_that_it_finds_running():
    state = node(sized("db", 64, 64, age=500))
    state.taken_at = state.kubelet.started_at + 55
    tamper(state, KUBEPODS, "memory.min", 0, "kubelet")
    assert found(state) == set()
    state.taken_at += 30
    assert ("drift", "error", KUBEPODS) in found(state)


def test_a_resized_pod_does_not_excuse_a_sum_of_zero():
    state = node(structs.replace(sized("db", 64, 64), resized=True))
    put(state, KUBEPODS, {"memory.min": 32 * MIB})
    assert found(state) == set()
    assert ("protection_diluted", "error", KUBEPODS) in found(state, patient=True)
    put(state, KUBEPODS, {"memory.min": 0})
    assert ("protection_voided", "error", KUBEPODS) in found(state)


@pytest.mark.parametrize("change", [{"terminating": True}, {"resizing": True}])
def test_a_pod_in_transition_is_not_judged(change):
    state = node(pod := structs.replace(sized("db", 64, 64), **change))
    put(state, container_path(pod), {"memory.min": 0})
    assert found(state) == set()


@pytest.mark.parametrize(
    ("annotation", "exempt"),
    [
        ("class.memory-qos.nri.io", True),
        ("memory.high.memory-qos.nri.io/app", True),
        ("memory.high.memory-qos.nri.io/other", False),
        ("io.kubernetes.cri-o.UnifiedCgroup.app", True),
        ("unified-cgroup.crio.io/app", True),
        ("unified-cgroup.crio.io/webapp", False),
        ("balloon.balloons.resource-policy.nri.io", False),
    ],
)
def test_an_override_through_the_runtime_is_not_drift(annotation, exempt):
    state = node(pod := sized("web", 64, 128, annotations={annotation: "x"}))
    put(state, container_path(pod), {"memory.high": 100 * MIB})
    assert (found(state) == set()) == exempt


def test_an_ancestor_above_kubepods_voids_everything():
    state = node(sized("db", 64, 64))
    below = dict(state.cgroups)
    state.kubepods, state.cgroups = "/kubelet/kubepods", {}
    put(state, "/kubelet", {"memory.min": 0, "memory.low": 0})
    for path, cgroup in below.items():
        put(state, f"/kubelet{path}", cgroup.values)
    assert found(state) == {("protection_voided", "error", "/kubelet")}


def test_reserved_cgroups():
    config = TIERED | {
        "systemReserved": {"memory": "256Mi"},
        "systemReservedCgroup": "/system",
        "enforceNodeAllocatable": ["pods", "system-reserved"],
    }
    state = node(config=config)
    put(state, "/system", {"memory.min": 256 * MIB, "memory.max": 256 * MIB})
    assert found(state) == set()
    put(state, "/system", {"memory.min": 0})
    assert found(state) == {("drift", "error", "/system")}


def test_a_configuration_that_may_not_be_in_force_gives_no_error_and_no_floor():
    state = node(sized("db", 64, 64), config={})
    state.kubelet = structs.replace(kubelet("1.37", TIERED), doubtful_files=("/config.yaml",))
    assert {severity for _, severity, _ in found(state)} == {"warning"}
    assert floor(state).size == 0
