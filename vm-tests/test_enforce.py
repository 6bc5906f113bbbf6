"""Corrections on a quick node."""

import json

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import (
    CORRECTIONS,
    VECTORS,
    await_counted,
    await_finding,
    await_incident,
    await_known,
    await_value,
    check,
    errors,
    incidents,
    relative,
    select,
    settings_tree,
    squeeze,
    start_with,
    unit_properties,
    verdicts,
)

ANNOTATION = "memqos.io/protection"
GUARD_MIB = 2


def changes(memqos, command):
    return json.loads(memqos.cli(f"{command} -o json").stdout)["changes"]


@pytest.mark.quick(driver="systemd", oom_policy=True)
def test_drift_is_repaired_and_nothing_else_changes(bare_quick_node, memqos, guest):
    node = bare_quick_node
    pod = node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    # Someone else's setting, which a careless reconciler would reset.
    guest.run(f"systemctl set-property --runtime {node.kubepods.unit} CPUQuota=90%")
    start_with(memqos, mode="enforce")
    await_known(memqos, pod)
    before = settings_tree(node)

    for group in node.kubepods, node.burstable, pod, pod["app"]:
        group.set({"memory.low": 0})
        await_value(group, "memory.low", 64 * MIB)
    pod["app"].set({"memory.high": 32 * MIB})
    await_value(pod["app"], "memory.high", "max")
    assert settings_tree(node) == before
    assert "90000" in node.kubepods.read("cpu.max")

    guest.run("systemctl daemon-reload")
    for group in node.kubepods, pod, pod["app"]:
        guest.run(f"systemctl set-property --runtime {group.unit} TasksMax=5000")
    assert memqos.metrics().sum(CORRECTIONS, result="applied") == 5
    assert settings_tree(node) == before

    for _ in range(3):
        await_value(pod, "memory.low", 64 * MIB)
        guest.run(f"cp -n /bin/dash /run/rival; /run/rival -c 'echo 0 >{pod.cgroup}/memory.low'")
    await_finding(memqos, "competing_writer", **pod.selector)
    assert pod.value("memory.low") == 0
    assert memqos.metrics().sum(CORRECTIONS, result="abandoned") == 1
    (rival,) = select(check(memqos), "competing_writer")
    assert rival["message"].startswith("rival (PID")


@pytest.mark.quick(driver="systemd", config={}, oom_policy=True)
def test_a_property_waits_for_the_runtime_and_spares_devices(bare_quick_node, memqos):
    node, members = bare_quick_node, {"app": Resources("64Mi", "128Mi")}
    start_with(memqos, mode="enforce", reservation="tiered")
    web, gpu = (node.add_pod(name, members, announce=False) for name in ("web", "gpu"))
    gpu.manifest["spec"]["containers"][0]["resources"]["limits"]["example.com/gpu"] = 1
    running, web["app"].status["state"] = web["app"].status["state"], {"waiting": {}}
    for pod in gpu, web:
        pod.announce()
        await_value(pod["app"], "memory.low", 64 * MIB)
        assert "MemoryLow=0" in unit_properties(pod["app"])

    web["app"].status["state"] = running
    node.publish()
    wait_until(lambda: f"MemoryLow={64 * MIB}" in unit_properties(web["app"]))
    assert "MemoryLow=0" in unit_properties(gpu["app"])


@pytest.mark.quick(driver="systemd", config={})
def test_a_property_is_not_set_if_that_would_clear_oom_group(bare_quick_node, memqos):
    pod = bare_quick_node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    memqos.reset()
    memqos.configure(reservation="tiered")
    results = {each["cgroup"]: each["result"] for each in changes(memqos, "apply")}

    assert results[relative(pod)] == "applied"
    assert results[relative(pod["app"])] == "file_only"
    assert pod["app"].value("memory.low") == 64 * MIB
    assert pod["app"].value("memory.oom.group") == 1


def test_the_missing_memory_low_of_1_36_is_mended(bare_quick_node, memqos):
    node, case = bare_quick_node, VECTORS["v136-tiered-root-low-missing"]
    memqos.reset()
    pod = node.add_vector(case)
    assert node.kubepods.value("memory.low") == 0
    start_with(memqos, mode="enforce", node_memory_bytes=case["node_capacity_bytes"])
    requests = case["expected"]["burstable"]["memory.low"]
    await_value(node.kubepods, "memory.low", requests)
    assert not errors(check(memqos))

    node.remove_cgroups([pod.cgroup])
    node.pods.remove(pod)
    node.publish()
    wait_until(lambda: not memqos.metrics().samples("memqos_floor_bytes", **pod.selector))
    assert node.kubepods.value("memory.low") == requests, "a sum is lowered only after two cycles"


