"""What the API server does to a new pod's resources and priority: checks, then defaults."""

import re
from dataclasses import dataclass, field
from typing import Any

from memqos.kube.fields import Field
from memqos.kube.pod import (
    CONTAINER_LISTS,
    CRITICAL_PRIORITY,
    ContainerKind,
    Pod,
    aggregate,
    container_kind,
    parse_pod,
)
from memqos.kube.settings import KubeletSettings
from memqos.policy.versions import format_version
from memqos.units import quoted

MAX_WARNINGS = 100

_Amounts = dict[str, int]  # In thousandths, by resource name.
_RESOURCES = ("memory", "cpu")
_OTHER_RESOURCE = re.compile(r"ephemeral-storage|hugepages-.+|.+/.+")
_SYSTEM_PRIORITIES = {
    "system-cluster-critical": CRITICAL_PRIORITY,
    "system-node-critical": CRITICAL_PRIORITY + 1000,
}
_SMALLEST_LIKELY_BYTES = 100_000
_LARGEST_LIKELY_CORES = 1000


@dataclass
class _Block:
    requests: _Amounts = field(default_factory=dict)
    limits: _Amounts = field(default_factory=dict)

    def as_manifest(self) -> dict[str, Any]:
        return {"requests": _quantities(self.requests), "limits": _quantities(self.limits)}


def _quantities(amounts: _Amounts) -> dict[str, str]:
    return {name: f"{amount}m" for name, amount in amounts.items()}


