"""Each kind of finding appears and clears, on nodes laid out from the reference vectors."""

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import (
    MGLRU,
    ROOT,
    VECTORS,
    await_finding,
    await_incident,
    await_known,
    check,
    errors,
    relative,
    select,
    uses_mglru,
)

BURSTABLE, GUARANTEED = "v137-tiered-burstable", "v137-tiered-guaranteed"
KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"


@pytest.fixture
def lay_out(bare_quick_node, memqos):
    def lay_out(name, age=0, **keys):
        case = VECTORS[name]
        memqos.reset()
        pod = bare_quick_node.add_vector(case, age=age)
        memqos.configure(node_memory_bytes=case["node_capacity_bytes"], **keys)
        memqos.start()
        await_known(memqos, pod)
        return pod

    return lay_out


def provoke(memqos, kind, **expected):
    """Both the daemon and `check` must have it. Returns `check`'s."""
    await_finding(memqos, kind)
    findings = check(memqos)
    matching = select(findings, kind, **expected)
    assert matching, findings
    assert matching[0]["message"]
    assert matching[0]["remedy"]
    return matching[0]


def clears(memqos, *kinds):
    for kind in kinds:
        await_finding(memqos, kind, present=False)


def kinds(findings):
    return {each["kind"] for each in findings} - {"kernel_ignores_min"}


def test_drift_at_every_level_names_its_writer(lay_out, memqos, guest):
    pod = lay_out(BURSTABLE)
    node = pod.node
    assert kinds(check(memqos)) == set()
    guest.run("cp /bin/dash /run/meddler")

    for group in pod["app"], pod, node.burstable, node.kubepods:
        guest.run(f"/run/meddler -c 'echo 0 >{group.cgroup}/memory.low'")
    findings = check(memqos)
    for group in pod["app"], pod, node.burstable, node.kubepods:
        (drift,) = select(findings, "drift", cgroup=relative(group), file="memory.low")
        assert (drift["severity"], drift["expected"], drift["actual"]) == ("error", 256 * MIB, 0)
    incident = await_incident(memqos, "broken_promise", **pod["app"].selector)
    assert incident["details"]["writer"]["process"] == "meddler"
    assert "Written by meddler" in incident["message"]

    for group in pod["app"], pod, node.burstable:
        group.write("memory.low", 256 * MIB)
    provoke(memqos, "protection_voided", cgroup="/kubepods", severity="error")
    node.kubepods.write("memory.low", 100 * MIB)
    provoke(memqos, "protection_diluted", cgroup="/kubepods", expected=256 * MIB, actual=100 * MIB)
    node.kubepods.write("memory.low", 256 * MIB)
    clears(memqos, "drift", "protection_voided", "protection_diluted")

    pod["app"].write("memory.high", "max")
    provoke(memqos, "drift", file="memory.high", actual="max")
    pod["app"].restart()
    clears(memqos, "drift")

    guest.write(f"/proc/{pod['app'].pid}/oom_score_adj", -500)
    provoke(memqos, "oom_score_adj", actual=-500, expected=pod["app"].oom_score_adj)
    pod["app"].restart()
    clears(memqos, "oom_score_adj")

    defaults = {"memory.low": 0, "memory.high": "max", "memory.oom.group": 0}
    right = pod["app"].values
    pod["app"].values = right | defaults
    pod["app"].restart()
    provoke(memqos, "runtime_ignores_settings", container="app", severity="error")
    pod.manifest["metadata"]["annotations"] = {"unified-cgroup.crio.io/app": "memory.low=0"}
    node.publish()
    clears(memqos, "runtime_ignores_settings")

    pod.manifest["metadata"]["annotations"] = {"memqos.io/protection": "hard"}
    pod["app"].values = right
    pod["app"].restart()
    provoke(memqos, "choice_refused", pod=pod.name)
    pod.manifest["metadata"]["annotations"] = {}
    node.publish()
    clears(memqos, "choice_refused")

    guest.run(f"touch {KUBELET_CONFIG}")
    provoke(memqos, "kubelet_config_changed", file=KUBELET_CONFIG)
    node.restart_kubelet()
    clears(memqos, "kubelet_config_changed")


def test_a_1_36_kubelet_voids_its_own_soft_reservation(lay_out, memqos):
    pod = lay_out("v136-tiered-root-low-missing")
    voided = provoke(memqos, "protection_voided", cgroup="/kubepods", file="memory.low")
    assert (voided["severity"], voided["expected"]) == ("error", 192 * MIB)
    assert not select(check(memqos), "drift")
    provoke(memqos, "implicit_throttling_factor", severity="warning")

    pod.node.kubepods.write("memory.low", 262 * MIB)
    pod.node.restart_kubelet(pod.node.config | {"memoryThrottlingFactor": 0.9})
    clears(memqos, "protection_voided", "implicit_throttling_factor")


