"""Pods, the kubelet and the API server."""
