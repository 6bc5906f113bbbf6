"""OOM kills, each explained."""

import json

import pytest

from harness import MIB, PodSpec, Resources, wait_until, workloads
from harness.workloads import IDLE
from observe import (
    OOM_KILLS,
    await_finding,
    await_incident,
    await_known,
    incidents,
    relative,
)

LEAK = "busybox tail /dev/zero"


def kill_of(memqos, group):
    incident = await_incident(memqos, "oom_kill", **group.selector)
    print(incident["message"])
    return incident, incident["details"]


def test_a_child_is_killed_and_the_container_survives(quick_node, memqos):
    command = f"({workloads.touch_anonymous(200)}); exec {IDLE}"
    pod = quick_node.add_pod("web", {"app": Resources("32Mi", "100Mi", command, oom_group=False)})

    incident, kill = kill_of(memqos, pod["app"])
    wait_until(lambda: pod["app"].pids() == [pod["app"].pid], what="only the child to exit")
    assert kill["container_survived"]
    assert (kill["victim"]["name"], kill["process_count"]) == ("busybox", 1)
    assert kill["victim_bytes"] == pytest.approx(100 * MIB, rel=0.1)
    assert kill["memory"]["anon"] == pytest.approx(100 * MIB, rel=0.1)
    assert kill["memory"]["cache"] + kill["memory"]["shmem"] < 2 * MIB
    assert 0 < kill["memory"]["kernel"] < 5 * MIB
    assert kill["cause"] == "own_limit"
    assert "at the container's limit of 100 MiB" in incident["message"]
    assert memqos.metrics().sum(OOM_KILLS, qos_class="Burstable", **pod["app"].selector) == 1

    query = f"journalctl -o json MEMQOS_KIND=oom_kill MEMQOS_NAMESPACE={pod.namespace}"
    record = json.loads(wait_until(lambda: memqos.guest.run(query).stdout))
    assert (record["MEMQOS_POD"], record["MEMQOS_CONTAINER"]) == ("web", "app")
    assert json.loads(record["MEMQOS_DETAILS"]) == kill


def test_a_group_kill_is_one_incident_with_all_its_processes(quick_node, memqos):
    command = f"{IDLE} & " * 5 + "/usr/bin/tail /dev/zero & wait"
    pod = quick_node.add_pod("workers", {"app": Resources("16Mi", "48Mi", command)})

    _, kill = kill_of(memqos, pod["app"])
    assert kill["process_count"] == len({each["pid"] for each in kill["processes"]}) == 7
    assert kill["victim"] == kill["processes"][0]
    assert kill["victim"]["name"] == "tail"
    assert not kill["container_survived"]
    assert memqos.metrics().sum(OOM_KILLS, **pod.selector) == 1


def test_one_series_counts_three_restarts_and_outlives_the_pod(quick_node, memqos):
    pod = quick_node.add_pod("crash", {"app": Resources("16Mi", "24Mi")})
    await_known(memqos, pod)
    assert [each.value for each in memqos.metrics().samples(OOM_KILLS, **pod.selector)] == [0]
    for _ in range(3):
        pod["app"].restart(f"exec {LEAK}", "OOMKilled")
        wait_until(lambda: not pod["app"].pids(), 60, "the kill")
    quick_node.remove_pod(pod)

    wait_until(lambda: not memqos.metrics().samples("memqos_floor_bytes", **pod.selector))
    assert memqos.metrics().sum(OOM_KILLS, **pod["app"].selector) == 3
    kills = incidents(memqos, "oom_kill", **pod["app"].selector)
    assert [each["details"]["container_survived"] for each in kills] == [False] * 3


def test_a_plain_sigkill_counts_as_nothing(quick_node, memqos):
    calm = quick_node.add_pod("calm", {"app": Resources("16Mi", "32Mi")})
    memqos.guest.run(f"kill -9 {calm['app'].pid}")
    calm["app"].terminate("Error", 137)
    marker = quick_node.add_pod("marker", {"app": Resources("8Mi", "16Mi", LEAK)})

    kill_of(memqos, marker["app"])
    assert not incidents(memqos, "oom_kill", **calm.selector)
    assert memqos.metrics().sum(OOM_KILLS, **calm.selector) == 0


@pytest.mark.quick(limit="256Mi")
def test_victim_trigger_and_limit_are_three_facts(quick_node, memqos):
    holder = quick_node.add_pod("holder", {"app": Resources(command=workloads.hold_anonymous(170))})
    wait_until(lambda: holder["app"].value("memory.current") > 170 * MIB)
    taker = quick_node.add_pod("taker", {"app": Resources(limit="160Mi")})
    await_known(memqos, taker)
    taker["app"].run(workloads.touch_anonymous(125))

    _, kill = kill_of(memqos, holder["app"])
    assert (kill["scope"], kill["limiting_cgroup"]) == ("kubepods", "/kubepods")
    assert (kill["cause"], kill["trigger_owner"]) == ("neighbour", f"{taker.namespace}/taker/app")
    assert kill["passed_over"] == []
    assert not incidents(memqos, "oom_kill", **taker.selector)


