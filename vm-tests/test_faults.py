"""What memqos does when the node, or memqos itself, is at its worst."""

import json

import pytest

from harness import MIB, Guest, Memqos, QuickNode, Resources, wait_until, workloads
from harness.cgroups import Cgroup
from observe import (
    OOM_KILLS,
    RECLAIMED,
    THROTTLED,
    await_counted,
    await_incident,
    await_known,
    incidents,
    press_node,
    start_with,
)

LOST = "memqos_lost_records_total"
LOG = "/var/lib/memqos/incidents.jsonl"
SITE = "/opt/memqos/lib/python3.13/site-packages/memqos"
# Each run of it is killed, and its container lives on.
VICTIM = {"app": Resources("2Mi", "3Mi", oom_group=False), "idle": Resources("2Mi", "8Mi")}
KILL = f"echo 1000 >/proc/self/oom_score_adj; exec {workloads.touch_anonymous(8)}"


def storm(count):
    return f"for _ in $(busybox seq {count}); do ({KILL}); done; true"


def kills(memqos, pod):
    return incidents(memqos, "oom_kill", **pod["app"].selector)


def daemon_pid(guest):
    return int(guest.run("systemctl show -P MainPID memqos").stdout)


def map_entries(guest, name):
    return len(
        json.loads(guest.run(f"bpftool -j map dump pinned /sys/fs/bpf/memqos/{name}").stdout)
    )


def test_a_storm_across_a_crash_a_stop_and_an_upgrade_is_logged_once(quick_node, memqos, guest):
    pod = quick_node.add_pod("storm", VICTIM)
    await_known(memqos, pod)
    links = guest.run("readlink /sys/fs/bpf/memqos/current").stdout
    pod["app"].spawn(
        f"while [ ! -e /run/calm ]; do {storm(1)}; busybox sleep 0.1; done; busybox rm /run/calm"
    )

    def carry_on():
        seen = len(kills(memqos, pod))
        wait_until(lambda: len(kills(memqos, pod)) > seen + 5, 120, "more kills to be logged")

    source = guest.read(f"{SITE}/bpf/common.h")
    try:
        carry_on()
        guest.run(f"kill -9 {daemon_pid(guest)}")
        carry_on()
        guest.run("systemctl stop memqos; systemctl start memqos", timeout=180)
        carry_on()
        guest.write(f"{SITE}/bpf/common.h", source + "/* another build */\n")
        guest.run("systemctl reload memqos-bpf && systemctl restart memqos", timeout=300)
        carry_on()
    finally:
        guest.write("/run/calm", "")
        wait_until(lambda: not guest.exists("/run/calm"))
        guest.write(f"{SITE}/bpf/common.h", source)

    total = pod["app"].stat("memory.events")["oom_kill"]
    wait_until(lambda: len(kills(memqos, pod)) >= total, 60, f"{total} incidents")
    sequence = [each["details"]["sequence"] for each in kills(memqos, pod)]
    assert sorted(sequence) == list(range(min(sequence), min(sequence) + total))
    assert guest.run("readlink /sys/fs/bpf/memqos/current").stdout != links
    assert guest.run("bpftool prog show").stdout.count("enter_decision") == 1
    memqos.stop()


@pytest.mark.slow
def test_kills_past_the_rings_capacity_are_counted(quick_node, memqos, guest):
    pod = quick_node.add_pod("storm", VICTIM)
    await_known(memqos, pod)
    guest.run("systemctl stop memqos; dmesg -n 1")
    pod["app"].run(storm(1000), timeout=900)
    total = pod["app"].stat("memory.events")["oom_kill"]
    memqos.start()

    lost = await_incident(memqos, "records_lost")["details"]["kills"]
    wait_until(lambda: len(kills(memqos, pod)) == total - lost, 120, "the rest to be logged")
    print(f"{total - lost} kept, {lost} lost")
    assert total - lost >= 850
    wait_until(lambda: memqos.metrics().sum(LOST, kind="kills") == lost > 0)
    memqos.stop()


FILL_TALLIES = """
from contextlib import suppress
from memqos.tracing.maps import SHAPES, Map
from memqos.tracing.records import Tally, TallyKey, TallyKind

for name in "tallies_even", "tallies_odd":
    tallies = Map.open(name)
    with suppress(OSError):
        for number in range(SHAPES[name].entries):
            tallies.update(bytes(TallyKey(actor=number, kind=TallyKind.STALL)), bytes(Tally()))
"""


def test_a_full_tally_map_is_counted(quick_node, memqos, guest):
    pod = quick_node.add_pod("web", {"app": Resources("16Mi", "32Mi")})
    await_known(memqos, pod)
    guest.write("/run/fill.py", FILL_TALLIES)
    daemon = daemon_pid(guest)
    guest.run(f"kill -STOP {daemon}; /opt/memqos/bin/python /run/fill.py")
    pod["app"].run(workloads.fill_cache(64))
    guest.run(f"kill -CONT {daemon}")
    wait_until(lambda: memqos.metrics().sum(LOST, kind="tallies") > 0, 30, "the loss to show")
    memqos.stop()


