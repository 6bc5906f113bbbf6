"""The harness's own checks: a scenario proves nothing on a node that is not what it claims."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness import MIB, PROJECT, CommandError, PodSpec, Resources, wait_until, workloads
from harness.quick_node import PODS_FILE

FILES = ("memory.min", "memory.low", "memory.high", "memory.max")


def values(cgroup, files=FILES):
    return {file: cgroup.value(file) for file in files}


def test_commands_report_their_outcome(guest):
    assert guest.run("echo out; echo err >&2; exit 3", check=False) == (3, "out\n", "err\n")
    with pytest.raises(CommandError, match="exited with 1"):
        guest.run("false")
    with pytest.raises(CommandError, match="took over"):
        guest.run("sleep 60", timeout=0.5)
    with pytest.raises(FileNotFoundError):
        guest.read("/absent")


def test_requests_overlap_and_carry_any_bytes(guest):
    data = bytes(range(256)) * 8192
    guest.run("rm -f /run/fifo; mkfifo /run/fifo")
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(guest.read_bytes, "/run/fifo")
        guest.write("/run/fifo", data)
        assert reader.result() == data


@pytest.mark.parametrize(
    "driver", [pytest.param(d, marks=pytest.mark.quick(driver=d)) for d in ("cgroupfs", "systemd")]
)
def test_quick_node_agrees_with_a_vector(bare_quick_node, guest, driver):
    node = bare_quick_node
    cases = json.loads((PROJECT / "tests/data/kubelet-vectors.json").read_text())["cases"]
    case = next(case for case in cases if case["id"] == "v137-tiered-burstable")
    expected = case["expected"]
    files = dict(expected["containers"]["app"])
    score = files.pop("oom_score_adj")

    def check(pod):
        assert values(node.kubepods) == expected["kubepods"]
        assert values(node.burstable) == expected["burstable"]
        assert values(pod) == expected["pod"]
        assert values(pod["app"], files) == files
        assert int(guest.read(f"/proc/{pod['app'].pid}/oom_score_adj")) == score
        assert pod["app"].pids() == [pod["app"].pid]

    pod = node.add_vector(case)
    check(pod)
    node.remove_pod(pod)
    assert not pod.exists()
    pod = node.add_pod("computed", {"app": Resources("256Mi", "512Mi")})
    first = pod["app"].cgroup
    pod["app"].restart()
    check(pod)
    assert not guest.exists(first)
    (listed,) = json.loads(guest.read(PODS_FILE))["items"]
    assert listed["status"]["containerStatuses"][0]["containerID"].endswith(pod["app"].id)
    if driver == "systemd":
        assert guest.run(f"systemctl show -P MemoryLow {pod['app'].unit}").stdout == "268435456\n"


def test_workloads_use_the_memory_that_they_name(bare_quick_node):
    app = bare_quick_node.add_pod("worker", {"app": Resources("8Mi", "64Mi")})["app"]
    app.run(workloads.fill_cache(16))
    app.spawn(workloads.hold_anonymous(24))
    wait_until(lambda: 24 * MIB <= app.stat()["anon"] < 26 * MIB, what="anonymous memory")
    assert 15 * MIB <= app.stat()["file"] < 18 * MIB
    assert app.run(workloads.touch_anonymous(128), check=False).returncode in (-9, 137)
    assert app.stat("memory.events")["oom_kill"] >= 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "driver"),
    [
        pytest.param(version, driver, marks=pytest.mark.real(version=version, driver=driver))
        for version in ("1.34", "1.25")
        for driver in ("systemd", "cgroupfs")
    ],
)
def test_real_node_runs_pods(bare_real_node, version, driver):
    node = bare_real_node
    info = node.api("GET", "/api/v1/nodes/node")["status"]["nodeInfo"]
    assert info["kubeletVersion"].startswith(f"v{version}.")
    pod = node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    static = node.add_static_pod(PodSpec("static", {"app": Resources(limit="32Mi")}))
    assert pod.cgroup.endswith(".slice") == (driver == "systemd")
    assert pod["app"].value("memory.min") == 64 * MIB
    assert static["app"].run("cat /proc/self/oom_score_adj").stdout == "-997\n"
    if version == "1.34":
        node.resize(pod, {"app": Resources("96Mi", "192Mi")})
        assert pod["app"].value("memory.max") == 192 * MIB
    node.delete(static)
    assert node.kubectl("get pods -A -o name").stdout == "pod/web\n"
