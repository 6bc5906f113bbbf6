"""Handles on the guest's cgroups, and the names that kubelets and containerd give them."""

from collections.abc import Mapping
from typing import Any

from .guest import Guest, Result
from .programs import CGROUP_DRIVER

ROOT = "/sys/fs/cgroup"
DRIVERS = ("cgroupfs", "systemd")


class Cgroup:
    """`cgroup` is its full path in the guest."""

    def __init__(self, guest: Guest, cgroup: str, oom_score_adj: int = 0) -> None:
        self.guest, self.cgroup, self.oom_score_adj = guest, cgroup, oom_score_adj

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.cgroup}>"

    @property
    def unit(self) -> str:
        """The systemd unit, under that driver."""
        return self.cgroup.rpartition("/")[2]

    def exists(self) -> bool:
        return self.guest.exists(self.cgroup)

    def read(self, file: str) -> str:
        return self.guest.read(f"{self.cgroup}/{file}").strip()

    def value(self, file: str) -> int | str:
        """A number, or "max"."""
        text = self.read(file)
        return text if text == "max" else int(text)

    def stat(self, file: str = "memory.stat") -> dict[str, int]:
        return {key: int(value) for key, value in map(str.split, self.read(file).splitlines())}

    def write(self, file: str, value: int | str) -> None:
        """Write the file alone, behind systemd's back."""
        self.guest.write(f"{self.cgroup}/{file}", value)

    def set(self, values: Mapping[str, int | str]) -> None:
        """Set memory files as runc does: under systemd, the unit's properties too."""
        self.guest.call(CGROUP_DRIVER, "set_values", {self.cgroup: dict(values)})

    def pids(self) -> list[int]:
        return [int(pid) for pid in self.read("cgroup.procs").split()]

    def run(self, shell: str, check: bool = True, timeout: float = 120) -> Result:
        """Run a script in this cgroup. It sees the guest's files, not a container image's."""
        return self.guest.run(shell, check, timeout, self.cgroup, self.oom_score_adj)

    def spawn(self, shell: str) -> int:
        return self.guest.spawn(shell, self.cgroup, self.oom_score_adj)

    def kill(self) -> None:
        self.guest.call(CGROUP_DRIVER, "kill", self.cgroup)


class Container(Cgroup):
    def __init__(self, pod: "Pod", name: str, id: str, cgroup: str, oom_score_adj: int) -> None:
        super().__init__(pod.guest, cgroup, oom_score_adj)
        self.pod, self.name, self.id = pod, name, id

    @property
    def selector(self) -> dict[str, str]:
        """The labels of its metrics."""
        return self.pod.selector | {"container": self.name}


class Pod(Cgroup):
    """`pod["app"]` is a container. `manifest` is the pod as the API server has it."""

    def __init__(self, guest: Guest, cgroup: str, manifest: dict[str, Any]) -> None:
        super().__init__(guest, cgroup)
        self.manifest = manifest
        self.name, self.namespace, self.uid = (
            manifest["metadata"][key] for key in ("name", "namespace", "uid")
        )
        self.qos = manifest["status"]["qosClass"]
        self.containers: dict[str, Container] = {}

    def __getitem__(self, name: str) -> Container:
        return self.containers[name]

    @property
    def selector(self) -> dict[str, str]:
        """The labels of its metrics."""
        return {"namespace": self.namespace, "pod": self.name}


def kubepods_path(driver: str, qos: str = "Guaranteed", pod_uid: str | None = None) -> str:
    """The cgroup of a QoS class, where Guaranteed's is kubepods itself, or of a pod in it."""
    parts = ["kubepods", *([] if qos == "Guaranteed" else [qos.lower()])]
    parts += [f"pod{pod_uid}"] if pod_uid else []
    if driver == "systemd":
        escaped = [part.replace("-", "_") for part in parts]
        parts = ["-".join(escaped[: depth + 1]) + ".slice" for depth in range(len(parts))]
    return "/".join([ROOT, *parts])


def container_path(pod_path: str, container_id: str) -> str:
    if pod_path.endswith(".slice"):
        return f"{pod_path}/cri-containerd-{container_id}.scope"
    return f"{pod_path}/{container_id}"
