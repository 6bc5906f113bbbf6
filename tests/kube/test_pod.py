import msgspec
import pytest

from memqos.errors import MemqosError
from memqos.kube.pod import Pod, parse_pod

MI = 1 << 20


def pod(*resources, status=None, **metadata):
    containers = [{"name": f"c{index}", "resources": each} for index, each in enumerate(resources)]
    return parse_pod({"metadata": metadata, "spec": {"containers": containers}, "status": status})


def memory(request, limit):
    return {"requests": {"memory": request}, "limits": {"memory": limit}}


FULL = {"limits": {"cpu": "1", "memory": "1Gi"}}


@pytest.mark.parametrize(
    ("resources", "qos_class"),
    [
        ([FULL], "Guaranteed"),
        ([FULL, {}], "Burstable"),
        ([{**FULL, "requests": {"memory": 0}}], "Burstable"),
        ([{**FULL, "requests": {"cpu": "1000m", "memory": "1024Mi"}}], "Guaranteed"),
        ([memory("0", "0")], "BestEffort"),
        ([{"limits": {"ephemeral-storage": "1Gi"}}], "BestEffort"),
    ],
)
def test_class(resources, qos_class):
    assert pod(*resources).qos_class == qos_class


def test_the_reported_class_wins():
    assert pod(FULL, status={"qosClass": "Burstable"}).qos_class == "Burstable"


def test_bytes_round_up_after_summing():
    result = pod(memory("400m", "1Mi"), memory("400m", "0"))
    assert [each.memory_request for each in result.containers] == [1, 1]
    assert (result.memory_request, result.memory_limit) == (1, 0)


def test_a_pending_resize_is_not_followed():
    status = {"containerStatuses": [{"name": "c0", "resources": memory("1Mi", "2Mi")}]}
    result = pod(memory("4Mi", "8Mi"), status=status, generation=2)
    assert (result.memory_request, result.memory_limit) == (MI, 2 * MI)
    assert result.desired_memory_request == 4 * MI
    assert (result.resizing, result.resized) == (True, True)


@pytest.mark.parametrize(("generation", "resized"), [(1, False), (2, True), (None, True)])
def test_a_settled_pod_is_not_resizing(generation, resized):
    status = {"containerStatuses": [{"name": "c0", "resources": memory("1Mi", "2Mi")}]}
    result = pod(memory("1Mi", "2Mi"), status=status, generation=generation)
    assert (result.resizing, result.resized) == (False, resized)


def test_a_limit_inherited_from_the_pod_is_not_the_containers_own():
    status = {"containerStatuses": [{"name": "c0", "resources": memory("1Mi", "1Gi")}]}
    result = pod({"requests": {"memory": "1Mi"}}, status=status)
    assert (result.containers[0].memory_limit, result.resizing) == (0, False)


def test_a_mirror_pod_carries_the_uid_of_its_cgroup():
    kept = {"kubernetes.io/config.mirror": "ab" * 16, "memqos.io/x": "1", "a.nri.io/pod": "2"}
    result = pod({}, uid="mirror", annotations={**kept, "other": "dropped"})
    assert (result.uid, result.api_uid, result.critical) == ("ab" * 16, "mirror", True)
    assert result.annotations == kept
    assert pod({}, uid="own", annotations={"kubernetes.io/config.hash": "abc"}).uid == "own"
    claim = {"kubernetes.io/config.hash": "ab" * 16, "kubernetes.io/config.source": "file"}
    assert pod({}, uid="own", annotations=claim).uid == "own"


def test_container_status_survives_a_snapshot():
    reported = {
        "name": "c0",
        "containerID": "cri-o://new",
        "restartCount": 3,
        "state": {"running": {"startedAt": "1970-01-01T00:01:00Z"}},
        "lastState": {"terminated": {"containerID": "cri-o://old"}},
    }
    result = pod({}, status={"containerStatuses": [reported]})
    (container,) = result.containers
    assert (container.ids, container.running, container.started_at) == (("new", "old"), True, 60)
    assert (result.runtime, container.restart_count) == ("cri-o", 3)
    assert msgspec.json.decode(msgspec.json.encode(result), type=Pod) == result


@pytest.mark.parametrize(("resource", "kept"), [("memory", True), ("ephemeral-storage", False)])
def test_only_memory_evictions_are_kept(resource, kept):
    message = f"The node was low on resource: {resource}."
    result = pod({}, status={"phase": "Failed", "reason": "Evicted", "message": message})
    assert (result.eviction_message, result.active) == (message if kept else "", False)


def test_something_else_is_refused():
    with pytest.raises(MemqosError, match="form of a v1 Pod"):
        parse_pod({"spec": {"containers": ["app"]}})
    with pytest.raises(MemqosError, match="form of a v1 Pod"):
        parse_pod({"spec": {"priority": float("inf")}})


@pytest.mark.parametrize(
    ("resources", "has_devices"),
    [
        ({"limits": {"memory": "1Gi", "hugepages-2Mi": "2Mi"}}, False),
        ({"limits": {"example.com/gpu": 1}}, True),
        ({"claims": [{"name": "gpu"}]}, True),
    ],
)
def test_devices_are_noticed(resources, has_devices):
    pod = parse_pod({"spec": {"containers": [{"name": "app", "resources": resources}]}})
    assert pod.containers[0].has_devices == has_devices
