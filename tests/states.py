"""Node states for the policy's tests, built from the reference vectors or from a few sizes."""

import hashlib
import itertools
import json
import uuid
from pathlib import Path

from msgspec import structs

from memqos.cgroups.layout import locate
from memqos.cgroups.tree import Cgroup
from memqos.kube.pod import parse_pod
from memqos.kube.settings import parse_version, resolve_settings
from memqos.node import Kubelet, NodeState, Write, tier_paths
from memqos.policy.promise import Machine, promise_node, promise_pod

MIB = 2**20
KUBEPODS = "/kubepods"
BURSTABLE = "/kubepods/burstable"
KUBELET_STARTED = 1_000_000
TIERED = {"memoryReservationPolicy": "TieredReservation"}
GATE_ON = {"featureGates": {"MemoryQoS": True}}
CASES = json.loads((Path(__file__).parent / "data/kubelet-vectors.json").read_text())["cases"]

_ids = itertools.count(100)


def kubelet(version, config):
    settings = resolve_settings(config, parse_version(version))
    return Kubelet(settings, version, config, KUBELET_STARTED)


def running(manifest, name, age=-100):
    """The pod with all its containers running, started `age` seconds before the kubelet."""
    uid = str(uuid.uuid5(uuid.NAMESPACE_DNS, name))
    metadata = manifest.get("metadata", {}) | {"name": name, "uid": uid}
    pod = parse_pod(manifest | {"metadata": metadata})
    containers = tuple(
        structs.replace(
            each,
            ids=(hashlib.sha256(f"{name}/{each.name}".encode()).hexdigest(),),
            running=each.kind != "init",
            started_at=KUBELET_STARTED - age,
        )
        for each in pod.containers
    )
    return structs.replace(pod, containers=containers, started_at=KUBELET_STARTED - age)


def sized(name, request=0, limit=0, age=-100, **metadata):
    """A pod of one container, `app`. Sizes are in MiB."""
    cpu = {"cpu": "1"} if request == limit > 0 else {}
    sizes = {"requests": request, "limits": limit}
    resources = {key: cpu | {"memory": f"{size}Mi"} for key, size in sizes.items() if size}
    spec = {"containers": [{"name": "app", "resources": resources}]}
    return running({"metadata": metadata, "spec": spec}, name, age)


def pod_path(pod):
    tier = "" if pod.qos_class == "Guaranteed" else f"/{pod.qos_class.lower()}"
    return f"{KUBEPODS}{tier}/pod{pod.uid}"


def container_path(pod, index=0):
    return f"{pod_path(pod)}/{pod.containers[index].ids[0]}"


def put(state, path, values):
    files = {file: value for file, value in values.items() if file != "oom_score_adj"}
    known = state.cgroups.get(path)
    state.cgroups[path] = Cgroup(
        known.id if known else next(_ids),
        path,
        locate(path, state.kubepods),
        (known.values if known else {}) | files,
    )


def tamper(state, path, file, value, process="meddler"):
    write = Write(state.taken_at, 42, process, state.cgroups[path].values[file], value)
    state.writes.setdefault(path, {})[file] = write
    put(state, path, {file: value})


def _lay_out(state, sums, pods):
    for level, path in tier_paths(KUBEPODS).items():
        put(state, path, sums[level])
    for pod, own, containers in pods:
        put(state, pod_path(pod), own)
        for index, container in enumerate(pod.containers):
            if container.running:
                put(state, container_path(pod, index), containers[container.name])
                score = containers[container.name]["oom_score_adj"]
                state.score_adjs[container_path(pod, index)] = (score,)
    return state


def _empty(version, config, machine, pods):
    return NodeState(
        taken_at=KUBELET_STARTED + 1000,
        kubelet=kubelet(version, config),
        machine=machine,
        kubepods=KUBEPODS,
        pods=list(pods),
    )


def from_vector(case):
    """The values are the vector's own. Its other pods have not started."""
    machine = Machine(
        case["node_capacity_bytes"], case["page_size"], case.get("node_swap_bytes", 0)
    )
    pod = running(case["pod"], "pod")
    others = [
        parse_pod(each | {"metadata": {"uid": "other"}}) for each in case.get("other_pods", [])
    ]
    state = _empty(case["kubelet_version"], case["config"], machine, [pod, *others])
    expected = case["expected"]
    return _lay_out(state, expected, [(pod, expected["pod"], expected["containers"])])


def node(*pods, version="1.37", config=TIERED, capacity=4096):
    """As that kubelet would have left it. Replace `kubelet` afterwards for a restart."""
    state = _empty(version, config, Machine(capacity * MIB), pods)
    arguments = state.kubelet.settings, state.machine
    promises = [promise_pod(pod, *arguments) for pod in pods]
    laid = [(pod, each.pod, each.containers) for pod, each in zip(pods, promises, strict=True)]
    return _lay_out(state, structs.asdict(promise_node(pods, *arguments)), laid)
