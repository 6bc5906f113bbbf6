"""Pods under a real kubelet."""

import copy
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

from .cache import HarnessError
from .cgroups import Container, Pod, container_path, kubepods_path
from .cluster import ApiError, Cluster
from .guest import Guest, wait_until
from .kube_files import STATIC_PODS
from .manifests import IMAGE, NODE_NAME, Manifest, PodSpec, Resources

DEFAULT_VERSION = "1.34"
MEMORY_MIB = 2048
GATE_ON = {"featureGates": {"MemoryQoS": True}}
# Leaves pods about 550 MiB, so that they fill kubepods before the machine.
SMALL_NODE = GATE_ON | {"systemReserved": {"memory": "1400Mi"}, "singleProcessOOMKill": True}
# There is no scheduler and no pod network.
SPEC_DEFAULTS = {"nodeName": NODE_NAME, "hostNetwork": True, "terminationGracePeriodSeconds": 1}
MOST_PODS_DELETED = 6  # For more, starting over is quicker.
STATUS_LISTS = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")


def _url(namespace: str, name: str = "") -> str:
    return f"/api/v1/namespaces/{namespace}/pods/{name}".rstrip("/")


class RealPod(Pod):
    """`containers` holds those that were running at the last `refresh`."""

    def __init__(self, node: "RealNode", manifest: Manifest) -> None:
        metadata = manifest["metadata"]
        # A static pod's cgroup is named after its own UID, not its mirror's.
        self.static_uid = metadata.get("annotations", {}).get("kubernetes.io/config.hash")
        qos = manifest["status"]["qosClass"]
        path = kubepods_path(node.driver, qos, self.static_uid or metadata["uid"])
        super().__init__(node.guest, path, manifest)
        self.node, self.url = node, _url(self.namespace, self.name)

    def refresh(self) -> Self:
        """Fetch the manifest again, and find the cgroups of containers that have (re)started."""
        self.manifest = self.node.api("GET", self.url)
        running = {}
        for name, status in self._statuses().items():
            if "running" in status["state"]:
                identity = status["containerID"].removeprefix("containerd://")
                known = self.containers.get(name)
                running[name] = (
                    known if known and known.id == identity else self._find(name, identity)
                )
        self.containers = {name: found for name, found in running.items() if found}
        return self

    def _find(self, name: str, identity: str) -> Container | None:
        container = Container(self, name, identity, container_path(self.cgroup, identity), 0)
        try:
            container.oom_score_adj = int(
                self.guest.read(f"/proc/{container.pids()[0]}/oom_score_adj")
            )
        except (OSError, IndexError):
            return None  # it has ended, and the status is behind
        return container

    def _statuses(self) -> dict[str, Manifest]:
        status = self.manifest["status"]
        return {one["name"]: one for key in STATUS_LISTS for one in status.get(key, [])}

    def status(self, container: str = "app") -> Manifest:
        """A container's status as it is now; empty until the kubelet reports one."""
        return self.refresh()._statuses().get(container, {})