@pytest.mark.slow
@pytest.mark.quick(config={})
def test_the_daemon_lives_through_a_node_that_thrashes_and_kills(quick_node, memqos, guest):
    hog = quick_node.add_pod("hog", {"app": Resources(oom_group=False)})
    await_known(memqos, hog)
    daemon = daemon_pid(guest)
    fed_at = guest.run("systemctl show -P WatchdogTimestampMonotonic memqos").stdout
    hog["app"].spawn(workloads.loop_over_file(300))
    hog["app"].spawn("for _ in 1 2; do busybox tail /dev/zero; done")

    def killed_twice():
        try:
            return memqos.metrics().sum(OOM_KILLS, scope="node", **hog.selector) >= 2
        except OSError as error:  # which the wait would take for "not yet"
            pytest.fail(f"A scrape went unanswered: {error}")

    wait_until(killed_twice, 300, "the node to run out of memory")
    hog["app"].kill()
    assert daemon_pid(guest) == daemon
    assert guest.run("systemctl show -P WatchdogTimestampMonotonic memqos").stdout != fed_at


CHURN = """
import os, subprocess
for number in range(first, first + count):
    path = f"{parent}/{number:064x}"
    os.mkdir(path)
    script = f"echo $$ >{path}/cgroup.procs; echo x >{files}/{number}"
    subprocess.run(["busybox", "sh", "-c", script], check=True)
    os.rmdir(path)
"""


@pytest.mark.slow
def test_5000_cgroups_come_and_go(quick_node, memqos, guest):
    pod = quick_node.add_pod("churn")
    await_known(memqos, pod)
    guest.run(f"mkdir -p {workloads.DIRECTORY}")

    def churn(first, count):
        for start in range(first, first + count, 250):
            guest.python(
                CHURN, parent=pod.cgroup, files=workloads.DIRECTORY, first=start, count=250
            )

    def footprint():
        metrics = memqos.metrics()
        series = sum(not line.startswith("#") for line in metrics.text.splitlines())
        open_files = len(guest.run(f"ls /proc/{daemon_pid(guest)}/fd").stdout.split())
        return metrics.sum("process_resident_memory_bytes"), (
            series,
            open_files,
            map_entries(guest, "cgroups"),
        )

    resident, counts = footprint()
    churn(0, 5000)
    wait_until(lambda: memqos.metrics().sum("memqos_dying_cgroups") > 4000, 30, "dying cgroups")
    wait_until(
        lambda: footprint()[1] == counts, 60, f"series, descriptors and entries to be {counts}"
    )
    print(f"RSS grew by {(footprint()[0] - resident) / MIB:.2f} MiB")
    assert footprint()[0] - resident < 2 * MIB

    press_node(guest)
    wait_until(lambda: memqos.metrics().sum(RECLAIMED, container="", **pod.selector) > 4 * MIB)
    assert memqos.metrics().sum(LOST, kind="tallies") == 0


def test_a_full_disk_and_a_damaged_log_lose_no_kill(bare_quick_node, memqos, guest):
    memqos.reset()
    guest.run("mkdir /var/lib/memqos; mount -t tmpfs -o size=64k none /var/lib/memqos")
    try:
        guest.write(
            LOG, b'{"memqos":"incidents","format":1}\n\xff\xfe garbage\n{"time":1,"kind":"oo'
        )
        guest.write("/var/lib/memqos/journal.jsonl", b"\0" * 100)
        memqos.start()
        pod = bare_quick_node.add_pod("web", VICTIM)
        await_known(memqos, pod)
        guest.run("cat /dev/zero >/var/lib/memqos/filler", check=False)
        pod["app"].run(storm(8))

        def can_store():
            return memqos.metrics().sum("memqos_signal_available", signal="incident_log")

        wait_until(lambda: not can_store(), 30, "the full disk to show")
        assert memqos.metrics().sum(OOM_KILLS, **pod.selector) == 8
        guest.run(f"kill -9 {daemon_pid(guest)}; rm /var/lib/memqos/filler")
        wait_until(can_store, 90, "the daemon to be back")
        wait_until(lambda: len(kills(memqos, pod)) >= 8)
        assert len(kills(memqos, pod)) == 8
    finally:
        memqos.stop()
        guest.run("umount /var/lib/memqos")


def test_a_step_of_the_clock_leaves_a_healthy_pod_healthy(quick_node, memqos, guest):
    pod = quick_node.add_pod("web", VICTIM)
    healthy = quick_node.add_pod("healthy", {"app": Resources("16Mi", "32Mi")})
    await_known(memqos, pod, healthy)
    daemon = daemon_pid(guest)
    for step in "+2 hours", "-2 hours":
        guest.run(f"date -s '{step}'")
        seen = len(kills(memqos, pod))
        pod["app"].run(storm(1))
        wait_until(lambda seen=seen: len(kills(memqos, pod)) > seen)
        assert kills(memqos, pod)[-1]["time"] == pytest.approx(
            int(guest.run("date +%s").stdout), abs=30
        )
        findings = json.loads(memqos.cli("check -o json").stdout)["findings"]
        assert {each["kind"] for each in findings if each["pod"] != "web"} <= {"kernel_ignores_min"}
        assert memqos.metrics().sum("memqos_floor_bytes", **healthy.selector) == 16 * MIB
    assert daemon_pid(guest) == daemon