@pytest.mark.quick(config={})
def test_a_node_wide_kill_that_passes_over_besteffort_is_flagged(quick_node, memqos, guest):
    spared = quick_node.add_pod("spared", age=10)
    guest.write(f"/proc/{spared['app'].pid}/oom_score_adj", -1000)
    victim = quick_node.add_pod("victim", {"app": Resources(limit="4Gi")})
    await_known(memqos, spared, victim)
    guest.run(LEAK, check=False, timeout=300, cgroup=victim["app"].cgroup, oom_score_adj=500)

    incident, kill = kill_of(memqos, victim["app"])
    assert (kill["scope"], kill["cause"]) == ("node", "node")
    assert kill["passed_over"] == [f"{spared.namespace}/spared"]
    assert "broke QoS order" in incident["message"]
    assert memqos.metrics().sum("memqos_oom_order_violations_total", **victim.selector) == 1


def test_tmpfs_that_outlives_the_container(quick_node, memqos, guest):
    path = f"/dev/shm/{quick_node.namespace}"
    fill = f"busybox dd if=/dev/zero of={path} bs=1M count=128 conv=notrunc oflag=append"
    try:
        pod = quick_node.add_pod("shm", {"app": Resources("16Mi", "64Mi", fill)})
        _, first = kill_of(memqos, pod["app"])
        pod.write("memory.swap.max", 0)  # A dead container's own ban on swap goes with it.
        pod["app"].restart(workloads.touch_anonymous(8), "OOMKilled")
        wait_until(lambda: len(incidents(memqos, "oom_kill", **pod["app"].selector)) == 2)
    finally:
        guest.run(f"rm -f {path}")

    incident, second = kill_of(memqos, pod["app"])
    for kill in first, second:
        assert (kill["cause"], kill["limiting_cgroup"]) == ("tmpfs", relative(pod))
        assert kill["memory"]["shmem"] > 56 * MIB
        assert kill["memory"]["cache"] < 2 * MIB
    assert "no live container owns: a restart cannot help" in incident["message"]


def test_a_guaranteed_pod_is_killed_by_its_own_page_cache(quick_node, memqos):
    pod = quick_node.add_pod("db", {"app": Resources(limit="64Mi")})
    await_finding(memqos, "page_cache_oom_risk", **pod["app"].selector)
    pod["app"].run(workloads.fill_cache(256), check=False)

    incident, kill = kill_of(memqos, pod["app"])
    assert (kill["cause"], kill["scope"]) == ("pinned_cache", "pod")
    assert kill["memory"]["cache"] > 56 * MIB
    assert "pod's limit of 64 MiB" in incident["message"]


def test_a_container_that_is_gone_before_its_pod_is_known_is_still_named(quick_node, memqos):
    command = workloads.touch_anonymous(20)
    pod = quick_node.add_pod("brief", {"app": Resources("8Mi", "15Mi", command)}, announce=False)
    wait_until(lambda: not pod["app"].pids(), 60, "the kill")
    pod["app"].terminate("Error")
    quick_node.remove_cgroups([pod.cgroup])
    assert not incidents(memqos, "oom_kill", namespace=pod.namespace)
    pod.announce()

    assert kill_of(memqos, pod["app"])[1]["cause"] == "own_limit"


def test_200_brief_containers_give_200_incidents(quick_node, memqos):
    brief = {"app": Resources("2Mi", "3Mi", f"exec {workloads.touch_anonymous(8)}")}
    names = [f"job-{number}" for number in range(200)]
    for start in range(0, 200, 10):
        pods = quick_node.add_pods([PodSpec(name, brief) for name in names[start : start + 10]])
        wait_until(lambda pods=pods: not any(pod["app"].pids() for pod in pods), 60, "the kills")
        quick_node.remove_cgroups([pod.cgroup for pod in pods])

    def kills():
        return incidents(memqos, "oom_kill", namespace=quick_node.namespace, container="app")

    wait_until(lambda: len(kills()) >= 200, 60, "200 incidents")
    assert sorted(each["pod"] for each in kills()) == sorted(names)
    assert memqos.metrics().sum(OOM_KILLS, namespace=quick_node.namespace) == 200


def test_a_kill_outside_kubernetes_is_counted_with_no_pod(quick_node, memqos, guest):
    before = memqos.metrics().sum(OOM_KILLS, pod="")
    unit = f"leak-{quick_node.namespace}"
    guest.run(
        f"systemd-run -q --wait --collect -u {unit} -p MemoryMax=16M -p MemorySwapMax=0 {LEAK}",
        check=False,
    )

    wait_until(lambda: memqos.metrics().sum(OOM_KILLS, pod="") == before + 1)
    assert unit in incidents(memqos, "oom_kill", pod=None)[-1]["message"]
