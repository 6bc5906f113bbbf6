"""Containers that run and make no progress."""

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import THROTTLED, await_incident, await_known, incidents

FACTOR = {"memoryReservationPolicy": "TieredReservation", "memoryThrottlingFactor": 0.6}


@pytest.mark.quick(config=FACTOR)
def test_stuck_at_memory_high(quick_node, memqos):
    calm = quick_node.add_pod("calm", {"app": Resources("32Mi", "128Mi")})
    command = workloads.GROW_FOR_EVER
    pod = quick_node.add_pod("stuck", {"app": Resources("32Mi", "128Mi", command)})

    def lost():
        return memqos.metrics().sum(THROTTLED, **pod["app"].selector)

    first = wait_until(lost, 60, "throttled time")
    wait_until(lambda: lost() > first + 3, 30, "the time to rise while it is stuck")
    incident = await_incident(memqos, "throttled", **pod["app"].selector)
    assert pod["app"].pids()
    assert incident["details"]["threshold"] == pod["app"].value("memory.high")
    assert "memoryThrottlingFactor 0.6" in incident["message"]
    assert "anonymous and it has no swap" in incident["message"]

    metrics = memqos.metrics()
    assert metrics.sum("memqos_stuck", reason="throttled", **pod["app"].selector) == 1
    assert [each.value for each in metrics.samples(THROTTLED, **calm.selector)] == [0]
    pod["app"].kill()
    stalled = int(pod["app"].read("memory.pressure").splitlines()[0].rpartition("=")[2]) / 1e6
    wait_until(lambda: lost() == pytest.approx(stalled, rel=0.1), 20, "the time to agree with PSI")


def test_thrashing_at_the_limit(quick_node, memqos):
    pod = quick_node.add_pod("thrash", {"app": Resources("64Mi", "128Mi")})
    await_known(memqos, pod)
    pod["app"].spawn(workloads.hold_anonymous(112))
    wait_until(lambda: pod["app"].stat()["anon"] > 112 * MIB)
    pod["app"].spawn(workloads.loop_over_file(32))

    details = await_incident(memqos, "thrashing", **pod["app"].selector)["details"]
    assert (details["file"], details["threshold"]) == ("memory.max", 128 * MIB)
    assert details["refault_bytes_per_second"] > MIB
    assert details["seconds_lost"] > 0
    metrics = memqos.metrics()
    assert metrics.sum("memqos_refaulted_bytes_total", **pod.selector) > 32 * MIB
    assert metrics.sum("memqos_pressure_seconds_total", **pod.selector) > 0
    assert not incidents(memqos, "oom_kill", **pod.selector)
