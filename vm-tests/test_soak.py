"""A correct node under mixed pressure and churn, for as long as `--soak` says."""

import itertools
import random
import time
from collections import Counter
from statistics import median

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import (
    JUDGED,
    OOM_KILLS,
    UNEXPECTED,
    await_counted,
    await_known,
    await_settled_kubelet,
    incidents,
    press_node,
    squeeze,
)

RECLAIM_ALERTS = "MemQoSUnexpectedGuaranteedReclaim|MemQoSKernelBreach|MemQoSSoftReservationBroken"
PAIR = {"app": Resources(limit="48Mi"), "idle": Resources(limit="4Mi")}
VISITORS = (
    {"app": Resources(limit="32Mi", command=f"{workloads.fill_cache(20)}; {workloads.IDLE}")},
    {"app": Resources("16Mi", "64Mi", f"{workloads.fill_cache(40)}; {workloads.IDLE}")},
    {"app": Resources(command=f"{workloads.fill_cache(40)}; {workloads.IDLE}")},
)


@pytest.mark.soak
@pytest.mark.kernel("newest")
@pytest.mark.quick(limit="450Mi")
def test_no_false_alarm_no_leak_and_no_lost_kill(
    quick_node, memqos, prometheus, guest, pytestconfig
):
    node, chance = quick_node, random.Random(2570)
    hard = node.add_pod("hard", {"app": Resources(limit="96Mi")})
    soft = node.add_pod("soft", {"app": Resources("64Mi", "128Mi")})
    capped, hog = node.add_pod("capped", PAIR), node.add_pod("hog")
    crasher = node.add_pod("crasher", {"app": Resources("4Mi", "8Mi")})
    await_known(memqos, hard, soft, capped, hog, crasher)
    await_settled_kubelet(node)
    hard["app"].run(workloads.fill_cache(80))
    soft["app"].run(workloads.fill_cache(50))
    held = hard["app"].stat()["file"]
    # One file for each reader, so that the run does not fill the disk with inodes.
    pressures = (
        lambda: hog["app"].run(workloads.fill_cache(500, "hog")),
        lambda: squeeze(hog["app"], 160),
        lambda: capped["app"].run(workloads.fill_cache(128, "capped")),
        lambda: press_node(guest, passes=1),
    )

    visitors, resident, kills = [], [], 0
    deadline = time.monotonic() + 60 * pytestconfig.option.soak
    for number in itertools.count():
        visitors.append(node.add_pod(f"visitor-{number}", chance.choice(VISITORS)))
        chance.choice(pressures)()
        if len(visitors) > 3:
            node.remove_pod(visitors.pop(0))
        crasher["app"].restart(workloads.touch_anonymous(16), "OOMKilled")
        wait_until(lambda: not crasher["app"].pids(), 60, "the kill")
        kills += 1
        resident.append(memqos.metrics().sum("process_resident_memory_bytes") / MIB)
        if time.monotonic() > deadline:
            break

    wait_until(lambda: memqos.metrics().sum(OOM_KILLS, **crasher["app"].selector) >= kills)
    metrics = await_counted(memqos, hard["app"], soft["app"], capped["app"], hog["app"])
    given = Counter()
    for sample in metrics.samples(JUDGED):
        given[sample.labels["verdict"]] += sample.value / MIB
    growth = [
        (s.labels["pod"], s.labels["verdict"], s.value)
        for s in metrics.samples(UNEXPECTED)
        if s.value
    ]
    thirds = [
        median(resident[len(resident) * n // 3 : len(resident) * (n + 1) // 3]) for n in range(3)
    ]
    print(f"{kills} rounds; MiB by verdict {dict(given)}; RSS by thirds {thirds}")
    print(f"Unexpected, from cgroups that were growing: {growth}")

    alerted = f'max_over_time(ALERTS{{alertname=~"{RECLAIM_ALERTS}"}}[1d])'
    assert prometheus.query(alerted) == []
    assert prometheus.query('max_over_time(ALERTS{alertname="MemQoSOOMKill"}[1d])')
    for pod in hard, soft:
        assert [each.value for each in metrics.samples(UNEXPECTED, **pod["app"].selector)] == [0, 0]
    assert hard["app"].stat()["file"] == held
    assert metrics.sum(UNEXPECTED, verdict="misconfigured") == 0
    assert given["unjudged"] < 0.01 * given.total()
    assert len(incidents(memqos, "oom_kill", **crasher["app"].selector)) == kills
    assert incidents(memqos, "broken_promise") == []
    assert metrics.sum("memqos_lost_records_total") == 0
    assert thirds[2] - thirds[1] < 1
