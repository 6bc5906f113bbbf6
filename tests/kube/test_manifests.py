import json

import pytest

from memqos.documents import Source
from memqos.errors import MemqosError
from memqos.kube.manifests import parse_manifests, read_sources
from memqos.kube.settings import resolve_settings

MI = 1 << 20
TEMPLATE = {"spec": {"containers": [{"name": "app"}]}}


def parse(*documents, minor=37):
    text = "\n---\n".join(each if isinstance(each, str) else json.dumps(each) for each in documents)
    return parse_manifests([Source(text.encode(), "f.yaml")], resolve_settings({}, (1, minor)))


def workload(kind, api="apps/v1", metadata=None, **spec):
    metadata = {"name": "x", **(metadata or {})}
    spec = {"template": TEMPLATE, **spec}
    return {"apiVersion": api, "kind": kind, "metadata": metadata, "spec": spec}


def with_resources(text):
    return f"kind: Pod\nspec:\n  containers:\n  - name: app\n    resources:\n      {text}"


@pytest.mark.parametrize(
    ("document", "replicas"),
    [
        (workload("Deployment"), 1),
        (workload("Deployment", replicas=0), 0),
        (workload("Deployment", "extensions/v1beta1", replicas=3), 3),
        (workload("ReplicationController", "v1", replicas=2), 2),
        (workload("ReplicaSet", replicas=2.0), 2),
        (workload("DaemonSet", replicas=9), 1),
        (workload("Job", "batch/v1", parallelism=5, completions=2), 2),
        (workload("CronJob", "batch/v1beta1", jobTemplate=workload("Job", parallelism=4)), 4),
        ({"kind": "List", "items": [workload("StatefulSet", replicas=2)]}, 2),
        ({"kind": "PodList", "items": [TEMPLATE]}, 1),
        ([TEMPLATE], 1),
    ],
)
def test_replicas(document, replicas):
    assert [each.replicas for each in parse(document).workloads] == [replicas]


def test_what_an_included_owner_made_is_not_counted_again():
    def owned_by(kind):
        return {"ownerReferences": [{"kind": kind, "name": "x"}]}

    result = parse(
        {"kind": "Pod", "metadata": owned_by("ReplicaSet"), **TEMPLATE},
        workload("ReplicaSet", metadata=owned_by("Deployment")),
        workload("Deployment"),
    )
    assert [each.kind for each in result.workloads] == ["Deployment"]


def test_a_foreign_workload_is_skipped_aloud():
    result = parse(workload("Job", "batch.example.com/v1"), {"kind": "Service"})
    assert (result.workloads, result.skipped) == ([], {"Job": 1, "Service": 1})
    assert result.warnings == ['f.yaml, line 1: The pods of this "Job" are not counted.']


def test_policy_objects_beside_the_pod_apply():
    result = parse(
        {"spec": {"priorityClassName": "high", "runtimeClassName": "vm", **TEMPLATE["spec"]}},
        "{kind: PriorityClass, metadata: {name: high}, value: 7}",
        "{kind: RuntimeClass, metadata: {name: vm}, overhead: {podFixed: {memory: 8Mi}}}",
        "{kind: LimitRange, spec: {limits: [{type: Container, max: {memory: 64Mi}, "
        "defaultRequest: {memory: 16Mi}}]}}",
    )
    pod = result.workloads[0].pod
    assert (pod.priority, pod.memory_request, pod.memory_limit) == (7, 24 * MI, 72 * MI)


@pytest.mark.parametrize(
    ("minor", "block", "own", "request_mib", "limit_mib"),
    [
        (34, {"limits": {"memory": "64Mi"}}, {}, 64, 64),
        (34, {"limits": {"memory": "64Mi"}}, {"limits": {"memory": "8Mi"}}, 8, 64),
        (34, {"requests": {"memory": "4Mi"}}, {"requests": {"memory": "4Mi"}}, 4, 0),
        (36, {"requests": {"memory": "16Mi"}}, {"limits": {"memory": "8Mi"}}, 16, 0),
        (37, {"requests": {"memory": "16Mi"}}, {"limits": {"memory": "8Mi"}}, 16, 16),
    ],
)
def test_pod_level_defaults(minor, block, own, request_mib, limit_mib):
    spec = {"resources": block, "containers": [{"name": "app", "resources": own}]}
    level = parse({"spec": spec}, minor=minor).workloads[0].pod.pod_level
    assert (level.memory_request, level.memory_limit) == (request_mib * MI, limit_mib * MI)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("limits: {memory: 400m}", "400m is only 0.4 bytes. Did you mean 400Mi?"),
        ("limits: {memory: 512}", "Did you mean 512Mi?"),
        ("limits: {cpu: 100M}", "Did you mean 100m?"),
        ("limits: {Memory: 1Gi}", "Write memory or cpu."),
        ("limit: {memory: 1Gi}", "Write requests or limits."),
    ],
)
def test_likely_slips(text, advice):
    (warning,) = parse(with_resources(text)).warnings
    assert warning.startswith("f.yaml, line 6: spec.containers[0].resources.limit")
    assert warning.endswith(advice)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (with_resources("limits: {memory: 1GB}"), r"line 6: spec.*limits.memory: .*Write 1Gi"),
        (with_resources("limits: {memory: -1}"), "negative"),
        (with_resources("- limits"), "resources: This must be a mapping"),
        (with_resources("{limits: {cpu: 1}, requests: {cpu: 2}}"), "above the limit"),
        ({"spec": {"containers": [{"name": "a"}, {"name": "a"}]}}, "Two containers"),
        (workload("Deployment", template=None), "needs a container"),
        (workload("Deployment", replicas="3"), "whole number"),
        (workload("Deployment", replicas=10**9), "more than 50,000 pods"),
        (workload("statefulset"), "Write StatefulSet"),
        ("just words", "not a Kubernetes object"),
        ("# nothing", "no Kubernetes object"),
    ],
)
def test_refusals(document, message):
    with pytest.raises(MemqosError, match=message):
        parse(document)


def test_a_directory_is_read_in_order(tmp_path):
    for name in ("b.YML", "a/c.json", ".git/d.yaml", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps({"name": name}))
    assert [each.documents[0]["name"] for each in read_sources(tmp_path)] == ["a/c.json", "b.YML"]
