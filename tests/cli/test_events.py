import time
from contextlib import closing

import pytest

from memqos.cli.events import parse_time
from memqos.cli.follow import LogFollower
from memqos.report import incident_log


@pytest.mark.parametrize(
    ("options", "messages"),
    [
        ("", "abcd"),
        ("--pod shop/db", "ac"),
        ("--pod shop/db/app", "ac"),
        ("--pod web-*", "b"),
        ("-n other", "b"),
        ("--kind eviction --kind records_lost", "cd"),
        ("--since 90m", "bcd"),
        ("--since 1h30m --until 5m", "b"),
        ("--last 1", "d"),
        ("--last 0", ""),
        ("--last 9", "abcd"),
    ],
)
def test_filters(node, options, messages):
    now = time.time()
    node.log(now - 3600, pod="web-1", namespace="other", message="b")
    node.log(now - 7200, message="a")
    node.log(now - 60, "eviction", message="c")
    node.log(now, "records_lost", None, "d", namespace=None, container=None)
    found = node.json("events", *options.split())["incidents"]
    assert "".join(each["message"] for each in found) == messages


@pytest.mark.parametrize(
    "text", ["1970-01-02", "1970-01-02 00:00", "1970-01-02T00:00:00Z", "1970-01-02T02:00+02:00"]
)
def test_a_date_is_in_utc_unless_it_says_otherwise(text):
    assert parse_time(text, 0) == 86400


@pytest.mark.parametrize("text", ["10", "yesterday", "-5m", "5m ago", "01/02/2026"])
def test_what_is_not_a_time(node, text):
    result = node.run("events", f"--since={text}")
    assert (result.exit_code, "is not a time" in result.stderr) == (2, True)


def test_an_empty_log_says_why_it_may_be(node):
    result = node.run("events")
    assert (result.stdout, "No daemon is running" in result.stderr) == ("", True)


@pytest.mark.parametrize("between_looks", [1, 2, 3])
def test_following_survives_rotation(node, monkeypatch, between_looks):
    monkeypatch.setattr(incident_log, "FILE_LIMIT", 200)  # Two incidents to a file.
    seen = []
    with closing(LogFollower(node.state_dir)) as follower:
        for number in range(24):
            if number % between_looks == 0:
                seen += follower.take()
            node.log(number)
        seen += follower.take()
    assert [each.time for each in seen] == list(range(24))
    assert len(list(incident_log.read_incidents(node.state_dir))) <= 4


def test_following_waits_for_the_end_of_a_line_and_survives_emptying(node):
    node.log(1)
    path = incident_log.log_files(node.state_dir)[1].path
    whole = path.read_bytes()
    path.write_bytes(whole[:-9])
    with closing(LogFollower(node.state_dir)) as follower:
        assert follower.take() == []
        path.write_bytes(whole)
        assert [each.time for each in follower.take()] == [1]
        path.write_bytes(b"")
        assert follower.take() == []
        node.log(2)
        assert [each.time for each in follower.take()] == [2]
