"""The units, the loaders, and what is said when something is missing."""

import re

import pytest

from harness import MIB, Resources, wait_until, workloads
from observe import (
    OOM_KILLS,
    RECLAIMED,
    ROOT,
    await_counted,
    await_incident,
    await_known,
    start_with,
    stolen,
)

PINS = "/sys/fs/bpf/memqos"


def programs(guest):
    return guest.run("bpftool prog show").stdout.count("enter_decision")


@pytest.mark.parametrize(("loader", "probes"), [("bcc", "fentry"), ("libbpf", "kprobe")])
def test_the_other_loader_and_kprobes_count_the_same(
    bare_quick_node, memqos, guest, loader, probes
):
    assert not guest.exists(f"/lib/modules/{guest.run('uname -r').stdout.strip()}/build")
    start_with(memqos, loader=loader, probes=probes)
    assert memqos.metrics().samples("memqos_node_info", loader=loader, probes=probes)
    pod = bare_quick_node.add_pod("web", {"app": Resources("16Mi", "48Mi", oom_group=False)})
    await_known(memqos, pod)
    pod["app"].run(workloads.fill_cache(128))
    pod["app"].run(workloads.touch_anonymous(64), check=False)

    await_counted(memqos, pod["app"])
    assert stolen(pod["app"]) > 64 * MIB
    assert await_incident(memqos, "oom_kill", **pod["app"].selector)["details"][
        "container_survived"
    ]
    daemon = guest.run("systemctl show -P MainPID memqos").stdout.strip()
    assert not re.search("libbcc|clang|LLVM", guest.read(f"/proc/{daemon}/maps"))


def test_the_units_are_protected_and_confined(quick_node, memqos, guest):
    for cgroup in "memqos.slice", "memqos.slice/memqos.service":
        assert int(guest.read(f"{ROOT}/{cgroup}/memory.min")) == 64 * MIB
    assert int(guest.read(f"{ROOT}/memqos.slice/memory.max")) == 512 * MIB
    assert int(guest.read(f"{ROOT}/system.slice/memory.min")) == 0

    daemon = guest.run("systemctl show -P MainPID memqos").stdout.strip()
    cap_bpf = 1 << 39
    assert f"CapEff:\t{cap_bpf:016x}" in guest.read(f"/proc/{daemon}/status")
    assert guest.run("stat -c %a:%U /run/memqos/control.sock").stdout == "600:root\n"
    for unit in "memqos", "memqos-bpf":
        rating = guest.run(f"systemd-analyze security {unit}").stdout.splitlines()[-1]
        print(rating)
        assert float(re.search(r": (\d+\.\d)", rating)[1]) <= 3.0


def test_by_hand_it_loads_in_a_child_and_detach_removes_everything(bare_quick_node, memqos, guest):
    memqos.reset()
    assert not guest.exists(PINS)
    daemon = guest.spawn("exec memqos run >/run/by-hand.log 2>&1")
    wait_until(
        lambda: memqos.metrics().samples(
            "memqos_node_info", loader=memqos.defaults.get("loader", "libbpf")
        ),
        120,
    )
    pod = bare_quick_node.add_pod(
        "leak", {"app": Resources("8Mi", "16Mi", workloads.touch_anonymous(32))}
    )
    wait_until(
        lambda: f'"kind":"oom_kill","namespace":"{pod.namespace}"' in guest.read("/run/by-hand.log")
    )
    guest.run(f"kill {daemon}")
    wait_until(lambda: not guest.exists("/run/memqos/control.sock"))

    assert programs(guest) == 1
    assert memqos.cli("detach").stdout == "Detached.\n"
    assert not guest.exists(PINS)
    wait_until(lambda: programs(guest) == 0, 30, "the programs to go")


HIDE = "unshare -m sh -c 'mount -t tmpfs none {}; {}'"


@pytest.mark.parametrize(
    ("script", "missing", "remedy"),
    [
        ("setpriv --reuid 1000 --regid 1000 --clear-groups memqos run", "needs root", "sudo"),
        (HIDE.format("/sys/kernel/btf", "memqos attach"), "no BTF", "CONFIG_DEBUG_INFO_BTF"),
        (HIDE.format(ROOT, "memqos run"), "No cgroup v2", "Mount it"),
        ("systemctl stop kubelet; memqos run", "No kubelet", "Kubernetes node"),
        (
            "echo 'mdoe: enforce' >/run/bad.yaml; memqos run --config /run/bad.yaml",
            "/run/bad.yaml",
            "Did you mean mode?",
        ),
    ],
    ids=["root", "btf", "cgroup2", "kubelet", "config"],
)
def test_what_is_missing_is_named(bare_quick_node, memqos, guest, script, missing, remedy):
    memqos.reset()
    result = guest.run(script, check=False)
    assert result.returncode == 2
    assert missing in result.stderr
    assert remedy in result.stderr
    assert "Traceback" not in result.stderr


def test_without_btf_it_counts_from_files_and_says_so(bare_quick_node, memqos, guest):
    memqos.reset()
    daemon = guest.spawn(
        "exec " + HIDE.format("/sys/kernel/btf", "exec memqos run >/run/blind.log 2>&1")
    )
    try:
        wait_until(lambda: memqos.metrics().samples("memqos_node_info", loader="none"), 120)
        pod = bare_quick_node.add_pod("web", {"app": Resources("16Mi", "48Mi", oom_group=False)})
        await_known(memqos, pod)
        pod["app"].run(workloads.fill_cache(128))
        pod["app"].run(workloads.touch_anonymous(64), check=False)
        pod.write("memory.low", 0)

        await_counted(memqos, pod["app"])
        await_incident(memqos, "oom_kill", **pod["app"].selector)
        await_incident(memqos, "broken_promise", **pod.selector)
        metrics = memqos.metrics()
        assert metrics.sum(RECLAIMED, cause="unknown", **pod.selector) > 64 * MIB
        assert metrics.sum(OOM_KILLS, scope="unknown", **pod.selector) == 1
        blind = {
            s.labels["signal"] for s in metrics.samples("memqos_signal_available") if not s.value
        }
        assert blind == {"reclaim", "stalls", "throttling", "oom_kills", "writers"}
        assert not metrics.samples("memqos_throttled_seconds_total")
        log = guest.read("/run/blind.log")
        assert "no BTF" in log
        assert "Running without BPF" in log
    finally:
        guest.run(f"kill -9 {daemon}")


WITHOUT_ISOLATORS = """
from memqos.cli.main import cli
from memqos.tracing import hooks

hooks._ISOLATORS = ()
cli(["attach"])
"""


def test_a_kernel_whose_isolating_function_is_inlined(bare_quick_node, memqos, guest):
    memqos.reset()
    guest.write("/run/attach.py", WITHOUT_ISOLATORS)
    guest.run("/opt/memqos/bin/python /run/attach.py")
    memqos.start()
    assert guest.exists(f"{PINS}/current/enter_lruvec")
    pod = bare_quick_node.add_pod("web", {"app": Resources("16Mi", "48Mi")})
    pod["app"].run(workloads.fill_cache(128))
    await_counted(memqos, pod["app"])
    assert stolen(pod["app"]) > 64 * MIB
    memqos.stop()
