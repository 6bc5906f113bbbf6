"""Traced reclaim against the kernel's own counters, and the verdict on it."""

import json
import re

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import (
    RECLAIMED,
    ROOT,
    UNEXPECTED,
    await_counted,
    await_finding,
    await_incident,
    await_known,
    await_settled_kubelet,
    check,
    hold_cache,
    incidents,
    press_node,
    press_until_it_loses,
    relative,
    select,
    squeeze,
    stolen,
    uses_mglru,
    verdicts,
)

pytestmark = pytest.mark.quick(limit="400Mi")
# A little is left over from each pass that crosses a line, and is forgiven.
OVERSHOOT = 4 * MIB
PREEMPTION = "/sys/kernel/debug/sched/preempt"


def cached_pod(node, memqos, resources, mib, name="db", **fields):
    pod = node.add_pod(name, {"app": resources}, **fields)
    await_known(memqos, pod)
    await_settled_kubelet(node)
    hold_cache(pod, mib)
    return pod


def test_reclaim_at_a_containers_own_limit_is_expected(quick_node, memqos):
    pod = quick_node.add_pod(
        "db", {"app": Resources(limit="64Mi"), "idle": Resources(limit="16Mi")}
    )
    await_known(memqos, pod)
    pod["app"].run(workloads.fill_cache(256))

    metrics = await_counted(memqos, pod["app"])
    taken = metrics.sum(RECLAIMED, cause="limit", scope="container", **pod["app"].selector)
    assert taken > 128 * MIB
    assert verdicts(metrics, pod["app"]) == {"own_limit": taken}
    assert [each.value for each in metrics.samples(UNEXPECTED, **pod["app"].selector)] == [0, 0]


def test_a_pods_limit_and_memory_high_are_told_apart(quick_node, memqos):
    by_pod = quick_node.add_pod("by-pod", {"app": Resources("16Mi", "64Mi")})
    by_high = quick_node.add_pod("by-high", {"app": Resources("16Mi", "128Mi", memory_high="48Mi")})
    await_known(memqos, by_pod, by_high)
    for pod in by_pod, by_high:
        pod["app"].run(workloads.fill_cache(400))

    metrics = await_counted(memqos, by_pod["app"], by_high["app"])
    assert metrics.sum(RECLAIMED, cause="limit", scope="pod", **by_pod.selector) > 64 * MIB
    assert metrics.sum(RECLAIMED, cause="high", scope="container", **by_high.selector) > 64 * MIB
    assert not metrics.samples(RECLAIMED, cause="limit", **by_high.selector)
    assert set(verdicts(metrics, by_pod)) == set(verdicts(metrics, by_high)) == {"own_limit"}


def test_at_the_kubepods_limit_the_loser_is_charged_and_the_cause_named(quick_node, memqos):
    loser = cached_pod(quick_node, memqos, Resources("64Mi", "256Mi"), 200, "loser")
    safe = cached_pod(quick_node, memqos, Resources(limit="64Mi"), 40, "safe")
    hog = quick_node.add_pod("hog")
    await_known(memqos, hog)
    squeeze(hog["app"], 260)

    metrics = await_counted(memqos, loser["app"], safe["app"])
    taken = metrics.sum(RECLAIMED, cause="limit", scope="kubepods", **loser.selector)
    assert taken > 64 * MIB
    assert verdicts(metrics, loser) == {"above_reservation": taken}
    assert stolen(safe["app"]) == 0
    caused = metrics.sum("memqos_caused_reclaim_bytes_total", scope="kubepods", **hog.selector)
    assert caused >= 0.9 * taken
    assert metrics.sum("memqos_reclaim_stall_seconds_total", **hog.selector) > 0


@pytest.mark.quick(limit=None)
def test_node_wide_reclaim_is_counted_for_pods_and_for_the_rest(quick_node, memqos, guest):
    idle = cached_pod(quick_node, memqos, Resources(), 300, "idle")
    reader = quick_node.add_pod("reader")
    await_known(memqos, reader)

    def outside():
        return memqos.metrics().sum(RECLAIMED, pod="", qos_class="", scope="node")

    before = outside()
    squeeze(reader["app"], 640)
    press_node(guest, reader["app"], passes=1)
    guest.run(workloads.fill_cache(2 * guest.memory_mib), timeout=300)

    metrics = await_counted(memqos, idle["app"], reader["app"])
    for pod in idle, reader:
        assert metrics.sum(RECLAIMED, scope="node", **pod["app"].selector) >= 64 * MIB
    assert metrics.sum(RECLAIMED, cause="kswapd", **reader.selector) > 0
    wait_until(lambda: outside() - before >= 64 * MIB, 10, "the last tallies to be read")


