import threading

import pytest

from fake_api import fake_api, wait_until, write_kubeconfig
from memqos.kube.api import ApiClient
from memqos.kube.pod import Pod
from memqos.report import pod_events
from memqos.report.pod_events import COMBINED, PodEvents

POD = Pod(uid="hash", api_uid="mirror", namespace="ns", name="etcd", static=True)


@pytest.fixture
def server():
    with fake_api() as server:
        server.now = 0
        yield server


@pytest.fixture
def events(server, tmp_path):
    client = ApiClient(write_kubeconfig(tmp_path / "config", server.url), "n1")
    events = PodEvents(client, "n1", retry_delays=(0,), clock=lambda: server.now)
    yield events
    events.stop()


def test_a_repeat_updates_the_same_event(server, events):
    for _ in range(2):
        events.post(POD, "Killed", "a\nb")
    wait_until(lambda: events.sent == 2)
    created, patched = server.requests
    assert (created.body["type"], created.body["message"]) == ("Warning", "a\\nb")
    assert created.body["involvedObject"]["uid"] == "hash"
    assert patched.path == f"/api/v1/namespaces/ns/events/{created.body['metadata']['name']}"
    assert (patched.method, patched.body["count"]) == ("PATCH", 2)


def test_a_storm_is_combined_and_limited_for_each_pod(server, events):
    for number in range(40):
        events.post(POD, "Killed", f"process {number}")
    events.post(Pod(uid="other", name="other"), "Killed", "process")
    server.now = 300
    events.post(POD, "Killed", "last")
    wait_until(lambda: events.sent == 27)
    assert events.dropped == 15
    assert sum(request.method == "POST" for request in server.requests) == 11
    last = server.requests[-1].body
    assert (last["message"], last["count"]) == (COMBINED + "last", 32)


def test_an_expired_event_is_created_again(server, events):
    server.answer = lambda request: request.method == "PATCH" and (404, {})
    for _ in range(2):
        events.post(POD, "Killed", "é" * 2000)
    wait_until(lambda: events.sent == 2)
    assert [request.method for request in server.requests] == ["POST", "PATCH", "POST"]
    assert server.requests[-1].body["message"] == "é" * 512


@pytest.mark.parametrize(("status", "tries"), [(403, 1), (503, 2)])
def test_only_passing_failures_are_retried(server, events, status, tries):
    server.answer = lambda request: (status, {})
    events.post(POD, "Killed", "process")
    wait_until(lambda: events.failed == 1)
    assert len(server.requests) == tries


def test_a_stuck_server_does_not_block_posting(server, tmp_path, monkeypatch):
    monkeypatch.setattr(pod_events, "QUEUE_SIZE", 2)
    events = PodEvents(ApiClient(write_kubeconfig(tmp_path / "config", server.url), "n1"))
    release = threading.Event()
    server.answer = lambda request: release.wait() and None
    events.post(POD, "Killed", "process")
    wait_until(lambda: server.requests)
    for _ in range(5):
        events.post(POD, "Killed", "process")
    assert events.dropped == 3
    release.set()
    wait_until(lambda: events.sent == 3)
    events.stop()
