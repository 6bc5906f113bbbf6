import errno
import json
import os

import pytest

from cli_node import FORMAT_1, SNAPSHOTS, run
from memqos import snapshot_file
from memqos.kube import settings

GOLDEN = {
    "check": ("check",),
    "explain": ("explain", "shop/db"),
    "top": ("top",),
    "events": ("events",),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_format_1_still_opens(name):
    """To accept new output: memqos COMMAND --from format-1.json > COMMAND.txt"""
    result = run(*GOLDEN[name], "--from", FORMAT_1, env={"COLUMNS": "100"})
    assert result.stdout == (SNAPSHOTS / f"{name}.txt").read_text()
    assert result.exit_code == (name == "check")


@pytest.mark.parametrize(
    "command", [*GOLDEN.values(), ("plan", "--kubelet-version", "1.36")], ids=lambda each: each[0]
)
def test_a_file_tells_what_the_node_did(node, command):
    node.set(node.add_pod("db", 64, 64), {"memory.min": 0})
    node.add_pod("web", 16, 64, annotations={"memory-qos.nri.io/app": "x"})
    node.log(1000)
    file = node.folder / "node.json"
    node.run("snapshot", file)
    live, saved = (
        node.json(*command),
        json.loads(run(*command, "--from", file, "-o", "json").stdout),
    )
    for each in live, saved:
        each.pop("taken_at", None)
        each.pop("missing", None)
    assert live == saved


def test_nothing_private_gets_in(node):
    kubelet = node.folder / "kubelet.json"
    private = {
        "tlsPrivateKeyFile": "/SECRET",
        "featureGates": {"MemoryQoS": True, "SECRET": True},
        "evictionHard": {"memory.available": "50Mi", "nodefs.SECRET": "1%"},
    }
    kubelet.write_text(json.dumps(json.loads(kubelet.read_text()) | private))
    node.configure(tiers=[{"namespace": "shop", "tier": "soft", "labels": {"tier": "gold"}}])
    annotations = dict.fromkeys(("a/SECRET", "SECRET.nri.io/pod", "memory.nri.io/app"), "SECRET")
    annotations |= {"memqos.io/protection": "none", "memqos.io/note": "SECRET"}
    node.add_pod("db", 64, 128, annotations=annotations, labels={"tier": "gold", "own": "SECRET"})
    node.pods[0]["spec"]["containers"][0] |= {"command": ["SECRET"], "env": [{"value": "SECRET"}]}

    text = node.run("snapshot", "-").stdout
    assert "SECRET" not in text
    state = json.loads(text)["state"]
    assert state["pods"][0]["labels"] == {"tier": "gold"}
    assert state["pods"][0]["annotations"] == {
        "memqos.io/protection": "none",
        "memory.nri.io/app": "",
    }
    assert state["kubelet"]["config"]["evictionHard"] == {"memory.available": "50Mi"}


def test_every_kubelet_field_that_is_read_is_kept():
    assert set(settings._Config.__struct_encode_fields__) <= snapshot_file.KUBELET_FIELDS


def test_the_file_is_private_and_replaced_whole(node, tmp_path, monkeypatch):
    file = tmp_path / "node.json"
    file.write_text("old")
    file.chmod(0o644)
    node.run("snapshot", file)
    assert file.stat().st_mode & 0o777 == 0o600
    whole = file.read_bytes()

    def full(_fd):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    result = node.run("snapshot", file)
    assert (result.exit_code, "No space left" in result.stderr) == (2, True)
    assert (file.read_bytes(), list(tmp_path.iterdir())) == (whole, [file])


def edited(*path, to):
    document = json.loads(FORMAT_1.read_text())
    inner = document
    for key in path[:-1]:
        inner = inner[key]
    inner[path[-1]] = to
    return json.dumps(document).encode()


def nested(levels):
    data = edited("state", "kubelet", "config", "deep", to="HERE")
    return data.replace(b'"HERE"', b"[" * levels + b"]" * levels)


REFUSED = {
    "empty": (lambda: b"", "is not a memqos snapshot"),
    "yaml": (lambda: b"kind: Pod\n", "is not a memqos snapshot"),
    "other json": (lambda: b'{"kind": "Pod"}', "is not a memqos snapshot"),
    "binary": (lambda: b"\x1f\x8b\x08\xff\xfe", "is damaged"),
    "cut short": (lambda: FORMAT_1.read_bytes()[:2000], "is damaged"),
    "later": (lambda: b'{"memqos": "snapshot", "format": 2, "state": 7}', "has format 2"),
    "wrong type": (lambda: edited("state", "pods", to=7), "is damaged"),
    "no pages": (lambda: edited("state", "machine", "page_size", to=0), "is damaged"),
    "far future": (lambda: edited("incidents", 0, "time", to=1e300), "is damaged"),
    "huge": (
        lambda: edited("state", "pods", 0, "containers", 0, "memory_request", to=10**400),
        "is damaged",
    ),
    "word": (
        lambda: edited("state", "cgroups", "/kubepods", "values", "memory.min", to="x"),
        "is damaged",
    ),
    "deep": (lambda: nested(101), "more than 100 levels"),
    "very deep": (lambda: nested(200_000), "more than 100 levels"),
    "large": (lambda: b" " * (2**26 + 1), "larger than 64 MiB"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refusals(case):
    make, message = REFUSED[case]
    result = run("top", "--from", "-", input=make())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_came_through_windows(encoding):
    data = FORMAT_1.read_text().replace("\n", "\r\n").encode(encoding)
    assert run("top", "--from", "-", input=data).stdout == run("top", "--from", FORMAT_1).stdout
