"""Pod manifests from a few arguments."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

MIB = 1 << 20
NODE_NAME = "node"
IMAGE = "localhost/busybox:test"
Manifest = dict[str, Any]


@dataclass(frozen=True)
class Resources:
    """One container. Sizes are bytes, or text such as "64Mi". The request defaults to the limit.

    `command` is the main process's script; without one the container idles.
    `memory_high`, `oom_group` and `files` replace what a quick node would write.
    """

    request: int | str | None = None
    limit: int | str | None = None
    command: str | None = None
    memory_high: int | str | None = None
    oom_group: bool | None = None
    files: Mapping[str, int | str] | None = None

    @property
    def request_bytes(self) -> int:
        return size(self.limit if self.request is None else self.request)

    @property
    def limit_bytes(self) -> int:
        return size(self.limit)

    def requirements(self, guaranteed: bool) -> Manifest:
        cpu = {"cpu": "10m"} if guaranteed else {}
        amounts = {"requests": self.request_bytes, "limits": self.limit_bytes}
        return {key: cpu | {"memory": quantity(n)} for key, n in amounts.items() if n}


def size(amount: int | str | None) -> int:
    for power, suffix in enumerate(("Ki", "Mi", "Gi"), 1):
        if str(amount).endswith(suffix):
            return int(str(amount).removesuffix(suffix)) * 1024**power
    return int(amount or 0)


def quantity(count: int) -> str:
    return str(count) if count % MIB else f"{count // MIB}Mi"


@dataclass(frozen=True)
class PodSpec:
    """The arguments of `add_pod`.

    The class follows from the memory sizes. A Guaranteed pod is given the CPU request and limit
    that the class needs, unless `qos` is "Burstable". `spec` is merged into the manifest's.
    """

    name: str
    containers: Mapping[str, Resources] | None = None
    qos: str | None = None
    namespace: str | None = None
    annotations: Mapping[str, str] | None = None
    labels: Mapping[str, str] | None = None
    spec: Mapping[str, Any] | None = None

    @property
    def members(self) -> Mapping[str, Resources]:
        return self.containers or {"app": Resources()}

    @property
    def qos_class(self) -> str:
        sizes = [(c.request_bytes, c.limit_bytes) for c in self.members.values()]
        possible = ["Burstable"] if any(map(any, sizes)) else ["BestEffort"]
        if all(request == limit > 0 for request, limit in sizes):
            possible.insert(0, "Guaranteed")
        if self.qos not in (None, *possible):
            raise ValueError(f"With these sizes, {self.name} cannot be {self.qos}.")
        return self.qos or possible[0]

    def manifest(self, default_namespace: str) -> Manifest:
        guaranteed = self.qos_class == "Guaranteed"
        containers = [
            {"name": name, "image": IMAGE, "resources": container.requirements(guaranteed)}
            | ({"command": ["sh", "-c", container.command]} if container.command else {})
            for name, container in self.members.items()
        ]
        maps = {"annotations": self.annotations, "labels": self.labels}
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": self.name, "namespace": self.namespace or default_namespace}
            | {key: dict(value) for key, value in maps.items() if value},
            "spec": {"nodeName": NODE_NAME, "restartPolicy": "Always", "containers": containers}
            | dict(self.spec or {}),
        }