def test_a_taken_port_is_named_and_the_unit_retries(bare_quick_node, memqos, guest):
    memqos.reset()
    guest.python("import socket; state['squatter'] = socket.create_server(('127.0.0.1', 22570))")
    try:
        guest.run("systemctl start memqos", check=False, timeout=180)
        wait_until(lambda: "Cannot listen on 127.0.0.1:22570" in memqos.journal(12))
    finally:
        guest.python("state.pop('squatter').close()")
    wait_until(lambda: memqos.metrics().samples("memqos_node_info"), 90, "the next try")


@pytest.mark.slow
def test_without_psi(pytestconfig):
    with Guest(pytestconfig.option.kernel, cmdline="psi=0") as guest:
        node = QuickNode(guest, config={"memoryThrottlingFactor": 0.6})
        memqos = Memqos(guest, node).install()
        start_with(memqos)
        pod = node.add_pod(
            "stuck", {"app": Resources("32Mi", "128Mi", workloads.touch_anonymous(120))}
        )
        await_incident(memqos, "throttled", **pod.selector)
        metrics = memqos.metrics()
        assert metrics.sum(THROTTLED, **pod.selector) > 0
        assert not metrics.samples("memqos_pressure_seconds_total")
        assert [
            each.value for each in metrics.samples("memqos_signal_available", signal="psi")
        ] == [0]


NEST = """
import os
for number in range(count):
    os.mkdir(f"{parent}/{number}")
"""


def test_a_pod_can_neither_pose_as_another_nor_blind_memqos(quick_node, memqos, guest):
    honest = quick_node.add_pod("honest", {"app": Resources("16Mi", "32Mi")})
    note = {"memqos.io/protection": "\x1b[31m\n<b>none"}
    liar = quick_node.add_pod(
        "liar", {"app": Resources("16Mi", "256Mi", oom_group=False)}, annotations=note
    )
    await_known(memqos, honest, liar)
    outer = liar["app"]
    guest.run(f"mkdir {outer.cgroup}/main; echo {outer.pid} >{outer.cgroup}/main/cgroup.procs")
    outer.write("cgroup.subtree_control", "+memory")
    guest.python(NEST, parent=outer.cgroup, count=2000)

    # Its neighbour's own names, one level down and past the depth that the programs walk.
    fakes = []
    for padding in "", "/x" * 20:
        path = outer.cgroup
        for name in f"{padding}/{honest.unit}/{honest['app'].unit}".split("/")[1:]:
            guest.run(f"echo +memory >{path}/cgroup.subtree_control; mkdir {path}/{name}")
            path = f"{path}/{name}"
        fakes.append(Cgroup(guest, path, 1000))
    before = memqos.metrics().sum(OOM_KILLS)
    for fake in fakes:
        fake.write("memory.max", 8 * MIB)
        fake.run(workloads.fill_cache(32))
        fake.run(
            r"printf 'a\n\033[31m\377<b>' >/proc/self/comm; x=y; while :; do x=$x$x; done",
            check=False,
        )
    honest["app"].run(workloads.fill_cache(96))

    wait_until(lambda: memqos.metrics().sum(OOM_KILLS) == before + 2)
    metrics = await_counted(memqos, honest["app"])
    assert metrics.sum(OOM_KILLS, **honest.selector) == 0
    assert metrics.sum(RECLAIMED, scope="container", **outer.selector) > 16 * MIB
    assert metrics.sum(LOST, kind="changes") == metrics.sum(LOST, kind="tallies") == 0
    (kill,) = kills(memqos, liar)
    assert r"killed a\n\x1b[31m\xff<b>" in kill["message"]
    for text in (
        memqos.journal(10),
        memqos.cli("events").stdout,
        memqos.cli("check").stdout,
        metrics.text,
    ):
        assert "\x1b" not in text


@pytest.mark.kernel("5.10")
def test_a_write_that_a_kretprobe_misses_is_still_found(bare_quick_node, memqos, guest):
    start_with(memqos, probes="kprobe")
    pods = [bare_quick_node.add_pod(name, {"app": Resources("16Mi", "32Mi")}) for name in "abcde"]
    await_known(memqos, *pods)
    # Moving a process sleeps inside the probed function, which uses up the probe's one instance.
    homes = " ".join(pod.sandbox.cgroup for pod in pods)
    move = f"while :; do for home in {homes}; do echo $$ >$home/cgroup.procs; done; done"
    movers = [guest.spawn(move) for _ in range(4)]
    wait_until(lambda: set(movers) & set(pods[0].sandbox.pids()))
    for pod in pods:
        pod["app"].write("memory.low", 0)
    guest.run(f"kill {' '.join(map(str, movers))}")

    found = [await_incident(memqos, "broken_promise", **pod["app"].selector) for pod in pods]
    assert None in [each["details"]["writer"] for each in found]
