"""What a 1.37 kubelet writes for simple pods, worked out apart from the code under test."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .manifests import PodSpec, Resources, size

Values = dict[str, int | str]
PAGE = 4096
UNSET: Values = {"memory.min": 0, "memory.low": 0, "memory.high": "max", "memory.max": "max"}


@dataclass(frozen=True)
class Rules:
    version: str
    config: Mapping[str, Any]
    capacity: int

    @property
    def minor(self) -> int:
        return int(self.version.split(".")[1])

    @property
    def gate(self) -> bool:
        return bool(self.config.get("featureGates", {}).get("MemoryQoS", self.minor >= 37))

    @property
    def tiered(self) -> bool:
        policy = self.config.get("memoryReservationPolicy")
        return self.minor >= 37 and policy == "TieredReservation"

    @property
    def allocatable(self) -> int:
        reserved = (self.config.get(key, {}) for key in ("kubeReserved", "systemReserved"))
        return self.capacity - sum(size(amounts.get("memory")) for amounts in reserved)

    def _protection(self, qos: str, request: int) -> Values:
        if self.gate and self.minor < 37:
            raise ValueError(f"Lay out {self.version} with Memory QoS on by using add_vector.")
        file = "memory.min" if qos == "Guaranteed" else "memory.low"
        return {file: request} if self.tiered and request else {}

    def sums(self, pods: Iterable[PodSpec]) -> tuple[Values, Values]:
        """The protection of kubepods, and of the Burstable class."""
        totals = {"Guaranteed": 0, "Burstable": 0, "BestEffort": 0}
        for pod in pods if self.tiered else ():
            totals[pod.qos_class] += sum(c.request_bytes for c in pod.members.values())
        low: Values = {"memory.low": totals["Burstable"]}
        return low | {"memory.min": sum(totals.values())}, low

    def pod(self, pod: PodSpec) -> Values:
        limits = [c.limit_bytes for c in pod.members.values()]
        request = sum(c.request_bytes for c in pod.members.values())
        ceiling: Values = {"memory.max": sum(limits)} if all(limits) else {}
        return self._protection(pod.qos_class, request) | ceiling

    def container(self, qos: str, container: Resources) -> Values:
        request, limit = container.request_bytes, container.limit_bytes
        values = self._protection(qos, request) | ({"memory.max": limit} if limit else {})
        factor = self.config.get("memoryThrottlingFactor")
        if self.gate and factor and (request != limit or not request):
            high = int(request + ((limit or self.allocatable) - request) * factor) // PAGE * PAGE
            values |= {"memory.high": high} if high > request else {}
        if container.memory_high is not None:
            high = container.memory_high
            values["memory.high"] = high if high == "max" else size(high)
        group = self.minor >= 28 and not self.config.get("singleProcessOOMKill")
        burstable = min(max(1000 - 1000 * request // self.capacity, 3), 999)
        values |= {
            "memory.swap.max": 0,
            "memory.oom.group": int(group if container.oom_group is None else container.oom_group),
            "oom_score_adj": {"Guaranteed": -997, "BestEffort": 1000}.get(qos, burstable),
        }
        return values | dict(container.files or {})
