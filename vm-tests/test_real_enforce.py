"""Corrections under a real kubelet, runtime and systemd."""

import time

import pytest

from harness import MIB, PodSpec, Resources, wait_until, workloads
from harness.real_node import SMALL_NODE
from observe import (
    CORRECTIONS,
    await_incident,
    await_known,
    await_value,
    cache_mib,
    check,
    errors,
    incidents,
    settings_tree,
    start_with,
    unit_properties,
)

GATE_OFF = {"featureGates": {"MemoryQoS": False}, "systemReserved": SMALL_NODE["systemReserved"]}
TIME_REPAIR = """
import time
with open(path, "w") as file:
    file.write("0")
began = time.monotonic()
while open(path).read() == "0\\n" and time.monotonic() - began < 20:
    time.sleep(0.01)
result = time.monotonic() - began
"""


@pytest.mark.real(config=SMALL_NODE)
def test_a_zeroed_protection_is_repaired_within_two_seconds(bare_real_node, memqos, guest):
    node = bare_real_node
    pod = node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    wait_until(lambda: node.kubepods.value("memory.min") == 64 * MIB, 90, "the kubelet's sum")
    start_with(memqos, mode="enforce")
    await_known(memqos, pod)
    before = settings_tree(node)

    for group in pod["app"], pod, node.burstable, node.kubepods:
        seconds = guest.python(TIME_REPAIR, path=f"{group.cgroup}/memory.min")
        print(f"repaired {group.unit} in {seconds:.2f} s")
        assert seconds < 2
    assert settings_tree(node) == before
    wait_until(lambda: memqos.metrics().sum(CORRECTIONS, result="applied") == 4)


@pytest.mark.slow
@pytest.mark.real(config=GATE_OFF)
def test_tiered_reservation_on_a_node_whose_kubelet_sets_none(bare_real_node, memqos, guest):
    node = bare_real_node
    guaranteed = {"app": Resources(limit="128Mi")}
    early, neighbour = node.add_pods([PodSpec("early", guaranteed), PodSpec("neighbour")])
    pressure = node.kubepods.value("memory.max") // MIB

    def share_kept(pod):
        pod["app"].run(workloads.fill_cache(100))
        held = cache_mib(pod["app"])
        neighbour["app"].run(workloads.fill_cache(pressure, passes=3), timeout=300)
        print(f"{pod.name} kept {cache_mib(pod['app']):.1f} of {held:.1f} MiB")
        return cache_mib(pod["app"]) / held

    assert share_kept(early) < 0.5
    before = settings_tree(node), unit_properties(node.kubepods, early, early["app"])
    start_with(memqos, mode="enforce", reservation="tiered")
    await_value(early["app"], "memory.min", 126 * MIB)
    started = time.monotonic()
    assert share_kept(early) >= 0.95
    late = node.add_pod("late", guaranteed)
    await_value(late["app"], "memory.min", 126 * MIB)
    assert share_kept(late) >= 0.95

    # With the daemon stopped, nothing can be putting the values back.
    memqos.stop()
    corrected = settings_tree(node)
    changed = {path for path, value in before[0].items() if corrected[path] != value}
    assert changed == {f"{g.cgroup}/memory.min" for g in (node.kubepods, early, early["app"])}
    guest.run("systemctl daemon-reload")
    for group in node.kubepods, early:
        guest.run(f"systemctl set-property --runtime {group.unit} TasksMax=5000")
    wait_until(lambda: time.monotonic() - started > 130, 140, "two of the kubelet's cycles")
    protection = {path: value for path, value in corrected.items() if path.endswith(("min", "low"))}
    assert protection.items() <= settings_tree(node).items()
    assert errors(check(memqos)) == []

    memqos.cli("undo")
    assert unit_properties(node.kubepods, early, early["app"]) == before[1]
    assert {v for path, v in settings_tree(node).items() if path in protection} == {"0"}


@pytest.mark.real(config=SMALL_NODE)
def test_the_guard_saves_a_pod_that_reads_from_its_first_moment(bare_real_node, memqos):
    node = bare_real_node
    reader = {"app": Resources(limit="64Mi", command=workloads.fill_cache(512))}

    def outcome(name):
        pod = node.add_pod(name, reader, wait=False, spec={"restartPolicy": "Never"})
        ended = wait_until(lambda: pod.status().get("state", {}).get("terminated"), 180, "its end")
        return pod, f"{ended['reason']} {ended.get('message', '')}".strip()

    start_with(memqos)
    pod, reason = outcome("unguarded")
    assert reason == "OOMKilled"
    kill = await_incident(memqos, "oom_kill", **pod.selector)
    assert (kill["container"], kill["details"]["cause"]) == ("app", "pinned_cache")

    start_with(memqos, mode="enforce", guard_kubelet_values=True)
    for attempt in range(3):
        pod, reason = outcome(f"guarded-{attempt}")
        assert reason == "Completed"
        assert not incidents(memqos, "oom_kill", **pod.selector)
