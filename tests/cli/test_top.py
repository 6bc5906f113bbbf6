import os
import pty
import select
import signal
import subprocess
import sys
import termios

import pytest

from cli_node import FORMAT_1, MIB
from memqos.cli.top_text import bar
from memqos.kube.pod import QosClass
from memqos.live.activity import Activity
from memqos.views.overview import Row


@pytest.mark.parametrize(
    ("usage", "floor", "high", "limit", "picture"),
    [
        (100, 40, 120, 140, "[####++++++.!..]"),
        (20, 70, None, 140, "[##-----.......]"),
        (1, 0, None, 140, "[+.............]"),
        (150, 140, None, 140, "[##############]"),
        (100, 50, None, None, "[#######+++++++ "),
        (0, 0, None, None, "[.............. "),
    ],
)
def test_bar(usage, floor, high, limit, picture):
    sizes = {"usage": usage, "floor": floor, "high": high, "limit": limit}
    rest = {"reclaim_rate": None, "stall_rate": None, "qos_class": QosClass.BURSTABLE}
    assert bar(Row(namespace="", pod="", **sizes, **rest)) == picture


@pytest.mark.parametrize(
    ("order", "names"),
    [("findings", "dba"), ("usage", "bad"), ("limit", "abd"), ("reclaim", "dab"), ("stall", "bda")],
)
def test_orders(node, order, names):
    node.add_pod("a", 16, 64, used=60)
    node.add_pod("b", 16, 256, used=100)
    node.set(node.add_pod("d", 16, 64, used=4), {"memory.low": 0})
    activity = tuple(
        Activity(namespace="shop", pod=pod, container="app", reclaim_rate=rate, stall_rate=stall)
        for pod, rate, stall in (("d", 2.0 * MIB, 0.1), ("b", 0.0, 0.4), ("a", 1.0, 0.0))
    )
    with node.daemon(activity=activity):
        assert "".join(row["pod"] for row in node.json("top", "--sort", order)["pods"]) == names


def test_a_pipe_gets_whole_names_within_100_columns(node):
    name = "long-" * 12 + "end"
    node.add_pod(name, 64, 64)
    node.add_pod("coredns-7db6d8ff4d-abcde-0123", 16, 64)
    node.add_pod("hidden", namespace="other")
    text = node.run("top", "-n", "shop").stdout
    assert (f"shop/{name}" in text, "hidden" in text) == (True, False)
    assert "Mi" in next(line for line in text.splitlines() if "coredns" in line)
    assert "page_cache_oom_risk" in text
    assert max(map(len, text.splitlines())) <= 100


@pytest.mark.parametrize("ending", ["q", signal.SIGINT, signal.SIGTERM])
def test_the_terminal_is_restored(ending):
    master, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    before = termios.tcgetattr(terminal)

    def await_text(text):
        seen = b""
        while text not in seen:
            assert select.select([master], [], [], 60)[0], seen
            seen += os.read(master, 65536)

    command = [sys.executable, "-m", "memqos", "top", "--from", FORMAT_1]
    top = subprocess.Popen(command, stdin=terminal, stdout=terminal, env={"TERM": "xterm"})
    try:
        await_text(b"Sorted by findings")
        assert termios.tcgetattr(terminal) != before
        os.write(master, b"u")
        await_text(b"Sorted by usage")
        os.write(master, b"q") if ending == "q" else top.send_signal(ending)
        await_text(b"\x1b[?1049l")
        assert top.wait(60) == (143 if ending == signal.SIGTERM else 0)
        assert termios.tcgetattr(terminal) == before
    finally:
        top.kill()
        top.wait()
        os.close(master)
        os.close(terminal)