@pytest.mark.kernel("6.1", "6.12", "6.18", "newest")
def test_no_page_is_missed_when_a_task_is_preempted_inside_a_program(quick_node, memqos, guest):
    if not memqos.metrics().samples("memqos_node_info", probes="fentry"):
        pytest.skip("kprobes are never preempted")
    if not uses_mglru(guest):
        pytest.skip("the classic LRU isolates under a spinlock, where nothing is preempted")
    readers = [quick_node.add_pod(name, {"app": Resources("8Mi", "32Mi")}) for name in "ab"]
    await_known(memqos, *readers)

    def skipped_runs():
        programs = json.loads(guest.run("bpftool -j prog show").stdout)
        batches = (p for p in programs if re.search("evict|isol|lruvec|shrank", p.get("name", "")))
        return sum(program.get("recursion_misses", 0) for program in batches)

    usual, before = re.search(r"\((\w+)\)", guest.read(PREEMPTION))[1], skipped_runs()
    guest.write(PREEMPTION, "full")
    try:
        for pod in readers:
            pod["app"].spawn(f"taskset -p 1 $$; {workloads.loop_over_file(128)}")
        wait_until(lambda: skipped_runs() > before + 50, 180, "the kernel to skip some runs")
    finally:
        guest.write(PREEMPTION, usual)
        for pod in readers:
            pod["app"].kill()

    def missed():
        metrics = memqos.metrics()
        return [stolen(p["app"]) - metrics.sum(RECLAIMED, **p["app"].selector) for p in readers]

    wait_until(lambda: missed() == [0, 0], 30, "every page to be counted")
    assert memqos.metrics().sum("memqos_lost_records_total") == 0


@pytest.mark.parametrize("level", ["container", "pod"])
def test_a_zeroed_floor_is_misconfigured(quick_node, memqos, level):
    pod = cached_pod(quick_node, memqos, Resources(limit="128Mi"), 100)
    hog = quick_node.add_pod("hog")
    broken = pod if level == "pod" else pod["app"]
    broken.write("memory.min", 0)
    # Under memory_recursiveprot a pod would hand its own protection down.
    pod.write("memory.min", 0)
    squeeze(hog["app"], 370)

    metrics = await_counted(memqos, pod["app"])
    assert stolen(pod["app"]) > 64 * MIB
    assert set(verdicts(metrics, pod["app"])) == {"misconfigured"}
    details = await_incident(memqos, "unexpected_reclaim", **pod["app"].selector)["details"]
    assert (details["cgroup"], details["file"]) == (relative(broken), "memory.min")
    assert details["driven_by"] == [f"{hog.namespace}/hog/app"]


@pytest.mark.quick(limit=None)
def test_low_is_voided_by_kubepods(quick_node, memqos, guest):
    """As under a 1.36 kubelet: every pod's file looks right."""
    pod = cached_pod(quick_node, memqos, Resources("256Mi", "512Mi"), 200)
    quick_node.kubepods.write("memory.low", 0)
    quick_node.kubepods.write("memory.min", 0)
    press_until_it_loses(guest, pod["app"], 64)

    metrics = await_counted(memqos, pod["app"])
    assert set(verdicts(metrics, pod["app"])) == {"misconfigured"}
    assert stolen(pod["app"]) > 64 * MIB
    details = await_incident(memqos, "unexpected_reclaim", **pod["app"].selector)["details"]
    assert (details["cgroup"], details["file"]) == ("/kubepods", "memory.low")
    (voided,) = select(check(memqos), "protection_voided", file="memory.low")
    assert (voided["cgroup"], voided["expected"], voided["actual"]) == ("/kubepods", 256 * MIB, 0)


def test_a_soft_floor_yields_when_nothing_else_can(quick_node, memqos):
    pod = cached_pod(quick_node, memqos, Resources("200Mi", "256Mi"), 150)
    squeeze(quick_node.add_pod("hog")["app"], 340)

    metrics = await_counted(memqos, pod["app"])
    assert set(verdicts(metrics, pod["app"])) == {"soft_yield"}
    assert stolen(pod["app"]) > 64 * MIB


@pytest.mark.quick(config={})
def test_with_no_policy_a_pass_is_split_at_the_request(quick_node, memqos):
    pod = cached_pod(quick_node, memqos, Resources("100Mi", "256Mi"), 200)
    before = pod["app"].value("memory.current")
    squeeze(quick_node.add_pod("hog")["app"], 370)

    given = verdicts(await_counted(memqos, pod["app"]), pod["app"])
    assert set(given) == {"above_reservation", "unprotected"}
    assert given["above_reservation"] == pytest.approx(before - 100 * MIB, abs=OVERSHOOT)
    assert given["unprotected"] > 50 * MIB


@pytest.mark.quick(config={})
def test_a_pod_older_than_the_policy_was_promised_nothing(quick_node, memqos):
    pod = quick_node.add_pod("old", {"app": Resources(limit="128Mi")}, age=60)
    hold_cache(pod, 100)
    quick_node.restart_kubelet(quick_node.config | {"memoryReservationPolicy": "TieredReservation"})
    await_finding(memqos, "awaiting_recreation", **pod["app"].selector)
    await_settled_kubelet(quick_node)
    squeeze(quick_node.add_pod("hog")["app"], 370)

    assert set(verdicts(await_counted(memqos, pod["app"]), pod["app"])) == {"unprotected"}
    assert stolen(pod["app"]) > 64 * MIB


