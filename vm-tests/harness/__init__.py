"""Boots Debian guests under QEMU, and sets up Kubernetes nodes and memqos inside them."""

from . import workloads
from .cache import PROJECT, HarnessError, Unavailable
from .cgroups import Cgroup, Container, Pod
from .cluster import ApiError
from .guest import CommandError, Guest, Result, wait_until
from .manifests import MIB, PodSpec, Resources
from .memqos import Memqos, Metrics
from .prometheus import Prometheus
from .quick_node import QuickNode
from .real_node import RealNode

__all__ = [
    "MIB",
    "PROJECT",
    "ApiError",
    "Cgroup",
    "CommandError",
    "Container",
    "Guest",
    "HarnessError",
    "Memqos",
    "Metrics",
    "Pod",
    "PodSpec",
    "Prometheus",
    "QuickNode",
    "RealNode",
    "Resources",
    "Result",
    "Unavailable",
    "wait_until",
    "workloads",
]
