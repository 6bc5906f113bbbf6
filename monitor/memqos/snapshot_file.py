"""A snapshot as a file that can be passed on: what is left out of it, and how it is read back."""

import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, structs

from memqos.documents import MAX_BYTES, MAX_DEPTH
from memqos.errors import MemqosError
from memqos.kube.pod import Pod
from memqos.policy.intent import ANNOTATION, is_overridden
from memqos.policy.versions import NEWEST_KNOWN, rules_for
from memqos.snapshot import FORMAT, Snapshot
from memqos.units import format_bytes, printable

# Listed by name, so that nothing new gets into a file unless it is added here.
KUBELET_FIELDS = frozenset(
    {
        *("cgroupDriver", "cgroupRoot", "cgroupsPerQOS", "enforceNodeAllocatable", "evictionHard"),
        *("failSwapOn", "featureGates", "kubeReserved", "kubeReservedCgroup", "memorySwap"),
        *("memoryReservationPolicy", "memoryThrottlingFactor", "mergeDefaultEvictionSettings"),
        *("qosReserved", "reservedSystemCPUs", "singleProcessOOMKill", "systemReserved"),
        "systemReservedCgroup",
    }
)
_LAST_TIME = 2**37  # A date can be printed up to the year 9999.
_AGAIN = "Take it again with `memqos snapshot`, and copy the file unchanged."


class _Header(Struct):
    memqos: str = ""
    format: int = 0


def encode_snapshot(snapshot: Snapshot) -> bytes:
    data = msgspec.json.encode(_redacted(snapshot)) + b"\n"
    if len(data) > MAX_BYTES:
        raise MemqosError(f"This node's snapshot would be larger than {format_bytes(MAX_BYTES)}.")
    return data


def save_snapshot(data: bytes, path: Path) -> None:
    """Only its owner can read the file, and it is never seen half written."""
    try:
        if path.exists() and not path.is_file():
            raise MemqosError(f"{path} is not a file.", "Name a file, or - for standard output.")
        with tempfile.TemporaryDirectory(prefix=".memqos-", dir=path.parent) as folder:
            staged = Path(folder, "snapshot")
            staged.touch(0o600)
            with staged.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            staged.replace(path)
    except OSError as error:
        raise MemqosError(
            f"Cannot write {path}: {error.strerror}.", "Name a file in another folder."
        ) from error


def decode_snapshot(data: bytes, source: str) -> Snapshot:
    source = printable(source)
    if len(data) > MAX_BYTES:
        raise MemqosError(
            f"{source} is larger than {format_bytes(MAX_BYTES)}, which no snapshot is.", _AGAIN
        )
    try:
        text = data.decode(json.detect_encoding(data))
        header = _Header()
        if text.lstrip().startswith("{"):
            header = msgspec.json.decode(text, type=_Header)
        if header.memqos != "snapshot" or header.format < 1:
            raise MemqosError(f"{source} is not a memqos snapshot.", _AGAIN)
        if header.format > FORMAT:
            raise MemqosError(
                f"{source} has format {header.format}, and this memqos reads up to {FORMAT}.",
                "Upgrade memqos.",
            )
        snapshot = msgspec.json.decode(text, type=Snapshot)
        free_form = [snapshot.state.kubelet.config, *(each.details for each in snapshot.incidents)]
        if any(_is_deeper(each, MAX_DEPTH) for each in free_form):
            raise RecursionError
        if flaw := next(_flaws(snapshot), None):
            raise ValueError(flaw)
    except RecursionError:
        raise MemqosError(
            f"{source} is nested more than {MAX_DEPTH} levels deep.", _AGAIN
        ) from None
    except (msgspec.DecodeError, ValueError) as error:
        raise MemqosError(f"{source} is damaged: {printable(str(error)[:200])}.", _AGAIN) from None
    return snapshot


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _flaws(snapshot: Snapshot) -> Iterator[str]:
    """What has the right type, but no node could have said."""
    state, daemon = snapshot.state, snapshot.daemon
    if not 0 < state.machine.page_size <= state.machine.capacity < 2**63:
        yield "the machine's size is impossible"
    times = [state.taken_at, *(each.time for each in snapshot.incidents)]
    if not all(0 <= each < _LAST_TIME for each in (*times, daemon.started_at if daemon else 0)):
        yield "a time is out of range"
    if not 0 <= (state.kubelet.settings.throttling_factor or 0) <= 1:
        yield "the throttling factor is out of range"
    sizes = [each.memory_request for pod in state.pods for each in pod.containers if each.running]
    for activity in daemon.activity if daemon else ():
        sizes += activity.recent_reclaim.values()
    if not all(0 <= size < 2**62 for size in sizes):
        yield "a size is out of range"
    if any(path != cgroup.path or path[:1] != "/" for path, cgroup in state.cgroups.items()):
        yield "a cgroup's path is wrong"
    tables = [
        *(cgroup.values for cgroup in state.cgroups.values()),
        *state.unit_values.values(),
        *state.corrected.values(),
    ]
    values = [value for table in tables for value in table.values()]
    values += [
        v for own in state.writes.values() for w in own.values() for v in (w.before, w.after)
    ]
    values += [value for usage in state.usage.values() for value in structs.astuple(usage)]
    if not all(v == "max" or (isinstance(v, int) and 0 <= v < 2**64) for v in values):
        yield 'a cgroup has a value that is neither a size nor "max"'


def _redacted(snapshot: Snapshot) -> Snapshot:
    """A Pod never holds commands, environment or volumes. This cuts what is left to need."""
    state, daemon = snapshot.state, snapshot.daemon
    selected = {(rule.namespace, key) for rule in snapshot.choices.tiers for key in rule.labels}

    def cut(pod: Pod) -> Pod:
        labels = {key: text for key, text in pod.labels.items() if (pod.namespace, key) in selected}
        annotations = {
            key: text if key == ANNOTATION else ""
            for key, text in pod.annotations.items()
            if key == ANNOTATION or _overrides_memory(pod, key)
        }
        return structs.replace(pod, labels=labels, annotations=annotations)

    kubelet = structs.replace(state.kubelet, config=_memory_fields(state.kubelet.config))
    return structs.replace(
        snapshot,
        state=structs.replace(state, kubelet=kubelet, pods=[cut(pod) for pod in state.pods]),
        daemon=daemon and structs.replace(daemon, gone_pods=tuple(map(cut, daemon.gone_pods))),
    )


def _overrides_memory(pod: Pod, annotation: str) -> bool:
    alone = structs.replace(pod, annotations={annotation: ""})
    return any(is_overridden(alone, container.name) for container in pod.containers)


def _memory_fields(config: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in config.items() if key in KUBELET_FIELDS}
    gates = {*rules_for(NEWEST_KNOWN).gates, "AllAlpha", "AllBeta"}
    for key, value in kept.items():
        if isinstance(value, dict) and key != "memorySwap":
            wanted = gates if key == "featureGates" else {"memory", "memory.available"}
            kept[key] = {name: each for name, each in value.items() if name in wanted}
    return kept