def test_rollback_leaves_stale_values_and_a_return_leaves_old_pods(lay_out, memqos):
    pod = lay_out(BURSTABLE, age=60)
    node, tiered = pod.node, pod.node.config
    node.restart_kubelet({})
    provoke(memqos, "stale_protection", cgroup=relative(pod), expected=0, actual=256 * MIB)
    stale = provoke(memqos, "stale_throttle", container="app", expected="max")
    assert "restart the container" in stale["remedy"]
    assert "256 MiB (1 Burstable pod)" in provoke(memqos, "protection_off")["message"]
    assert not errors(check(memqos))

    for group in pod, pod["app"]:
        group.set({"memory.low": 0, "memory.high": "max"})
    clears(memqos, "stale_protection", "stale_throttle")
    assert kinds(check(memqos)) == {"protection_off"}

    node.restart_kubelet(tiered)
    for group in "kubepods", "burstable":
        getattr(node, group).set(VECTORS[BURSTABLE]["expected"][group])
    provoke(memqos, "awaiting_recreation", cgroup=relative(pod), severity="warning")
    assert kinds(check(memqos)) == {"awaiting_recreation"}
    node.remove_pod(pod)
    clears(memqos, "awaiting_recreation", "protection_off")


def test_a_resize_is_not_judged_until_it_is_done(lay_out, memqos):
    pod = lay_out("v137-tiered-no-factor")
    node, app = pod.node, pod["app"]
    larger = {"requests": {"memory": "384Mi"}, "limits": {"memory": "512Mi"}}
    pod.manifest["metadata"]["generation"] = 2
    pod.manifest["spec"]["containers"][0]["resources"] = larger
    node.publish()
    app.write("memory.low", 384 * MIB)
    assert kinds(check(memqos)) == set()

    app.status["resources"] = larger
    node.publish()
    provoke(memqos, "stale_after_resize", cgroup=relative(pod), expected=384 * MIB)
    assert not errors(check(memqos))
    pod.write("memory.low", 384 * MIB)
    clears(memqos, "stale_after_resize")


@pytest.mark.quick(driver="systemd")
def test_a_property_that_disagrees_and_a_container_outside_its_pod(lay_out, memqos, guest):
    pod = lay_out(GUARANTEED)
    assert kinds(check(memqos)) == {"page_cache_oom_risk"}
    pod.set({"memory.min": 0})
    pod.write("memory.min", 256 * MIB)
    provoke(memqos, "unit_property_mismatch", cgroup=relative(pod), expected=0, actual=256 * MIB)
    pod.set({"memory.min": 256 * MIB})
    clears(memqos, "unit_property_mismatch")

    provoke(memqos, "page_cache_oom_risk", container="app", severity="warning")
    pod.node.remove_cgroups([pod["app"].cgroup])
    clears(memqos, "page_cache_oom_risk")
    stray = f"{ROOT}/system.slice/{pod.unit}:cri-containerd:{pod['app'].id}"
    guest.run(f"mkdir {stray}")
    try:
        provoke(memqos, "container_outside_pod", container="app", severity="error")
    finally:
        guest.run(f"rmdir {stray}")
    clears(memqos, "container_outside_pod")


@pytest.mark.quick(limit="300Mi")
def test_hard_reservation_that_is_too_large_and_holds_cache(quick_node, memqos):
    pod = quick_node.add_pod("padded", {"app": Resources(limit="256Mi")})
    provoke(memqos, "reservation_too_large", actual=256 * MIB)
    pod["app"].run(workloads.fill_cache(230))
    assert not select(check(memqos), "reservation_holds_cache")
    quick_node.add_pod("needy")["app"].run(workloads.fill_cache(200))
    provoke(memqos, "reservation_holds_cache", pod="padded")
    quick_node.remove_pod(pod)
    clears(memqos, "reservation_too_large", "reservation_holds_cache")


def test_a_kubelet_from_the_future(bare_quick_node, memqos):
    memqos.reset()
    bare_quick_node.restart_kubelet(version="1.45")
    assert select(check(memqos), "kubelet_too_new")
    bare_quick_node.restart_kubelet(version="1.37")
    assert not select(check(memqos), "kubelet_too_new")


@pytest.mark.kernel("6.18")
def test_a_kernel_that_ignores_memory_min(quick_node, memqos, guest):
    was = "y" if uses_mglru(guest) else "n"
    try:
        guest.write(MGLRU, "y")
        provoke(memqos, "kernel_ignores_min", severity="warning")
        guest.write(MGLRU, "n")
        clears(memqos, "kernel_ignores_min")
    finally:
        guest.write(MGLRU, was)


def test_an_eviction_is_an_incident_once(quick_node, memqos):
    pod = quick_node.add_pod(
        "big", {"app": Resources("16Mi", command=workloads.hold_anonymous(48))}
    )
    wait_until(lambda: pod.value("memory.current") > 48 * MIB)
    message = "The node was low on resource: memory. Container app was using 49Mi, request is 16Mi."
    pod.manifest["status"] |= {"reason": "Evicted", "message": message}
    quick_node.publish()
    incident = await_incident(memqos, "eviction", qos_class="Burstable", **pod.selector)
    assert incident["details"]["request"] == 16 * MIB
    assert incident["details"]["working_set"] > 48 * MIB

    pod["app"].terminate()
    wait_until(lambda: not memqos.metrics().samples("memqos_floor_bytes", **pod.selector))
    assert memqos.metrics().sum("memqos_evictions_total", **pod.selector) == 1