def test_pages_that_go_before_the_pod_is_known_are_held_and_unjudged(quick_node, memqos):
    hog = quick_node.add_pod("hog")
    pod = quick_node.add_pod("late", {"app": Resources("200Mi", "256Mi")}, announce=False)
    hold_cache(pod, 150)
    squeeze(hog["app"], 340)
    wait_until(lambda: memqos.metrics().sum("memqos_caused_reclaim_bytes_total", **hog.selector))
    assert not memqos.metrics().samples(RECLAIMED, **pod.selector)
    pod.announce()

    metrics = await_counted(memqos, pod["app"])
    assert set(verdicts(metrics, pod["app"])) == {"unjudged"}
    assert stolen(pod["app"]) > 64 * MIB


@pytest.mark.quick(limit=None)
def test_a_sum_that_lags_a_neighbours_resize_is_unjudged(quick_node, memqos, guest):
    steady = cached_pod(quick_node, memqos, Resources(limit="128Mi"), 100, "steady")
    earlier = incidents(memqos, "broken_promise", namespace=None)
    grown = quick_node.add_pod("grown", {"app": Resources(limit="16Mi")})
    size = {"cpu": "10m", "memory": "256Mi"}
    grown.manifest["metadata"]["generation"] = 2
    for holder in grown.manifest["spec"]["containers"][0], grown["app"].status:
        holder["resources"] = {"requests": size, "limits": size}
    for group in grown, grown["app"]:
        group.set({"memory.max": 256 * MIB, "memory.min": 256 * MIB})
    quick_node.publish()
    wait_until(lambda: memqos.metrics().sum("memqos_floor_bytes", **grown.selector) == 256 * MIB)
    hold_cache(grown, 200)
    press_until_it_loses(guest, steady["app"], 20)

    given = verdicts(await_counted(memqos, steady["app"]), steady["app"])
    assert given["unjudged"] > 16 * MIB
    assert "misconfigured" not in given
    assert incidents(memqos, "broken_promise", namespace=None) == earlier


@pytest.mark.kernel("6.1", "6.12", "6.18", "newest")
@pytest.mark.quick(limit=None)
def test_root_memory_reclaim_against_a_fresh_guaranteed_pod(quick_node, memqos, guest):
    """MGLRU without Linux commit 15da1e4978dd reclaims by a protection it has not computed."""
    # The stale values are those of cgroups that kswapd has never looked at.
    guest.run(f"rmdir {ROOT}/kubepods/b* {ROOT}/kubepods; echo 1 >/proc/sys/vm/drop_caches")
    quick_node.clear()
    pod = cached_pod(quick_node, memqos, Resources(limit="128Mi"), 100)
    before = pod["app"].value("memory.current")
    guest.run(f"echo 500M >{ROOT}/memory.reclaim", check=False)
    lost = before - pod["app"].value("memory.current")

    metrics = await_counted(memqos, pod["app"])
    breach = metrics.sum(UNEXPECTED, verdict="kernel_breach", **pod["app"].selector)
    is_flagged = bool(select(check(memqos), "kernel_ignores_min"))
    print(f"lost {lost} bytes under the floor; kernel_breach {breach:.0f}; flagged {is_flagged}")
    if guest.kernel != "6.12":  # Debian's 6.12 can gain the fix in any point release.
        assert is_flagged == (guest.kernel == "6.18" and uses_mglru(guest))
    if not is_flagged:
        assert lost < MIB
        assert breach == 0
        return
    assert lost > 64 * MIB
    assert breach == pytest.approx(lost, rel=0.05)
    details = await_incident(memqos, "unexpected_reclaim", **pod["app"].selector)["details"]
    assert details | {"verdict": "kernel_breach", "cause": "proactive", "lru": "mglru"} == details


@pytest.mark.kernel("6.1", "6.12", "6.18", "newest")
def test_memory_reclaim_on_a_container_is_its_own_doing(quick_node, memqos):
    pod = cached_pod(quick_node, memqos, Resources(limit="128Mi"), 100)
    pod["app"].write("memory.reclaim", "80M")

    metrics = await_counted(memqos, pod["app"])
    taken = metrics.sum(RECLAIMED, cause="proactive", scope="container", **pod["app"].selector)
    assert verdicts(metrics, pod["app"]) == {"own_limit": taken}
    assert taken >= 64 * MIB


def test_a_capped_reader_on_an_idle_node_alarms_nobody(quick_node, memqos):
    """It drives the machine's PSI up, which has made other tools kill."""
    pod = quick_node.add_pod(
        "io", {"app": Resources(limit="128Mi"), "idle": Resources(limit="8Mi")}
    )
    await_known(memqos, pod)
    before = memqos.metrics().sum(RECLAIMED, scope="node")
    pod["app"].run(workloads.fill_cache(1024), timeout=300)

    metrics = await_counted(memqos, pod["app"])
    assert verdicts(metrics, pod["app"]) == {"own_limit": pytest.approx(900 * MIB, rel=0.05)}
    assert metrics.sum(RECLAIMED, scope="node") == before
    for kind in "unexpected_reclaim", "thrashing", "throttled":
        assert not incidents(memqos, kind, namespace=pod.namespace)
