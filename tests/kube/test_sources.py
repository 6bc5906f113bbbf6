import json

import pytest
import yaml

from fake_api import fake_api, pod_object, wait_until, write_kubeconfig
from memqos.errors import MemqosError
from memqos.kube.api import ApiClient, ApiError
from memqos.kube.sources import ApiPods, FilePods


@pytest.fixture
def server():
    with fake_api() as server:
        server.pods = [pod_object("a")]
        yield server


@pytest.fixture
def follow(server, tmp_path):
    started = []

    def follow(source=None, silence=60):
        kubeconfig = write_kubeconfig(tmp_path / "config", server.url)
        source = source or ApiPods(ApiClient(kubeconfig, "n1"), silence, backoff=(0.01, 0.02))
        source.changes = []
        source.start(lambda: source.changes.append(sorted(source.pods())))
        started.append(source)
        return source

    yield follow
    for source in started:
        source.stop()
        wait_until(lambda source=source: not source._thread.is_alive())


def test_only_real_changes_are_passed_on(server, follow):
    source = follow()
    wait_until(lambda: source.synced)
    before = source.pods()["uid-a"]
    server.send("MODIFIED", pod_object("a", version="2", annotations={"note": "a\x85b\u2028"}))
    server.send("ADDED", pod_object("b"))
    server.send("DELETED", pod_object("b", "1Mi"))
    wait_until(lambda: len(source.changes) == 3)
    assert source.changes == [["uid-a"], ["uid-a", "uid-b"], ["uid-a"]]
    assert source.pods()["uid-a"] is before
    assert [(pod.name, pod.memory_request) for pod in source.take_deleted()] == [("b", 1 << 20)]
    assert (source.take_deleted(), source.stale_for(), len(server.watches())) == ([], 0, 1)


@pytest.mark.parametrize("status", [401, 429, 503])
def test_an_outage_keeps_the_pods_and_resumes_from_the_bookmark(server, follow, status):
    source = follow()
    wait_until(server.watches)
    server.send("BOOKMARK", {"metadata": {"resourceVersion": "9"}})
    server.answer = lambda request: len(server.watches()) > 1 and (status, {})
    server.end_watch()
    wait_until(lambda: str(status) in source.problem)
    assert source.stale_for() > 0
    assert list(source.pods()) == ["uid-a"]
    server.answer = lambda request: None
    wait_until(lambda: source.stale_for() == 0)
    assert server.watches()[-1].query["resourceVersion"] == "9"


def test_a_server_that_is_down_at_the_start(server, follow):
    server.answer = lambda request: (200, "a proxy's page")
    source = follow()
    wait_until(lambda: source.problem)
    assert not source.synced
    server.answer = lambda request: None
    wait_until(lambda: source.changes == [["uid-a"]])


def test_an_expired_watch_lists_again(server, follow):
    server.pods = [pod_object("a"), pod_object("kept")]
    source = follow()
    wait_until(server.watches)
    kept = source.pods()["uid-kept"]
    server.pods = [pod_object("b"), pod_object("kept")]
    server.answer = lambda request: (
        request.query == {"fieldSelector": "spec.nodeName=n1", "resourceVersion": "1"} and (410, {})
    )
    server.send("ERROR", {"code": 410, "message": "too old resource version"})
    wait_until(lambda: "uid-b" in source.pods())
    assert [pod.name for pod in source.take_deleted()] == ["a"]
    assert source.pods()["uid-kept"] is kept


def test_a_silent_watch_is_replaced(server, follow):
    follow(silence=0.1)
    wait_until(lambda: len(server.watches()) >= 2)
    assert server.watches()[1].query["resourceVersion"] == "1"


def test_retry_after_is_honoured_and_delays_are_bounded():
    source = ApiPods(None)
    assert source._retry_delay(ApiError(429, "busy", retry_after=40)) >= 40
    delays = [source._retry_delay(MemqosError("down")) for _ in range(20)]
    assert delays[0] <= 1
    assert 15 <= delays[-1] <= 30


def test_a_bad_pod_keeps_its_last_state_and_stops_nothing(server, follow):
    source = follow()
    server.send("MODIFIED", pod_object("a", "lots"))
    server.send("ADDED", pod_object("b"))
    wait_until(lambda: "uid-b" in source.pods())
    assert source.pods()["uid-a"].memory_request == 64 << 20
    assert "a was skipped" in source.problem
    server.send("DELETED", pod_object("a", "lots"))
    wait_until(lambda: "uid-a" not in source.pods())
    assert source.problem == ""


def test_a_pod_cannot_take_another_pods_uid(server, follow):
    source = follow()
    impostor = pod_object("impostor", annotations={"kubernetes.io/config.mirror": "uid-a"})
    for kind in ("ADDED", "DELETED"):
        server.send(kind, impostor)
    server.send("ADDED", pod_object("b"))
    wait_until(lambda: "uid-b" in source.pods())
    assert source.pods()["uid-a"].name == "a"
    assert [pod.uid for pod in source.take_deleted()] == ["uid-impostor"]


PODS = [pod_object("a") | {"kind": "Pod"}, pod_object("b") | {"kind": "Pod"}]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"kind": "PodList", "items": [pod_object("a"), pod_object("b")]}),
        json.dumps(PODS),
        yaml.dump({"kind": "List", "items": [*PODS, {"kind": "Service", "metadata": {}}]}),
        "\ufeff" + yaml.dump_all([None, *PODS]).replace("\n", "\r\n"),
    ],
)
def test_forms_of_a_file(tmp_path, text):
    (tmp_path / "pods").write_text(text)
    assert [pod.name for pod in FilePods(tmp_path / "pods").fetch()] == ["a", "b"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "neither a Pod"),
        ("{", "not valid"),
        ("kind: Pod", "no metadata.uid"),
        ("items: 1", "items"),
    ],
)
def test_a_bad_file_keeps_the_last_good_pods(tmp_path, follow, text, message):
    path = tmp_path / "pods"
    path.write_text(json.dumps(PODS))
    source = follow(FilePods(path))
    wait_until(lambda: source.synced)
    path.write_text(text)
    wait_until(lambda: message in source.problem)
    assert len(source.pods()) == 2
    assert source.stale_for() > 0
    path.write_text(json.dumps(PODS[:1]))
    wait_until(lambda: list(source.pods()) == ["uid-a"])
    assert [pod.name for pod in source.take_deleted()] == ["b"]
    assert (source.problem, source.stale_for()) == ("", 0)
