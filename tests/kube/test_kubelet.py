import os
import time

import psutil
import pytest

from memqos.errors import MemqosError
from memqos.kube import k3s
from memqos.kube.kubelet import (
    find_kubelet,
    is_running,
    newer_files,
    read_config_file,
    read_kubelet_config,
)
from memqos.kube.kubelet_config import assemble

ID = "ab" * 32
SERVICE = "/system.slice/kubelet.service"


@pytest.fixture
def spawn(tmp_path, monkeypatch):
    """Add a process to a fixture /proc."""
    proc = tmp_path / "proc"
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(proc))
    monkeypatch.setattr(k3s, "CONFIG", str(tmp_path / "k3s.yaml"))

    def spawn(pid, *command, name="kubelet", cgroup=SERVICE, uid=0, nested=False, age=0, state="S"):
        ticks = int((time.clock_gettime(time.CLOCK_BOOTTIME) - age) * os.sysconf("SC_CLK_TCK"))
        inner_pid = "\t7" * nested
        files = {
            "comm": f"{name}\n",
            "cmdline": "".join(f"{word}\0" for word in (name, *command)),
            "cgroup": f"0::{cgroup}\n",
            "stat": f"{pid} ({name}) {state} {'0 ' * 18}{ticks}{' 0' * 30}\n",
            "status": f"Uid:\t{uid}\t0\t0\t0\nNSpid:\t{pid}{inner_pid}\n",
        }
        (proc / str(pid)).mkdir(parents=True, exist_ok=True)
        for file, text in files.items():
            (proc / str(pid) / file).write_text(text)

    spawn(1, name="systemd", cgroup="/init.scope")
    (proc / "stat").write_text("btime 1700000000\n")
    return spawn


@pytest.mark.parametrize(
    "impostor",
    [
        {"uid": 1000},
        {"nested": True},
        {"state": "Z"},
        {"cgroup": f"/kubepods/burstable/pod1/{ID}/system.slice/kubelet.service"},
        {"cgroup": f"/../../pod1/{ID}"},
        {"cgroup": "/user.slice/user-1000.slice/session-1.scope"},
        {"name": "k3s"},
    ],
)
def test_a_namesake_is_not_believed(spawn, impostor):
    spawn(10, **impostor)
    assert find_kubelet() is None
    spawn(20)
    assert find_kubelet().pid == 20


def test_the_service_is_preferred(spawn):
    spawn(10, cgroup=f"/system.slice/docker-{ID}.scope")
    assert find_kubelet().pid == 10
    spawn(20, cgroup="/system.slice/cron.service")
    spawn(30)
    assert find_kubelet().pid == 30


@pytest.mark.parametrize("top", ["/../../..", f"/kubepods/pod1/{ID}"])
def test_a_node_seen_from_elsewhere(spawn, top):
    spawn(1, name="systemd", cgroup=f"{top}/init.scope")
    spawn(10, cgroup=top + SERVICE)
    assert find_kubelet().pid == 10


def test_file_then_drop_ins_then_flags(spawn, tmp_path):
    (tmp_path / "d/10").mkdir(parents=True)
    for name, text in {
        "config": "featureGates: {A: true, B: true}\nkubeReserved: {cpu: 1, memory: 1Gi}\n"
        "systemReserved: {cpu: 1, memory: 1Gi}\nmaxPods: 5\nstaticPodURLHeader: {a: [secret]}",
        "d/10/z.conf": "cgroupRoot: /first\nmaxPods: null",
        "d/10-a.conf": "cgroupRoot: /second\nsystemReserved: {memory: 2Gi}",
        "d/99.yaml": "cgroupRoot: /ignored",
    }.items():
        (tmp_path / name).write_text(text)
    spawn(
        10,
        *("--config", f"{tmp_path}/config", f"--config_dir={tmp_path}/d", "--kubeconfig=k"),
        *("--feature-gates=B=false", "--feature-gates", "C=true", "--kube-reserved=memory=3Gi"),
        *(
            "--cgroups-per-qos",
            "--enforce-node-allocatable=",
            "--eviction-hard=memory.available<5%",
        ),
        *("--hostname-override= Node-1", "--manifest-url-header=a:secret"),
    )
    process = find_kubelet()
    assert (process.kubeconfig, process.node_name) == ("/k", "node-1")
    assert "secret" not in repr(process)
    assert read_kubelet_config(process) == {
        "featureGates": {"A": True, "B": False, "C": True},
        "kubeReserved": {"memory": "3Gi"},
        "systemReserved": {"cpu": 1, "memory": "2Gi"},
        "cgroupRoot": "/second",
        "cgroupsPerQOS": True,
        "enforceNodeAllocatable": [],
        "evictionHard": {"memory.available": "5%"},
    }


def test_k3s(spawn, tmp_path):
    folder = tmp_path / "agent/etc/kubelet.conf.d"
    folder.mkdir(parents=True)
    (folder / "00-k3s-defaults.conf").write_text("failSwapOn: false")
    (tmp_path / "k3s.yaml").write_text(f"data-dir: {tmp_path}\nkubelet-arg: [max-pods=9]")
    os.utime(tmp_path / "k3s.yaml", (0, 0))
    spawn(10, "server", name="k3s-server", cgroup="/system.slice/k3s.service", age=1)
    process = find_kubelet()
    assert process.kubeconfig == f"{tmp_path}/agent/kubelet.kubeconfig"
    assert read_kubelet_config(process) == {"failSwapOn": False, "maxPods": 9}
    assert read_kubelet_config(process, ["--max-pods=7"])["maxPods"] == 7
    assert newer_files(process) == []


def test_changes_since_the_start(spawn, tmp_path):
    config = tmp_path / "config"
    config.write_text("")
    spawn(10, f"--config={config}")
    process = find_kubelet()
    os.utime(config, (0, process.started_at - 0.1))
    assert (newer_files(process), is_running(process)) == ([], True)
    os.utime(config, (0, process.started_at + 0.1))
    assert newer_files(process) == [str(config)]
    spawn(10, age=-5)
    assert not is_running(process)


@pytest.mark.parametrize(
    "text",
    [
        "kind: InitConfiguration\n---\nkind: KubeletConfiguration\nmaxPods: 9",
        '{"kubeletconfig": {"maxPods": 9}}',
        "kind: ConfigMap\ndata:\n  kubelet: |\n    maxPods: 9\n",
    ],
)
def test_forms_of_a_configuration(tmp_path, text):
    (tmp_path / "config").write_text(text)
    assert read_config_file(tmp_path / "config")["maxPods"] == 9


def test_mistakes_are_named(tmp_path):
    (tmp_path / "config").write_text("kind: Config")
    with pytest.raises(MemqosError, match="no documents of kind KubeletConfiguration"):
        read_config_file(tmp_path / "config")
    with pytest.raises(MemqosError, match="--feature-gates"):
        assemble([], ["--feature-gates=MemoryQoS"])