class Admission:
    """Turns manifests into pods, with the help of the policy objects found beside them."""

    def __init__(self, settings: KubeletSettings) -> None:
        self.warnings: list[str] = []
        self._settings = settings
        self._priorities = dict(_SYSTEM_PRIORITIES)
        self._overheads: dict[str, _Amounts] = {}
        self._defaults: dict[str, _Block] = {}

    def learn(self, kind: str, obj: Field) -> bool:
        """Take in a PriorityClass, RuntimeClass or LimitRange. False for any other kind."""
        if kind == "PriorityClass":
            self._priorities[obj["metadata"]["name"].text()] = obj["value"].integer(0)
            if obj["globalDefault"].value is True:
                self._priorities[""] = obj["value"].integer(0)
        elif kind == "RuntimeClass":
            overhead = self._amounts(obj["overhead"]["podFixed"])
            self._overheads[obj["metadata"]["name"].text()] = overhead
        elif kind == "LimitRange":
            namespace = obj["metadata"]["namespace"].text() or "default"
            for entry in obj["spec"]["limits"].entries():
                if entry["type"].text() == "Container":
                    limits = self._amounts(entry["max"]) | self._amounts(entry["default"])
                    requests = self._amounts(entry["min"]) | limits
                    requests |= self._amounts(entry["defaultRequest"])
                    self._defaults[namespace] = _Block(requests, limits)
        else:
            return False
        return True

    def warn(self, where: Field, sentence: str) -> None:
        if len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(where.describe(sentence))
        elif len(self.warnings) == MAX_WARNINGS:
            self.warnings.append("Further warnings about the manifests are left out.")

    def admit(self, template: Field, namespace: str, name: str) -> Pod:
        spec = template["spec"]
        # A pod exported from a cluster has had its defaults.
        is_new = template["metadata"]["uid"].value is None
        defaults = self._defaults.get(namespace, _Block()) if is_new else _Block()
        admitted = dict(spec.mapping())
        blocks: list[tuple[ContainerKind, _Block]] = []
        names: set[str] = set()
        for key in CONTAINER_LISTS:
            admitted[key] = []
            for entry in spec[key].entries():
                self._check_name(entry["name"], names)
                kind = container_kind(key, entry.mapping())
                block = self._block(entry["resources"])
                if kind != "ephemeral":
                    block.requests = defaults.requests | block.limits | block.requests
                    block.limits = defaults.limits | block.limits
                    self._check_order(entry["resources"], block)
                    blocks.append((kind, block))
                if kind == "sidecar" and not self._settings.sidecars:
                    self._unsupported(entry["restartPolicy"], "SidecarContainers")
                admitted[key].append({**entry.mapping(), "resources": block.as_manifest()})
        if not admitted["containers"]:
            raise spec["containers"].error("A pod needs a container.", "Check the indentation.")
        if spec["resources"].value is not None:
            admitted["resources"] = self._pod_level(spec["resources"], blocks, is_new)

        overhead = self._overheads.get(spec["runtimeClassName"].text(), {})
        admitted["overhead"] = _quantities(self._amounts(spec["overhead"]) or overhead)
        priority = self._priorities.get(spec["priorityClassName"].text(), 0)
        admitted["priority"] = spec["priority"].integer(priority)
        for key in ("labels", "annotations"):
            template["metadata"][key].mapping()
        metadata = {**template["metadata"].mapping(), "namespace": namespace, "name": name}
        status = template["status"].mapping()
        return parse_pod({"metadata": metadata, "spec": admitted, "status": status})

    def _pod_level(
        self, given: Field, containers: list[tuple[ContainerKind, _Block]], is_new: bool
    ) -> dict[str, Any]:
        """Defaults as in KEP-2837: requests from the containers, or else from the limit."""
        block = self._block(given)
        if not self._settings.pod_level_resources:
            self._unsupported(given, "PodLevelResources")
        elif block == _Block() and not self._settings.ignores_empty_pod_level:
            self.warn(given, "Before 1.37 an empty block makes the pod BestEffort. Remove it.")
        fixed = self._settings.defaults_pod_level_limits
        defaulted = is_new and bool(block.limits or (fixed and block.requests))
        for name in _RESOURCES:
            requested = aggregate((kind, each.requests.get(name, 0)) for kind, each in containers)
            if defaulted and any(name in each.requests for _, each in containers):
                block.requests.setdefault(name, requested)
            if defaulted and name in block.limits:
                block.requests.setdefault(name, block.limits[name])
            if defaulted and fixed and all(name in each.limits for _, each in containers):
                limit = aggregate((kind, each.limits[name]) for kind, each in containers)
                block.limits.setdefault(name, max(limit, block.requests[name]))
            if block.requests.get(name, requested) < requested:
                self.warn(
                    given["requests"][name],
                    "The containers request more than this, so the API server refuses the pod.",
                )
        self._check_order(given, block)
        return block.as_manifest()

    def _unsupported(self, where: Field, gate: str) -> None:
        version = format_version(self._settings.version)
        self.warn(where, f"This is ignored: {gate} is not on in this kubelet {version}.")

    def _block(self, given: Field) -> _Block:
        for key in given.mapping():
            if key not in ("requests", "limits", "claims"):
                self.warn(given[key], "This is ignored. Write requests or limits.")
        return _Block(self._amounts(given["requests"]), self._amounts(given["limits"]))

    def _amounts(self, given: Field) -> _Amounts:
        amounts = {}
        for name in given.mapping():
            quantity = given[name]
            amount = quantity.thousandths()
            if name in _RESOURCES:
                amounts[name] = amount
                self._flag_slip(quantity, name, amount)
            elif not _OTHER_RESOURCE.fullmatch(name):
                self.warn(quantity, "There is no such resource. Write memory or cpu.")
        return amounts

    def _flag_slip(self, quantity: Field, name: str, amount: int) -> None:
        text = str(quantity.value).strip()
        if name == "cpu":
            if amount >= _LARGEST_LIKELY_CORES * 1000:
                number = text.rstrip("kKMGi")
                self.warn(quantity, f"{text} is {amount // 1000:,} cores. Did you mean {number}m?")
        elif 0 < amount < _SMALLEST_LIKELY_BYTES * 1000:
            number = text.rstrip("numkKi")
            self.warn(quantity, f"{text} is only {amount / 1000:g} bytes. Did you mean {number}Mi?")

    @staticmethod
    def _check_name(name: Field, seen: set[str]) -> None:
        if not name.text():
            raise name.error("The container has no name.", "Give it one.")
        if name.value in seen:
            raise name.error(f"Two containers are named {quoted(name.value)}.", "Rename one.")
        seen.add(name.value)

    @staticmethod
    def _check_order(given: Field, block: _Block) -> None:
        for name, limit in block.limits.items():
            # The kubelet takes a limit of 0 for none.
            if 0 < limit < block.requests.get(name, 0):
                written = given["limits"][name].value
                raise given["requests"][name].error(
                    f"The request is above the limit of {quoted(written)}."
                    if written is not None
                    else "The request is above the limit that a LimitRange gives it.",
                    "The API server refuses that. Lower the request, or raise the limit.",
                )