@pytest.mark.quick(config={}, limit="400Mi")
def test_tiered_reservation_with_choices(bare_quick_node, memqos):
    node = bare_quick_node
    rule = {"namespace": node.namespace, "labels": {"tier": "gold"}, "tier": "hard"}
    start_with(memqos, mode="enforce", reservation="tiered", tiers=[rule])
    guaranteed, burstable = {"app": Resources(limit="32Mi")}, {"app": Resources("16Mi", "64Mi")}
    pods = {
        (32, 0): node.add_pod("plain", guaranteed),
        (0, 16): node.add_pod("wishful", burstable, annotations={ANNOTATION: "hard"}),
        (16, 0): node.add_pod("gold", burstable, labels={"tier": "gold"}),
        (0, 32): node.add_pod("softened", guaranteed, annotations={ANNOTATION: "soft"}),
    }
    untouched = [
        node.add_pod("dropped", guaranteed, annotations={ANNOTATION: "none"}),
        node.add_pod("alone", guaranteed, annotations={ANNOTATION: "unmanaged"}),
        node.add_pod("no-request", labels={"tier": "gold"}),
    ]
    await_known(memqos, *untouched)
    for (hard, soft), pod in pods.items():
        await_value(pod["app"], "memory.low", soft * MIB)
        await_value(pod["app"], "memory.min", (hard - GUARD_MIB * (hard == 32)) * MIB)
        assert (pod.value("memory.min"), pod.value("memory.low")) == (hard * MIB, soft * MIB)
    for group in (each for pod in untouched for each in (pod, pod["app"])):
        assert (group.value("memory.min"), group.value("memory.low")) == (0, 0)
    assert node.burstable.value("memory.min") == 16 * MIB
    assert node.kubepods.value("memory.low") >= 48 * MIB
    kinds = {each["kind"] for each in check(memqos)}
    assert kinds - {"kernel_ignores_min"} == {"choice_refused"}

    # Verdicts follow memqos's own promise.
    softened = pods[0, 32]
    softened["app"].run(workloads.fill_cache(24))
    squeeze(untouched[-1]["app"], 380)
    assert set(verdicts(await_counted(memqos, softened["app"]), softened["app"])) == {"soft_yield"}


def test_the_guard_saves_a_guaranteed_pod_from_its_cache(bare_quick_node, memqos, guest):
    start_with(memqos, mode="enforce", guard_kubelet_values=True)
    pod = bare_quick_node.add_pod("db", {"app": Resources(limit="64Mi")})
    await_value(pod["app"], "memory.min", (64 - GUARD_MIB) * MIB)
    pod["app"].run(workloads.fill_cache(256, "first") + f"; rm {workloads.DIRECTORY}/first")
    assert not select(check(memqos), "page_cache_oom_risk")

    # What the pod holds outside the container widens the margin.
    pod.sandbox.spawn(workloads.hold_anonymous(8))
    wait_until(lambda: pod["app"].value("memory.min") < 56 * MIB, 60, "a wider margin")
    pod["app"].run(workloads.fill_cache(256))
    assert not incidents(memqos, "oom_kill", **pod.selector)


@pytest.mark.quick(driver="systemd", oom_policy=True)
def test_the_guard_reaches_the_child_that_crun_makes(bare_quick_node, memqos, guest):
    pod = bare_quick_node.add_pod("db", {"app": Resources(limit="64Mi")})
    scope, child = pod["app"], f"{pod['app'].cgroup}/container"
    guest.run(
        f"""set -e; mkdir {child}; echo {scope.pid} >{child}/cgroup.procs
        echo +memory >{scope.cgroup}/cgroup.subtree_control
        cd {child}; echo 64M >memory.max; echo 64M >memory.min
        echo 1 >memory.oom.group; echo 0 >memory.swap.max"""
    )
    start_with(memqos, mode="enforce", guard_kubelet_values=True)
    wait_until(lambda: int(guest.read(f"{child}/memory.min")) == (64 - GUARD_MIB) * MIB)
    await_value(scope, "memory.min", (64 - GUARD_MIB) * MIB)
    guest.run(workloads.fill_cache(256), cgroup=child)
    assert set(verdicts(await_counted(memqos, scope), scope)) == {"own_limit"}


@pytest.mark.quick(config={"memoryThrottlingFactor": 0.6})
def test_relief_lets_a_stuck_container_finish(bare_quick_node, memqos):
    start_with(memqos, mode="enforce", relieve_throttling_after_seconds=5)
    pod = bare_quick_node.add_pod("stuck", {"app": Resources("32Mi", "128Mi")})
    assert pod["app"].value("memory.high") != "max"
    pod["app"].run(workloads.touch_anonymous(120), timeout=60)

    assert pod["app"].value("memory.high") == "max"
    assert (
        await_incident(memqos, "correction", **pod["app"].selector)["details"]["reason"] == "relief"
    )
    assert not select(check(memqos), "drift")
    assert "is enforcing" in memqos.cli("undo", check=False).stderr
    memqos.stop()
    assert [(each["file"], each["result"]) for each in changes(memqos, "undo")] == [
        ("memory.high", "skipped")
    ]


