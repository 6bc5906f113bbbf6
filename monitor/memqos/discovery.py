"""Where the node's kubelet settings and pods come from, given the configuration."""

import mmap
import socket

import psutil

from memqos.cgroups.files import Mount
from memqos.cgroups.layout import kubepods_paths
from memqos.cgroups.tree import find_kubepods
from memqos.config import Config
from memqos.errors import MemqosError
from memqos.kube.api import ApiClient, NodeInfo
from memqos.kube.kubelet import find_kubelet, newer_files, read_config_file, read_kubelet_config
from memqos.kube.settings import parse_version, resolve_settings
from memqos.kube.sources import ApiPods, FilePods, PodSource
from memqos.node import Kubelet
from memqos.policy.promise import Machine


class NoKubeletError(MemqosError):
    def __init__(self) -> None:
        super().__init__(
            "No kubelet is running on this machine.",
            "Run memqos on a Kubernetes node, or set kubelet_config, kubelet_version and "
            "pods_file in its configuration.",
        )


class Discovery:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.process = find_kubelet()
        if self.process is None and config.kubelet_config is None:
            raise NoKubeletError

        self.client: ApiClient | None = None
        self.pods: PodSource
        if config.pods_file:
            self.pods = FilePods(config.pods_file)
            return
        kubeconfig = config.kubeconfig or (self.process and self.process.kubeconfig)
        if not kubeconfig and not config.in_cluster:
            raise MemqosError(
                "The kubelet has no kubeconfig, so memqos cannot ask the API server for its pods.",
                "Set kubeconfig or pods_file in the memqos configuration.",
            )
        name = config.node_name or (self.process.node_name if self.process else None)
        self.client = ApiClient(None if config.in_cluster else kubeconfig or None, name)
        self.pods = ApiPods(self.client)

    def read_node(self) -> NodeInfo:
        """Asks the API server, if that is where pods come from."""
        config = self._config
        if self.client:
            node = self.client.read_node()
        else:
            node = NodeInfo(config.node_name or socket.gethostname(), "", 0)
        version = config.kubelet_version or node.kubelet_version
        if not version:
            raise MemqosError(
                "With pods from a file, memqos cannot learn the kubelet's version.",
                'Set kubelet_version, such as "1.37", in the memqos configuration.',
            )
        capacity = config.node_memory_bytes or node.capacity or psutil.virtual_memory().total
        return NodeInfo(node.name, version, capacity, node.kubelet_arguments)

    def read_kubelet(self, node: NodeInfo) -> Kubelet:
        process, doubtful = self.process, []
        if self._config.kubelet_config:
            merged = read_config_file(self._config.kubelet_config)
        else:
            assert process
            merged = read_kubelet_config(process, node.kubelet_arguments)
            doubtful = newer_files(process)
        return Kubelet(
            resolve_settings(merged, parse_version(node.kubelet_version)),
            node.kubelet_version,
            merged,
            process.started_at if process else 0.0,
            tuple(doubtful),
        )

    def find_kubepods(self, mount: Mount, kubelet: Kubelet) -> str:
        """Where it is, or where it will most likely be once the kubelet has made it."""
        root = kubelet.settings.cgroup_root
        found = find_kubepods(mount, root, self.process.pid if self.process else None)
        under_systemd, under_cgroupfs = kubepods_paths(root)
        is_systemd = kubelet.config.get("cgroupDriver") == "systemd"
        return found or (under_systemd if is_systemd else under_cgroupfs)


def describe_machine(node: NodeInfo) -> Machine:
    return Machine(node.capacity, mmap.PAGESIZE, psutil.swap_memory().total)
