"""Real cgroups and processes, laid out as a kubelet and containerd would, with neither."""

import copy
import json
import math
import time
from collections.abc import Iterable, Mapping
from typing import Any, Self

import yaml

from . import programs
from .guest import Guest
from .manifests import Manifest, PodSpec, Resources, size
from .node import CONFIG_HEADER, KUBELET_CONFIG, Node
from .quick_pods import PAUSE, Entry, QuickContainer, QuickPod, admitted
from .quick_values import UNSET, Rules

PODS_FILE = "/run/quick-node/pods.json"
VERSION_FILE = "/run/quick-node/version"
MEMINFO = "/run/quick-node/meminfo"
TIERED = {"memoryReservationPolicy": "TieredReservation"}
KUBELET = "/usr/local/bin/kubelet"
KUBELET_UNIT = f"""\
[Service]
Type=exec
ExecStart={KUBELET} --config {KUBELET_CONFIG}
OOMScoreAdjust=-999
[Unit]
StartLimitIntervalSec=0
"""


class QuickNode(Node):
    """Ready once constructed, in place of any node that the guest had.

    `config` holds KubeletConfiguration fields, and defaults to TieredReservation. `limit` is as
    in `set_limit`. With `oom_policy`, scopes get OOMPolicy=kill, as from opencontainers/cgroups
    0.0.8; without it systemd does not know of memory.oom.group.
    Nothing watches the containers: one that has died is reported only by `terminate` or `restart`.
    """

    def __init__(
        self,
        guest: Guest,
        version: str = "1.37",
        config: Mapping[str, Any] | None = None,
        driver: str = "cgroupfs",
        limit: int | str | None = None,
        oom_policy: bool = False,
    ) -> None:
        super().__init__(guest, version, driver, TIERED if config is None else config)
        self.oom_policy = oom_policy
        self.pods: list[QuickPod] = []
        self.pods_without_cgroups: list[Manifest] = []
        if not guest.exists(VERSION_FILE):
            self._take_over_guest()
        self.clear()
        if limit:
            self.config = self._reserving_all_but(limit)
        if not self._kubelet_is_current():
            self.restart_kubelet()
        self.kubepods.set({"memory.max": self.rules.allocatable})

    def _take_over_guest(self) -> None:
        self.guest.run(
            "systemctl stop kubelet kube-apiserver etcd containerd; rm -rf /run/real-node", False
        )
        self._remove_tree()
        for path in KUBELET, PAUSE:
            self.guest.write(path, programs.idle(), 0o755)
        self.guest.write_units({"kubelet.service": KUBELET_UNIT})
        # Whoever reads a program first is charged for its pages: let that not be a container.
        self.guest.run("cat /usr/bin/busybox >/dev/null; busybox true")

    @property
    def rules(self) -> Rules:
        return Rules(self.version, self.config, self.capacity)

    def memqos_config(self) -> dict[str, Any]:
        return {"pods_file": PODS_FILE, "kubelet_version": self.version}

    def now(self, age: float = 0) -> str:
        """The guest's time, rounded up so that a new pod never looks older than the kubelet."""
        seconds = math.ceil(self.guest.python("import time; result = time.time()") - age)
        return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))

    def clear(self) -> Self:
        """Remove every pod, and put the kubelet's own cgroups back as on an empty node."""
        self.pods, self.pods_without_cgroups = [], []
        self.remove_cgroups(self._pod_cgroups())
        self.publish()
        self._remove_workload_files()
        self.set_capacity(None)
        groups = [group.cgroup for group in (self.kubepods, self.burstable, self.besteffort)]
        if not all(map(self.guest.exists, groups)):
            self._remove_tree()
            self.launch([(group, {}, None) for group in groups], [], announce=False)
        top = {groups[0]: UNSET | {"memory.max": self.rules.allocatable}}
        self._driver("set_values", dict.fromkeys(groups, UNSET) | top)
        return self

    def _config_text(self) -> str:
        fields = {"cgroupDriver": self.driver, "failSwapOn": False}
        return yaml.safe_dump(CONFIG_HEADER | fields | self.config)

    def _version_text(self) -> str:
        return f"Kubernetes v{'.'.join([*self.version.split('.'), '0'][:3])}\n"

    def _kubelet_is_current(self) -> bool:
        wanted = {KUBELET_CONFIG: self._config_text(), VERSION_FILE: self._version_text()}
        same = (self.guest.exists(p) and self.guest.read(p) == text for p, text in wanted.items())
        return all(same) and self.kubelet_pid() != 0

    def restart_kubelet(
        self, config: Mapping[str, Any] | None = None, version: str | None = None
    ) -> None:
        """Replace the configuration. As with a real kubelet, existing pods keep their values."""
        self.config = self.config if config is None else dict(config)
        self.version = version or self.version
        self.guest.write(KUBELET_CONFIG, self._config_text())
        self.guest.write(VERSION_FILE, self._version_text())
        # A process's start time is known only to a second, and the file must be plainly older.
        self.guest.run(f"touch -d '-5 sec' {KUBELET_CONFIG}; systemctl restart kubelet")
        self.on_version_change()
        self.kubepods.set({"memory.max": self.rules.allocatable})
        if self.rules.minor >= 37:
            self.write_sums()

    def _reserving_all_but(self, limit: int | str) -> dict[str, Any]:
        return self.config | {"systemReserved": {"memory": str(self.capacity - size(limit))}}

    def set_limit(self, limit: int | str) -> None:
        """Limit kubepods as an operator would: reserve the rest, and restart the kubelet."""
        self.restart_kubelet(self._reserving_all_but(limit))

    def set_capacity(self, capacity: int | None, swap: int = 0) -> None:
        """Make /proc/meminfo show another size, or with None the true one.

        A service that mounts a /proc of its own still sees the true one.
        """
        if " /proc/meminfo " in self.guest.read("/proc/mounts"):
            self.guest.run("umount /proc/meminfo")
        lines = dict(line.split(":") for line in self.guest.read("/proc/meminfo").splitlines())
        if capacity:
            sizes = {"MemTotal": capacity, "SwapTotal": swap, "SwapFree": swap}
            lines |= {key: f" {count // 1024} kB" for key, count in sizes.items()}
            self.guest.write(MEMINFO, "".join(f"{key}:{text}\n" for key, text in lines.items()))
            self.guest.run(f"mount --bind {MEMINFO} /proc/meminfo")
        self.capacity = int(lines["MemTotal"].split()[0]) * 1024

    def write_sums(self) -> None:
        """Write the protection of kubepods and Burstable, as the kubelet does every minute."""
        top, burstable = self.rules.sums(pod.spec for pod in self.pods if pod.spec)
        self._driver("set_values", {self.kubepods.cgroup: top, self.burstable.cgroup: burstable})

    def publish(self) -> None:
        """Rewrite the pods file. Call it after editing a pod's `manifest`."""
        items = [pod.manifest for pod in self.pods if pod.announced] + self.pods_without_cgroups
        listing = {"apiVersion": "v1", "kind": "PodList", "metadata": {}, "items": items}
        self._driver("replace_file", PODS_FILE, json.dumps(listing))

    def launch(
        self, entries: list[Entry], containers: Iterable[QuickContainer], announce: bool
    ) -> None:
        """Make cgroups. Their processes start only once the values are set and published."""
        pids, gate = self._driver("create", entries)
        for container in containers:
            container.pid = pids[container.cgroup]
        if announce:
            self.publish()
        self._driver("release", gate, list(pids.values()))

    def remove_cgroups(self, paths: list[str]) -> None:
        self._driver("remove", paths)

    def add_pod(
        self,
        name: str,
        containers: Mapping[str, Resources] | None = None,
        announce: bool = True,
        age: float = 0,
        **fields: Any,
    ) -> QuickPod:
        """See PodSpec for the fields. `age` dates the pod's status back by so many seconds."""
        return self.add_pods([PodSpec(name, containers, **fields)], announce, age)[0]

    def add_pods(
        self, specs: Iterable[PodSpec], announce: bool = True, age: float = 0
    ) -> list[QuickPod]:
        rules, now, pods = self.rules, self.now(age), []
        for spec in specs:
            qos, manifest = spec.qos_class, spec.manifest(self.namespace)
            containers = {name: rules.container(qos, c) for name, c in spec.members.items()}
            pods.append(QuickPod(self, manifest, qos, rules.pod(spec), containers, now))
            pods[-1].spec = spec
        self.pods += pods
        if rules.tiered:
            self.write_sums()
        self._start_pods(pods, announce)
        return pods

    def _start_pods(self, pods: list[QuickPod], announce: bool) -> None:
        for pod in pods:
            pod.announced = announce
        entries = [entry for pod in pods for entry in pod.entries()]
        self.launch(entries, (c for pod in pods for c in pod.containers.values()), announce)

    def remove_pod(self, pod: QuickPod) -> None:
        self.remove_cgroups([pod.cgroup])
        self.pods.remove(pod)
        self.publish()
        if self.rules.tiered:
            self.write_sums()

    def add_vector(self, case: Mapping[str, Any], name: str = "vector", age: float = 0) -> QuickPod:
        """Make this the node of a case in kubelet-vectors.json, with the values that it expects.

        The case's other pods are listed as not yet started. Reserved cgroups are not laid out.
        """
        expected = case["expected"]
        self.clear()
        self.set_capacity(case["node_capacity_bytes"], case.get("node_swap_bytes", 0))
        self.restart_kubelet(case["config"], case["kubelet_version"])
        for group in "kubepods", "burstable", "besteffort":
            getattr(self, group).set(expected[group])

        def named(fragment: Manifest, pod_name: str) -> Manifest:
            manifest = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(fragment)}
            manifest.setdefault("metadata", {}).update(name=pod_name, namespace=self.namespace)
            return manifest

        now = self.now(age)
        for number, other in enumerate(case.get("other_pods", [])):
            self.pods_without_cgroups.append(admitted(named(other, f"other-{number}"), now))
        values = (expected[key] for key in ("qos_class", "pod", "containers"))
        pod = QuickPod(self, named(case["pod"], name), *values, now)
        self.pods.append(pod)
        self._start_pods([pod], announce=True)
        return pod
