"""From kernel hook to firing alert, under a real kubelet."""

import pytest

from harness import MIB, PodSpec, Resources, wait_until, workloads
from harness.real_node import SMALL_NODE
from observe import (
    OOM_KILLS,
    RECLAIMED,
    THROTTLED,
    UNEXPECTED,
    await_counted,
    await_incident,
    await_known,
    press_node,
    squeeze,
    start_with,
    stolen,
    verdicts,
)

pytestmark = pytest.mark.real(config=SMALL_NODE)
ALERT = "MemQoSUnexpectedGuaranteedReclaim"
GUARANTEED_PAIR = {"app": Resources(limit="128Mi"), "idle": Resources(limit="16Mi")}


def test_each_class_is_named_and_its_reclaim_counted(real_node, memqos, guest):
    pods = real_node.add_pods(
        [
            PodSpec("gold", GUARANTEED_PAIR),
            PodSpec("silver", {"app": Resources("16Mi")}),
            PodSpec("bronze"),
        ]
    )
    gold, silver, bronze = pods
    await_known(memqos, *pods)
    floors = memqos.metrics().samples(
        "memqos_floor_bytes", namespace=gold.namespace, container="app"
    )
    assert {(each.labels["pod"], each.labels["qos_class"], each.value) for each in floors} == {
        ("gold", "Guaranteed", 128 * MIB),
        ("silver", "Burstable", 16 * MIB),
        ("bronze", "BestEffort", 0),
    }
    containers = [pod["app"] for pod in pods]

    def report(pod, scope):
        metrics = await_counted(memqos, *containers)
        traced = metrics.sum(RECLAIMED, **pod["app"].selector)
        print(f"{scope}: traced {traced:.0f} bytes, pgsteal {stolen(pod['app'])}")
        assert metrics.sum(RECLAIMED, scope=scope, **pod["app"].selector) >= 64 * MIB

    gold["app"].run(workloads.fill_cache(256))
    report(gold, "container")
    silver["app"].run(workloads.fill_cache(200))
    bronze["app"].run(workloads.fill_cache(700))
    for pod in silver, bronze:
        report(pod, "kubepods")
    press_node(guest, passes=1)
    report(bronze, "node")


def test_kills_and_throttling_land_on_the_right_container(bare_real_node, memqos):
    node = bare_real_node
    start_with(memqos, pod_events=True)
    members = {
        "calm": Resources("16Mi", "32Mi"),
        "leaky": Resources(limit="32Mi"),
        "slow": Resources("8Mi", "128Mi"),
    }
    pod = node.add_pod("trio", members)
    await_known(memqos, pod)
    pod["slow"].spawn(workloads.touch_anonymous(126))
    # The kubelet of this node was told to kill single processes, so the container lives on.
    pod["leaky"].run(workloads.touch_anonymous(64), check=False)

    kill = await_incident(memqos, "oom_kill", **pod["leaky"].selector)["details"]
    assert (kill["scope"], kill["container_survived"]) == ("container", True)
    wait_until(
        lambda: memqos.metrics().sum(THROTTLED, **pod["slow"].selector) > 2, 60, "throttling"
    )
    metrics = memqos.metrics()
    assert [metrics.sum(OOM_KILLS, **pod[name].selector) for name in members] == [0, 1, 0]
    assert [metrics.sum(THROTTLED, **pod[name].selector) for name in ("calm", "leaky")] == [0, 0]

    def description():
        return node.kubectl(f"describe pod -n {pod.namespace} trio").stdout

    wait_until(lambda: "MemoryOOMKill" in description(), 90, "the Event")
    assert "Container leaky: The kernel killed busybox" in description()
    assert pod.status("leaky")["restartCount"] == 0


def test_the_alert_is_silent_until_a_floor_is_zeroed(real_node, memqos, prometheus):
    pod, neighbour = real_node.add_pods([PodSpec("db", GUARANTEED_PAIR), PodSpec("neighbour")])
    await_known(memqos, pod, neighbour)
    pressure = real_node.kubepods.value("memory.max") // MIB - 40

    pod["app"].run(workloads.fill_cache(256))
    neighbour["app"].run(workloads.fill_cache(2 * pressure, passes=2))
    metrics = await_counted(memqos, pod["app"], neighbour["app"])
    assert set(verdicts(metrics, pod["app"])) == {"own_limit"}
    assert metrics.sum(RECLAIMED, scope="kubepods", **neighbour.selector) > 64 * MIB
    # Prometheus has seen it all, and has evaluated its rules since.
    seen = f'sum({RECLAIMED}{{pod="neighbour"}} offset {2 * prometheus.interval}s) > {64 * MIB}'
    wait_until(lambda: prometheus.query(seen), 60, "Prometheus to catch up")
    assert prometheus.query(f'{UNEXPECTED}{{pod="db", container="app"}} == 0')
    assert prometheus.alerts(ALERT) == []

    pod.write("memory.min", 0)
    squeeze(neighbour["app"], pressure)
    (alert,) = wait_until(lambda: prometheus.firing(ALERT), 90, "the alert")
    assert (pod["app"].selector | {"node": "node"}).items() <= alert["labels"].items()
    assert f"memqos explain {pod.namespace}/db" in alert["annotations"]["description"]


@pytest.mark.slow
def test_names_catch_up_after_the_api_server_was_down_at_start(bare_real_node, memqos, guest):
    pod = bare_real_node.add_pod("web", {"app": Resources(limit="32Mi")})
    memqos.reset()
    guest.run("systemctl kill -s KILL kube-apiserver; systemctl stop kube-apiserver")
    try:
        memqos.start()
        pod["app"].run(workloads.touch_anonymous(64), check=False)
        wait_until(lambda: memqos.metrics().samples("memqos_signal_available", signal="pods"))
        assert memqos.metrics().sum("memqos_signal_available", signal="pods") == 0
        assert not memqos.metrics().samples(OOM_KILLS)
    finally:
        guest.run("systemctl start kube-apiserver")
        wait_until(lambda: bare_real_node.kubectl("get nodes", check=False).returncode == 0, 300)
    await_incident(memqos, "oom_kill", 240, **pod["app"].selector)

    bare_real_node.restart_kubelet()
    await_known(memqos, bare_real_node.add_pod("later"))


@pytest.mark.slow
@pytest.mark.real(config=SMALL_NODE | {"evictionHard": {"memory.available": "250Mi"}})
def test_an_eviction_by_the_kubelet_is_an_incident(real_node, memqos):
    hog = {"app": Resources("16Mi", command=workloads.hold_anonymous(380))}
    pod = real_node.add_pod("hog", hog, wait=False)
    incident = await_incident(memqos, "eviction", 180, qos_class="Burstable", **pod.selector)
    assert incident["details"]["request"] == 16 * MIB
    assert "was using" in incident["message"]
