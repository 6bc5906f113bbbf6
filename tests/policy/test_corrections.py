import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from memqos.config import Config, TierRule
from memqos.node import Usage, parent_path
from memqos.policy.audit import audit
from memqos.policy.corrections import Hazard, plan_corrections
from memqos.policy.findings import SUM_PATIENCE, amount
from states import (
    BURSTABLE,
    GATE_ON,
    KUBEPODS,
    MIB,
    TIERED,
    container_path,
    kubelet,
    node,
    pod_path,
    put,
    sized,
)
from strategies import disturbed_nodes

ENFORCE = Config(mode="enforce")
OWN_TIERS = Config(mode="enforce", reservation="tiered")


def plan(state, config=ENFORCE, stuck=()):
    return plan_corrections(audit(state, config), state, config, stuck)


def changes(state, config=ENFORCE):
    return [(c.cgroup, c.file, c.new // MIB) for c in plan(state, config).corrections]


def enact(state, correction):
    put(state, correction.cgroup, {correction.file: correction.new})
    state.corrected.setdefault(correction.cgroup, {})[correction.file] = correction.new


def test_a_healthy_node_needs_nothing():
    assert changes(node(sized("a", 64, 64), sized("b", 64, 128), sized("c"))) == []


def test_tiered_raises_from_the_top_and_guards_the_container():
    state = node(pod := sized("db", 64, 64), version="1.34", config={})
    assert changes(state, OWN_TIERS) == [
        (KUBEPODS, "memory.min", 64),
        (pod_path(pod), "memory.min", 64),
        (container_path(pod), "memory.min", 62),
    ]


@pytest.mark.parametrize(
    ("fields", "hazard"),
    [
        ({}, None),
        ({"running": False}, Hazard.STARTING),
        ({"has_devices": True}, Hazard.DEVICES),
    ],
)
def test_systemd_is_kept_from_a_container_that_it_could_harm(fields, hazard):
    state = node(pod := sized("db", 64, 64), version="1.34", config={})
    container = structs.replace(pod.containers[0], **fields)
    state.pods = [structs.replace(pod, containers=(container,))]
    corrections = plan(state, OWN_TIERS).corrections
    assert [each.hazard for each in corrections] == [None, None, hazard]

    for each in corrections:
        enact(state, each)
    state.unit_values[container_path(pod)] = {"memory.min": 0}
    property_only = [] if hazard else [(container_path(pod), "memory.min", 62)]
    assert changes(state, OWN_TIERS) == property_only


def test_repairing_a_containers_memory_min_guards_it_too():
    state = node(pod := sized("db", 64, 64))
    put(state, container_path(pod), {"memory.min": 0})
    assert changes(state) == [(container_path(pod), "memory.min", 62)]


def test_the_margin_follows_what_the_pod_cannot_give_back():
    state = node(pod := sized("db", 64, 64))
    state.usage[container_path(pod)] = Usage(30 * MIB, anon=30 * MIB)
    state.usage[pod_path(pod)] = Usage(55 * MIB, cache=20 * MIB)
    config = Config(mode="enforce", guard_kubelet_values=True)
    assert changes(state, config) == [(container_path(pod), "memory.min", 64 - 5 - 1)]


def test_a_rollback_is_cleared_from_the_bottom_and_sums_wait():
    state = node(pod := sized("web", 64, 128, age=500), version="1.34", config=GATE_ON)
    state.kubelet = kubelet("1.34", {})
    assert [(c.cgroup, c.file, c.new, c.patience) for c in plan(state).corrections] == [
        (container_path(pod), "memory.high", "max", 0),
        (container_path(pod), "memory.min", 0, 0),
        (pod_path(pod), "memory.min", 0, 0),
        (BURSTABLE, "memory.min", 0, SUM_PATIENCE),
        (KUBEPODS, "memory.min", 0, SUM_PATIENCE),
    ]


def test_a_pod_older_than_the_policy_is_left_to_be_recreated():
    state = node(sized("db", 64, 64, age=500))
    for path in list(state.cgroups)[3:]:
        put(state, path, {"memory.min": 0})
    assert changes(state) == []


def test_after_one_repair_the_kubelet_still_keeps_its_own_sums():
    state = node(sized("db", 64, 64))
    state.corrected[KUBEPODS] = {"memory.min": 32 * MIB}
    state.pods.append(sized("pending", 16, 16))
    assert [each.patience for each in plan(state).corrections] == [SUM_PATIENCE]


def test_throttling_is_never_started():
    state = node(pod := sized("web", 64, 128), config=TIERED | {"memoryThrottlingFactor": 0.9})
    put(state, container_path(pod), {"memory.high": "max"})
    assert changes(state) == []


def test_what_the_kubelet_would_overwrite_is_refused_up_front():
    state = node(sized("db", 64, 64), version="1.36", config=GATE_ON)
    assert changes(state, OWN_TIERS) == []
    assert "choice_refused" in {each.kind for each in audit(state, OWN_TIERS).findings}

    state = node(sized("db", 64, 64, annotations={"memqos.io/protection": "soft"}))
    assert changes(state) == []
    assert "choice_refused" in {each.kind for each in audit(state, ENFORCE).findings}


def test_a_rule_raises_only_its_own_namespace_and_labels():
    gold = sized("gold", 64, 128, labels={"tier": "gold"})
    elsewhere = sized("other", 64, 128, labels={"tier": "gold"}, namespace="other")
    state = node(gold, elsewhere, sized("plain", 64, 128))
    config = Config(mode="enforce", tiers=(TierRule("default", "hard", {"tier": "gold"}),))
    assert [each for each in changes(state, config) if each[1] == "memory.min"] == [
        (path, "memory.min", 64) for path in (BURSTABLE, pod_path(gold), container_path(gold))
    ]


def test_no_more_is_reserved_than_the_node_can_give():
    state = node(sized("a", 600, 600), sized("b", 600, 600), config={}, capacity=1000)
    assert changes(state, OWN_TIERS) == []
    assert "more than the node can give" in plan(state, OWN_TIERS).withheld[0]


@pytest.mark.parametrize(
    "doubt",
    [
        {"problem": "It cannot be read."},
        {"doubtful_files": ("/config.yaml",)},
        {"settings": kubelet("1.45", TIERED).settings},
    ],
)
def test_nothing_is_planned_on_unsure_ground(doubt):
    state = node(pod := sized("web", 64, 128))
    put(state, pod_path(pod), {"memory.low": 0})
    assert changes(state)
    state.kubelet = structs.replace(state.kubelet, **doubt)
    assert plan(state).corrections == ()
    assert plan(state).withheld


def test_a_pod_that_is_being_resized_is_left_alone():
    state = node(pod := structs.replace(sized("web", 64, 128), resizing=True))
    put(state, pod_path(pod), {"memory.low": 0})
    assert changes(state) == []


@settings(derandomize=True, max_examples=300, deadline=None)
@given(disturbed_nodes())
def test_applying_twice_changes_nothing(case):
    state, config = case
    for correction in plan(state, config).corrections:
        assert correction.file != "memory.high" or amount(correction.new) > amount(correction.old)
        enact(state, correction)
    assert plan(state, config).corrections == ()


@settings(derandomize=True, max_examples=300, deadline=None)
@given(disturbed_nodes())
def test_no_floor_falls_below_both_its_start_and_its_end(case):
    state, config = case

    def delivered():
        """By container and file, the least of the settings on the way up."""
        floors = {}
        for pod in state.pods:
            for file in "memory.min", "memory.low":
                path, settings_above = container_path(pod), []
                while path:
                    settings_above.append(amount(state.cgroups[path].values[file]))
                    path = parent_path(path)
                floors[pod.name, file] = min(settings_above)
        return floors

    steps = [delivered()]
    for correction in plan(state, config).corrections:
        enact(state, correction)
        steps.append(delivered())
    for step in steps:
        assert all(step[key] >= min(steps[0][key], steps[-1][key]) for key in step)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.sampled_from(["soft", "none", "hard", "unmanaged"]), st.booleans(), st.data())
def test_an_annotation_neither_raises_a_pod_nor_dilutes_a_neighbour(wish, guaranteed, data):
    version, kubelet_config, config = data.draw(
        st.sampled_from(
            [("1.37", TIERED, ENFORCE), ("1.34", GATE_ON, ENFORCE), ("1.34", {}, OWN_TIERS)]
        )
    )
    asker = sized(
        "asker", 64, 64 if guaranteed else 128, annotations={"memqos.io/protection": wish}
    )
    state = node(
        asker, sized("b", 32, 64), sized("g", 16, 16), version=version, config=kubelet_config
    )
    before = state.cgroups[pod_path(asker)].values["memory.min"]
    for correction in plan(state, config).corrections:
        enact(state, correction)

    assert audit(state, config).shortfalls == []
    if not guaranteed:
        assert state.cgroups[pod_path(asker)].values["memory.min"] <= before