class RealNode(Cluster):
    """Ready once constructed, in place of any node that the guest had. It needs a 2 GiB guest.

    `config` holds KubeletConfiguration fields, and defaults to the MemoryQoS gate turned on.
    Raises Unavailable if the binaries cannot be had.
    """

    def __init__(
        self,
        guest: Guest,
        version: str = DEFAULT_VERSION,
        driver: str = "systemd",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(guest, version, driver, GATE_ON if config is None else config)

    def _complete(self, pod: PodSpec | Manifest) -> Manifest:
        if isinstance(pod, PodSpec):
            for name, c in pod.members.items():
                if (c.memory_high, c.oom_group, c.files) != (None, None, None):
                    raise ValueError(f"On a real node only the kubelet sets the files of {name}.")
            pod = pod.manifest(self.namespace)
        manifest = {"apiVersion": "v1", "kind": "Pod", **copy.deepcopy(pod)}
        manifest["spec"] = SPEC_DEFAULTS | manifest["spec"]
        for key in "containers", "initContainers":
            for container in manifest["spec"].get(key, []):
                container.setdefault("image", IMAGE)
        namespace = manifest["metadata"].setdefault("namespace", self.namespace)
        try:
            self.api("POST", "/api/v1/namespaces", {"metadata": {"name": namespace}})
        except ApiError as error:
            if error.status != 409:
                raise
        return manifest

    def add_pod(
        self,
        name: str | Manifest,
        containers: Mapping[str, Resources] | None = None,
        wait: bool = True,
        **fields: Any,
    ) -> RealPod:
        """Takes a manifest, which needs no image or node, or the fields of PodSpec."""
        pod = PodSpec(name, containers, **fields) if isinstance(name, str) else name
        return self.add_pods([pod], wait)[0]

    def add_pods(self, specs: Iterable[PodSpec | Manifest], wait: bool = True) -> list[RealPod]:
        pods = [
            RealPod(self, self.api("POST", _url(manifest["metadata"]["namespace"]), manifest))
            for manifest in map(self._complete, specs)
        ]
        if wait:
            self.wait_running(*pods)
        return pods

    def add_static_pod(self, pod: PodSpec | Manifest) -> RealPod:
        """Return its mirror, which has the node's name added to its own."""
        manifest = self._complete(pod)
        name, namespace = manifest["metadata"]["name"], manifest["metadata"]["namespace"]
        # The kubelet ignores hidden files, so it never reads half of one.
        self.guest.write(f"{STATIC_PODS}/.new", json.dumps(manifest))
        self.guest.run(f"mv {STATIC_PODS}/.new {STATIC_PODS}/{name}-{NODE_NAME}.json")
        url = _url(namespace, f"{name}-{NODE_NAME}")
        wait_until(lambda: self._request("GET", url)[0] == 200, 180, f"the mirror of {name}")
        mirror = RealPod(self, self.api("GET", url))
        self.wait_running(mirror)
        return mirror

    def wait_running(self, *pods: RealPod, timeout: float = 600) -> None:
        """Wait until every app container runs. Not for a pod that ends or is killed at once."""
        for pod in pods:

            def running(pod: RealPod = pod) -> bool:
                status = pod.refresh().manifest["status"]
                if status["phase"] in ("Failed", "Succeeded"):
                    raise HarnessError(f"The pod {pod.name} has ended: {status}")
                return all(c["name"] in pod.containers for c in pod.manifest["spec"]["containers"])

            wait_until(running, timeout, f"the pod {pod.name} to run")

    def resize(self, pod: RealPod, containers: Mapping[str, Resources], wait: bool = True) -> None:
        """Resize in place, and wait until the status reports the new sizes."""
        guaranteed = pod.qos == "Guaranteed"
        changes = [
            {"name": name, "resources": container.requirements(guaranteed)}
            for name, container in containers.items()
        ]
        patched = self.api("PATCH", f"{pod.url}/resize", {"spec": {"containers": changes}})
        for spec in patched["spec"]["containers"] if wait else []:
            wait_until(
                lambda spec=spec: (
                    pod.status(spec["name"]).get("resources", {}) == spec["resources"]
                ),
                180,
                f"{pod.name} to be resized",
            )

    def delete(self, pod: RealPod, wait: bool = True) -> None:
        if pod.static_uid:
            self.guest.run(f"rm {STATIC_PODS}/{pod.name}.json")
        else:
            self.api("DELETE", pod.url)
        if wait:
            wait_until(
                lambda: not pod.exists() and self._request("GET", pod.url)[0] == 404,
                180,
                f"the pod {pod.name} to go",
            )

    remove_pod = delete

    def clear(self) -> Self:
        """Delete every pod, and wait until the kubelet has removed their cgroups."""
        self.guest.run(f"rm -f {STATIC_PODS}/*")
        if len(self._pod_cgroups()) > MOST_PODS_DELETED:
            self.guest.run("systemctl stop kubelet")  # The next RealNode starts over.
            return self
        self._delete_all_pods()
        wait_until(lambda: not self._pod_cgroups(), 600, "the kubelet to remove every pod")
        self._delete_all_pods()  # a mirror pod may have come back meanwhile
        self._remove_workload_files()
        return self
