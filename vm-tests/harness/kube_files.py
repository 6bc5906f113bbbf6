"""The units and configuration files of a real node, at the paths that kubeadm uses."""

import base64
from collections.abc import Mapping
from typing import Any

import yaml

from . import kube_assets
from .kube_assets import NODE_IP
from .manifests import IMAGE, NODE_NAME
from .node import CONFIG_HEADER, KUBELET_CONFIG

API = "https://127.0.0.1:6443"
ADMIN_TOKEN = "test-admin"
PKI = "/etc/kubernetes/pki"
NODE_CREDENTIAL = "/var/lib/kubelet/pki/kubelet-client-current.pem"
STATIC_PODS = "/etc/kubernetes/manifests"

ETCD = (
    "/usr/bin/etcd --data-dir=/var/lib/etcd/test --unsafe-no-fsync --log-level=error",
    "--heartbeat-interval=500 --election-timeout=2500",
    "--listen-client-urls=http://127.0.0.1:2379 --advertise-client-urls=http://127.0.0.1:2379",
)
API_SERVER = (
    "/usr/bin/kube-apiserver --etcd-servers=http://127.0.0.1:2379",
    f"--advertise-address={NODE_IP} --service-cluster-ip-range=10.96.0.0/24",
    f"--tls-cert-file={PKI}/server.crt --tls-private-key-file={PKI}/server.key",
    f"--client-ca-file={PKI}/ca.crt --token-auth-file={PKI}/tokens.csv",
    f"--kubelet-client-certificate={PKI}/admin.crt --kubelet-client-key={PKI}/admin.key",
    f"--service-account-key-file={PKI}/server.crt --service-account-issuer={API}",
    f"--service-account-signing-key-file={PKI}/server.key",
    "--authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction",
    # No controller makes service accounts, or lifts the taint of a node with no network.
    "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition --allow-privileged",
    # The rest saves time at start-up and when idle.
    "--watch-cache=false --enable-priority-and-fairness=false --profiling=false",
    "--endpoint-reconciler-type=none --etcd-count-metric-poll-period=0",
    "--etcd-db-metric-poll-interval=0",
)
KUBELET = (
    f"/usr/bin/kubelet --config={KUBELET_CONFIG} --kubeconfig=/etc/kubernetes/kubelet.conf",
    f"--container-runtime-endpoint=unix:///run/containerd/containerd.sock --node-ip={NODE_IP}",
)


def _protected(memory_min: str) -> str:
    return f"[Service]\nSlice=control.slice\nMemoryMin={memory_min}\nEnvironment=GOGC=200\n"


def _service(command: tuple[str, ...], memory_min: str) -> str:
    return _protected(memory_min) + (
        f"Type=exec\nExecStart={' '.join(command)}\nOOMScoreAdjust=-999\n"
        "Restart=on-failure\nRestartSec=2\nTimeoutStopSec=5\n[Unit]\nStartLimitIntervalSec=0\n"
    )


UNITS = {
    "control.slice": "[Slice]\nMemoryMin=900M\n",
    "etcd.service": _service(ETCD, "100M"),
    "kube-apiserver.service": _service(API_SERVER, "450M"),
    "kubelet.service": _service(KUBELET, "150M"),
    "containerd.service.d/protect.conf": _protected("200M"),
}


def containerd_config(driver: str) -> str:
    return f"""\
version = 2
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{IMAGE}"
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options.SystemdCgroup = {str(driver == "systemd").lower()}
"""


def kubelet_config(driver: str, config: Mapping[str, Any]) -> str:
    fields = {
        "cgroupDriver": driver,
        "staticPodPath": STATIC_PODS,
        "authentication": {"x509": {"clientCAFile": f"{PKI}/ca.crt"}},
        "tlsCertFile": f"{PKI}/server.crt",
        "tlsPrivateKeyFile": f"{PKI}/server.key",
        "failSwapOn": False,
        "evictionHard": {"memory.available": "100Mi"},
        "makeIPTablesUtilChains": False,
        # An emulated container would never start within a Guaranteed pod's small CPU limit.
        "cpuCFSQuota": False,
        "runtimeRequestTimeout": "10m",
        "nodeStatusUpdateFrequency": "1m",
        "nodeLeaseDurationSeconds": 600,
    }
    return yaml.safe_dump(CONFIG_HEADER | fields | dict(config))


def _kubeconfig(authority: bytes, name: str, user: dict[str, str]) -> str:
    cluster = {"server": API, "certificate-authority-data": base64.b64encode(authority).decode()}
    return yaml.safe_dump(
        {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": name, "user": user}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": name}}],
            "current-context": "test",
        }
    )


def credentials() -> dict[str, str | bytes]:
    pki = {path.name: path.read_bytes() for path in kube_assets.certificates().iterdir()}
    node = {"client-certificate": NODE_CREDENTIAL, "client-key": NODE_CREDENTIAL}
    return {f"{PKI}/{name}": content for name, content in pki.items()} | {
        f"{PKI}/tokens.csv": f"{ADMIN_TOKEN},admin,admin,system:masters\n",
        NODE_CREDENTIAL: pki["node.crt"] + pki["node.key"],
        "/etc/kubernetes/kubelet.conf": _kubeconfig(
            pki["ca.crt"], f"system:node:{NODE_NAME}", node
        ),
        "/etc/kubernetes/admin.conf": _kubeconfig(pki["ca.crt"], "admin", {"token": ADMIN_TOKEN}),
    }
