"""Checks that a Kubernetes node keeps its Memory QoS promises."""

__version__ = "0.1.0"
