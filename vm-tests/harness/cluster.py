"""A one-node cluster: etcd, kube-apiserver, the kubelet and containerd."""

import json
import time
from collections.abc import Mapping
from typing import Any

from . import kube_assets, kube_files
from .cache import HarnessError, progress
from .guest import Guest, Result, wait_until
from .manifests import NODE_NAME
from .node import KUBELET_CONFIG, Node

# What is running, so that a kept guest's node is used as it is.
CONTROL_PLANE = "/run/real-node/version"
PRISTINE_KUBELET = "/run/real-node/kubelet"


class ApiError(HarnessError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Cluster(Node):
    """The processes of a real node. RealNode adds its pods."""

    def __init__(self, guest: Guest, version: str, driver: str, config: Mapping[str, Any]) -> None:
        super().__init__(guest, version, driver, config)
        if not self._marked(CONTROL_PLANE, version) or not self._is_active("etcd kube-apiserver"):
            self._start_control_plane()
        text = kube_files.kubelet_config(driver, config)
        fresh = self._marked(PRISTINE_KUBELET, text) and self._marked(KUBELET_CONFIG, text)
        if not fresh or not self._is_active("kubelet containerd"):
            self.reconfigure()

    def _marked(self, path: str, text: str) -> bool:
        return self.guest.exists(path) and self.guest.read(path) == text

    def _is_active(self, units: str) -> bool:
        return set(self.guest.run(f"systemctl is-active {units}", False).stdout.split()) == {
            "active"
        }

    def _start_control_plane(self) -> None:
        disk, home = kube_assets.binaries_disk(self.version), f"/opt/kubernetes/{self.version}"
        progress(f"starting Kubernetes {self.version}")
        self.guest.mount(disk, home)
        for path, content in kube_files.credentials().items():
            self.guest.write(path, content, 0o600)
        self.guest.write_units(kube_files.UNITS)
        self.guest.run(
            f"""set -e
            systemctl stop kubelet kube-apiserver etcd
            # A guest that has been paused may be at a time before its certificates begin.
            [ $(date +%s) -ge {int(time.time())} ] || date -s @{int(time.time()) + 1}
            rm -rf /var/lib/etcd/test /run/real-node /run/quick-node /usr/local/bin/kubelet
            mkdir -p {kube_files.STATIC_PODS}
            ln -sf {home}/kube* /usr/bin
            if [ ! -e /sys/class/net/node0 ]; then
                ip link add node0 up type dummy
                ip address add {kube_assets.NODE_IP}/24 dev node0
            fi
            systemctl start etcd kube-apiserver"""
        )
        wait_until(lambda: self._request("GET", "/readyz")[0] == 200, 600, "the API server")
        self.guest.write(CONTROL_PLANE, self.version)

    def reconfigure(
        self,
        driver: str | None = None,
        version: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        """Start over with no pods and a new kubepods, so that no old value is left behind."""
        self.driver = driver or self.driver
        self.config = self.config if config is None else dict(config)
        self.guest.run(f"systemctl stop kubelet containerd; rm -f {kube_files.STATIC_PODS}/*")
        self._remove_tree()
        if version not in (None, self.version):
            self.version = version or self.version
            self._start_control_plane()
        self._delete_all_pods()
        self.guest.write("/etc/containerd/config.toml", kube_files.containerd_config(self.driver))
        self.guest.write("/run/real-node/image.tar", kube_assets.container_image().read_bytes())
        self.guest.run(
            """set -e
            systemctl kill --signal=KILL containerd 2>/dev/null || true  # the shims
            awk '$2 ~ "^/(run/containerd|var/lib/kubelet)/" {print $2}' /proc/mounts |
                sort -r | xargs -r umount -l
            rm -rf /run/containerd /var/lib/containerd
            rm -rf /var/lib/kubelet/pods /var/lib/kubelet/*_state
            systemctl start containerd
            ctr -n k8s.io images import /run/real-node/image.tar""",
            timeout=300,
        )
        self.restart_kubelet()
        self.guest.write(PRISTINE_KUBELET, self.guest.read(KUBELET_CONFIG))

    def restart_kubelet(self, config: Mapping[str, Any] | None = None) -> None:
        """Replace the configuration, leave the pods running, and wait for the new kubelet."""
        self.config = self.config if config is None else dict(config)
        self.guest.write(PRISTINE_KUBELET, "")
        self.guest.write(KUBELET_CONFIG, kube_files.kubelet_config(self.driver, self.config))
        # A process's start time is known only to a second, and the file must be plainly older.
        self.guest.run(f"touch -d '-5 sec' {KUBELET_CONFIG}; systemctl restart kubelet")

        def ready() -> bool:
            # It logs this once it has set up its cgroups, as it begins to act on pods.
            run = "_SYSTEMD_INVOCATION_ID=$(systemctl show -P InvocationID kubelet)"
            log = self.guest.run(f"journalctl -q -o cat {run}").stdout
            return "Starting kubelet main sync loop" in log

        wait_until(
            lambda: self.guest.http_get("http://127.0.0.1:10248/healthz"), 300, "the kubelet"
        )
        wait_until(ready, 300, "the kubelet's main loop")
        wait_until(self.besteffort.exists, 300, "the kubelet's cgroups")
        node = f"/api/v1/nodes/{NODE_NAME}"
        wait_until(lambda: self._request("GET", node)[0] == 200, 300, "the node to register")

    def _delete_all_pods(self) -> None:
        for namespace in {
            p["metadata"]["namespace"] for p in self.api("GET", "/api/v1/pods")["items"]
        }:
            self.api("DELETE", f"/api/v1/namespaces/{namespace}/pods?gracePeriodSeconds=0")

    def _request(self, method: str, path: str, body: object = None) -> tuple[int, str]:
        kind = "strategic-merge-patch+json" if method == "PATCH" else "json"
        headers = {
            "Authorization": f"Bearer {kube_files.ADMIN_TOKEN}",
            "Content-Type": f"application/{kind}",
        }
        data = None if body is None else json.dumps(body).encode()
        return self.guest.http(method, kube_files.API + path, data, headers, timeout=120)

    def api(self, method: str, path: str, body: object = None) -> Any:
        """Call the API server as its administrator. A PATCH is a strategic merge."""
        status, text = self._request(method, path, body)
        if status >= 300:
            raise ApiError(status, f"{method} {path} answered {status}: {text[:2000]}")
        return json.loads(text)

    def kubectl(self, arguments: str, check: bool = True) -> Result:
        return self.guest.run(f"kubectl --kubeconfig /etc/kubernetes/admin.conf {arguments}", check)
