"""What the quick node and the real node have in common."""

from collections.abc import Callable, Mapping
from typing import Any

from . import workloads
from .cgroups import DRIVERS, Cgroup, kubepods_path
from .guest import Guest
from .programs import CGROUP_DRIVER

KUBELET_CONFIG = "/var/lib/kubelet/config.yaml"
CONFIG_HEADER = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}


class Node:
    """Pods go into `namespace` unless they name one."""

    def __init__(self, guest: Guest, version: str, driver: str, config: Mapping[str, Any]) -> None:
        if driver not in DRIVERS:
            raise ValueError(f"The driver must be one of {DRIVERS}, not {driver!r}.")
        self.guest, self.version, self.driver, self.config = guest, version, driver, dict(config)
        self.namespace = "default"
        self.on_version_change: Callable[[], None] = lambda: None

    @property
    def kubepods(self) -> Cgroup:
        return Cgroup(self.guest, kubepods_path(self.driver))

    @property
    def burstable(self) -> Cgroup:
        return Cgroup(self.guest, kubepods_path(self.driver, "Burstable"))

    @property
    def besteffort(self) -> Cgroup:
        return Cgroup(self.guest, kubepods_path(self.driver, "BestEffort"))

    def memqos_config(self) -> dict[str, Any]:
        """What memqos must be told about this kind of node."""
        return {}

    def kubelet_pid(self) -> int:
        """0 if no kubelet is running."""
        return int(self.guest.run("systemctl show -P MainPID kubelet").stdout)

    def _driver(self, function: str, *args: object) -> Any:
        return self.guest.call(CGROUP_DRIVER, function, *args, timeout=1800)

    def _pod_cgroups(self) -> list[str]:
        classes = [group.cgroup for group in (self.kubepods, self.burstable, self.besteffort)]
        found = (path for group in classes for path in self._driver("children", group))
        return [path for path in found if path not in classes]

    def _remove_tree(self) -> None:
        self._driver("remove", [kubepods_path(driver) for driver in DRIVERS])

    def _remove_workload_files(self) -> None:
        self.guest.python("import shutil; shutil.rmtree(path, True)", path=workloads.DIRECTORY)