def test_nothing_is_written_on_unsure_ground(bare_quick_node, memqos, guest):
    node = bare_quick_node
    pod = node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    start_with(memqos, mode="enforce")
    await_known(memqos, pod)

    def withheld(reason, mend):
        wait_until(lambda: f"withheld: {reason}" in memqos.journal(20), 30, reason)
        assert pod.value("memory.low") == 0
        mend()
        await_value(pod, "memory.low", 64 * MIB)

    guest.write("/run/quick-node/pods.json", "{ not json")
    wait_until(lambda: memqos.metrics().sum("memqos_pods_stale_seconds") > 0)
    pod.write("memory.low", 0)
    withheld("The pod list is not current", node.publish)

    guest.run("systemctl stop kubelet")
    pod.write("memory.low", 0)
    withheld("The kubelet is not running", node.restart_kubelet)


@pytest.mark.quick(config={})
def test_observing_and_dry_runs_write_to_no_cgroup(bare_quick_node, memqos, guest):
    """Traced in the kernel, so a write through systemd would show too. `apply` is the control."""
    node = bare_quick_node
    pod = node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    pod.write("memory.min", 8 * MIB)
    tracing = "/sys/kernel/tracing"

    def memory_writes():
        return [line for line in guest.read(f"{tracing}/trace").splitlines() if "_write" in line]

    start_with(memqos, reservation="tiered")
    await_finding(memqos, "drift", **pod.selector)
    probes = [f"memory_{name}_write" for name in ("min", "low", "high", "max")]
    guest.run(
        f"cd {tracing}; echo >trace; "
        + "".join(f"echo 'p:writes/{name} {name}' >>kprobe_events; " for name in probes)
        + "echo 1 >events/writes/enable"
    )
    try:
        pod["app"].run(workloads.fill_cache(160))
        await_counted(memqos, pod["app"])
        planned = changes(memqos, "apply --dry-run")
        assert memqos.metrics().sum("memqos_floor_bytes", **pod.selector) == 0
        assert memory_writes() == []
        assert not guest.exists("/var/lib/memqos/journal.jsonl")

        made = changes(memqos, "apply")
        assert len(memory_writes()) == len(made) == len(planned) > 4
    finally:
        guest.run(f"cd {tracing}; echo 0 >events/writes/enable; echo >kprobe_events")


# The steps of a correction: the journal's sync, the call to systemd, and the write to the file.
DIE_AT = """
import os, sys
from memqos.cgroups.units import Systemd
from memqos.cli.main import cli
from memqos.enforce import journal, writer

countdown = int(sys.argv[1])

def fatal(function):
    def step(*arguments):
        global countdown
        countdown -= 1
        if countdown < 0:
            os.kill(os.getpid(), 9)
        return function(*arguments)
    return step

journal.Journal._append = fatal(journal.Journal._append)
Systemd.set_runtime_properties = fatal(Systemd.set_runtime_properties)
writer._write = fatal(writer._write)
cli(sys.argv[2:])
"""


@pytest.mark.quick(driver="systemd", config={}, oom_policy=True)
def test_sigkill_at_each_step_then_undo(bare_quick_node, memqos, guest):
    node = bare_quick_node
    pod = node.add_pod("db", {"app": Resources(limit="64Mi")})
    chain = [node.kubepods, pod, pod["app"]]
    memqos.reset()
    memqos.configure(reservation="tiered")
    guest.write("/run/die_at.py", DIE_AT)
    before = settings_tree(node), unit_properties(*chain)

    def die_at(step, command):
        result = guest.run(f"/opt/memqos/bin/python /run/die_at.py {step} {command}", check=False)
        assert result.returncode in (137, -9), result.stderr
        values = [group.value("memory.min") for group in chain]
        assert values == sorted(values, reverse=True), "an ancestor covers what is under it"

    # Steps 0 to 2 are those of kubepods. At 4, the pod's is journalled and not yet made.
    for step in 0, 1, 2, 4:
        die_at(step, "apply")
        if step == 4:
            memqos.configure(mode="enforce")
            memqos.start()
            await_value(pod["app"], "memory.min", (64 - GUARD_MIB) * MIB)
            assert unit_properties(*chain) != before[1]
            assert not errors(check(memqos))
            memqos.stop()
            die_at(1, "undo")
            die_at(2, "undo")
        memqos.cli("undo")
        assert (settings_tree(node), unit_properties(*chain)) == before
    assert changes(memqos, "undo") == []
