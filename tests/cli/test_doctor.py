"""The checks of BPF itself are tested in a guest: they load programs."""

import json
import os
from pathlib import Path

import pytest

from memqos.cli import check, doctor
from memqos.cli.doctor_tracing import judge_lockdown, judge_pins, judge_privileges, judge_signals
from memqos.errors import MemqosError
from memqos.tracing.hooks import SIGNALS
from memqos.tracing.pins import Attachment


@pytest.fixture(autouse=True)
def _without_bpf(monkeypatch):
    monkeypatch.setattr(doctor, "examine_tracing", lambda _config: ())


def failures(node):
    result = node.run("doctor", "-o", "json")
    checks = json.loads(result.stdout)["checks"]
    failed = {each["name"]: each["detail"] for each in checks if each["outcome"] == "failed"}
    assert result.exit_code == bool(failed)
    return failed


def test_a_healthy_node_is_left_as_it_was(node):
    with node.daemon():
        before = sorted(node.folder.rglob("*"))
        assert failures(node) == {}
        assert sorted(node.folder.rglob("*")) == before


def test_no_daemon(node):
    assert list(failures(node)) == ["daemon"]


@pytest.mark.parametrize(
    ("status", "words"),
    [({"loader": None}, "without BPF"), ({"pods_stale_seconds": 3600.0}, "1 h out of date")],
)
def test_a_daemon_that_is_blind(node, status, words):
    with node.daemon(**status):
        assert words in failures(node)["daemon"]


def test_a_state_folder_that_cannot_be_written(node):
    Path(node.state_dir).write_text("")
    assert "cannot be written" in failures(node)["state folder"]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("memqos.json", "configuration"),
        ("kubelet.json", "promise"),
        ("cgroup/cgroup.controllers", "cgroups"),
    ],
)
def test_the_step_that_fails_is_named(node, file, name):
    (node.folder / file).write_text("[")
    assert name in failures(node)


def test_judgements():
    def pinned(build):
        return Attachment(build, "libbpf", "fentry", frozenset(SIGNALS))

    good = [
        judge_lockdown("none [integrity] confidentiality"),
        judge_lockdown(""),
        judge_pins(pinned("a"), "a"),
        judge_privileges(0, "CapEff:\t000000c000000000\n"),
        judge_signals(frozenset(SIGNALS)),
    ]
    bad = [
        judge_lockdown("none integrity [confidentiality]"),
        judge_pins(pinned("a"), "b"),
        judge_pins(None, "b"),
        judge_privileges(0, "CapEff:\t0000008000000000\n"),
        judge_privileges(1000, "CapEff:\t0\n"),
        judge_signals(frozenset(SIGNALS) - {"reclaim"}),
    ]
    assert {each.outcome for each in good} == {"ok"}
    assert {(each.outcome, bool(each.remedy)) for each in bad} == {("failed", True)}


def test_check_tells_a_user_to_be_root(node, monkeypatch):
    def survey(_config):
        raise MemqosError("Cannot read it.") from PermissionError(13, "", "/etc/kubelet.conf")

    monkeypatch.setattr(check, "survey", survey)
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    result = node.run("check")
    assert result.exit_code == 2
    assert "You are not root, and cannot read /etc/kubelet.conf" in result.stderr
