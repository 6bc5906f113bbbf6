"""A quick node's pods: their handles, and the status that a kubelet would report."""

import secrets
import shlex
import uuid
from typing import TYPE_CHECKING

from . import workloads
from .cgroups import Cgroup, Container, Pod, container_path, kubepods_path
from .manifests import IMAGE, NODE_NAME, Manifest, PodSpec
from .quick_values import Values

if TYPE_CHECKING:
    from .quick_node import QuickNode

PAUSE = "/usr/local/bin/pause"
# A cgroup to make: its path, its values, and its process if it has one.
Entry = tuple[str, Values, str | None]
STATUS_LISTS = {
    "initContainers": "initContainerStatuses",
    "containers": "containerStatuses",
    "ephemeralContainers": "ephemeralContainerStatuses",
}
CONDITIONS = (
    "PodScheduled",
    "PodReadyToStartContainers",
    "Initialized",
    "ContainersReady",
    "Ready",
)


def admitted(manifest: Manifest, now: str) -> Manifest:
    """Add what the API server adds to a pod that is bound to the node."""
    metadata = {"uid": str(uuid.uuid4()), "generation": 1, "creationTimestamp": now}
    return manifest | {
        "metadata": metadata | manifest["metadata"],
        "spec": {"nodeName": NODE_NAME} | manifest["spec"],
        "status": {"phase": "Pending"} | manifest.get("status", {}),
    }


class QuickContainer(Container):
    """`pid` is its main process. `status` is its part of the pod's manifest."""

    pod: "QuickPod"

    def __init__(self, pod: "QuickPod", spec: Manifest, values: Values, now: str) -> None:
        super().__init__(pod, spec["name"], "", "", int(values["oom_score_adj"]))
        self.values, self.pid = values, 0
        self.command = shlex.join(spec["command"]) if "command" in spec else workloads.IDLE
        self.status: Manifest = {"name": self.name, "image": IMAGE, "imageID": IMAGE}
        self.status |= {"resources": spec.get("resources", {}), "lastState": {}, "restartCount": 0}
        self._begin(now)

    def _begin(self, now: str) -> None:
        self.id = secrets.token_hex(32)
        self.cgroup = container_path(self.pod.cgroup, self.id)
        self.status |= {"containerID": f"containerd://{self.id}", "ready": True, "started": True}
        self.status["state"] = {"running": {"startedAt": now}}

    def entry(self) -> Entry:
        policy = self.pod.node.oom_policy and self.values.get("memory.oom.group")
        return self.cgroup, self.values | ({"OOMPolicy": "kill"} if policy else {}), self.command

    def terminate(self, reason: str = "Error", exit_code: int = 137, announce: bool = True) -> None:
        """Remove the container's cgroup, and report how it ended."""
        self.pod.node.remove_cgroups([self.cgroup])
        if running := self.status["state"].get("running"):
            ended = {"reason": reason, "exitCode": exit_code, "finishedAt": self.pod.node.now()}
            ended |= running | {"containerID": self.status["containerID"]}
            self.status |= {"state": {"terminated": ended}, "ready": False, "started": False}
        if announce:
            self.pod.node.publish()

    def restart(
        self,
        command: str | None = None,
        reason: str = "Error",
        exit_code: int = 137,
        announce: bool = True,
    ) -> None:
        """Replace the container with one of a new id and cgroup, and the same `values`."""
        self.terminate(reason, exit_code, announce=False)
        self.status["lastState"] = self.status["state"]
        self.status["restartCount"] += 1
        self.command = shlex.join(["sh", "-c", command]) if command else self.command
        self._begin(self.pod.node.now())
        self.pod.node.launch([self.entry()], [self], announce)


class QuickPod(Pod):
    """Every container that has values is running. `spec` is None for a pod from a vector."""

    containers: dict[str, QuickContainer]  # type: ignore[assignment]

    def __init__(
        self,
        node: "QuickNode",
        manifest: Manifest,
        qos: str,
        values: Values,
        containers: dict[str, Values],
        now: str,
    ) -> None:
        manifest = admitted(manifest, now)
        status = manifest["status"]
        status |= {"phase": "Running", "qosClass": qos, "startTime": now, "observedGeneration": 1}
        status["conditions"] = [
            {"type": kind, "status": "True", "lastTransitionTime": now} for kind in CONDITIONS
        ]
        path = kubepods_path(node.driver, qos, manifest["metadata"]["uid"])
        super().__init__(node.guest, path, manifest)
        self.node, self.values, self.announced = node, values, False
        self.spec: PodSpec | None = None
        self.sandbox = Cgroup(node.guest, container_path(path, secrets.token_hex(32)), -998)
        for spec_list, status_list in STATUS_LISTS.items():
            for spec in manifest["spec"].get(spec_list, []):
                if spec["name"] in containers:
                    container = QuickContainer(self, spec, containers[spec["name"]], now)
                    self.containers[container.name] = container
                    status.setdefault(status_list, []).append(container.status)

    def __getitem__(self, name: str) -> QuickContainer:
        return self.containers[name]

    def entries(self) -> list[Entry]:
        sandbox: Entry = (self.sandbox.cgroup, {"oom_score_adj": -998}, PAUSE)
        containers = (container.entry() for container in self.containers.values())
        return [(self.cgroup, self.values, None), sandbox, *containers]

    def announce(self) -> None:
        """List a pod that was added with announce=False."""
        self.announced = True
        self.node.publish()
