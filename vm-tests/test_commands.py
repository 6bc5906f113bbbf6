"""The operator's commands against the running daemon. Each run costs seconds under emulation."""

import json

from harness import MIB, Resources, wait_until, workloads

PINS = "find /sys/fs/bpf/memqos -printf '%i %p\\n' | sort"
# Runs a command on a terminal. At each step it waits for some text, runs a script and types.
ON_A_TERMINAL = """
import os, pty, select, subprocess, termios
master, terminal = pty.openpty()
termios.tcsetwinsize(terminal, (30, 100))
before = termios.tcgetattr(terminal)
process = subprocess.Popen(
    ["setsid", "--ctty", "/usr/local/bin/memqos", *arguments],
    stdin=terminal, stdout=terminal, stderr=terminal, env={"TERM": "xterm", "PATH": "/usr/bin"},
)
try:
    for awaited, script, keys in steps:
        seen = b""
        while awaited.encode() not in seen:
            assert select.select([master], [], [], 60)[0] and len(seen) < 2**16, (awaited, seen)
            seen += os.read(master, 65536)
        subprocess.run(script, shell=True)
        os.write(master, keys.encode())
    result = [process.wait(60), termios.tcgetattr(terminal) == before]
finally:
    process.kill()
    os.close(master)
    os.close(terminal)
"""


def result_of(memqos, arguments):
    return json.loads(memqos.cli(f"{arguments} -o json", check=False).stdout)


def known_to_the_daemon(memqos, pod):
    wait_until(lambda: memqos.metrics().sum("memqos_floor_bytes", **pod.selector), what="a floor")


def test_explain_names_the_writer_here_and_from_a_snapshot(quick_node, memqos, guest):
    pod = quick_node.add_pod("db", {"app": Resources(limit="128Mi")})
    pod["app"].run(workloads.fill_cache(32))
    known_to_the_daemon(memqos, pod)
    guest.run(f"busybox sh -c 'echo 0 > {pod.cgroup}/memory.min'")
    wait_until(lambda: memqos.metrics().sum("memqos_finding", kind="drift", **pod.selector))

    memqos.cli("snapshot /run/node.json")
    assert guest.run("stat -c %a /run/node.json").stdout == "600\n"
    for source in "", "--from /run/node.json":
        story = result_of(memqos, f"explain {pod.namespace}/db {source}")
        assert [link["name"] for link in story["chain"] if link["broken"]] == ["pod"]
        assert "Written by busybox" in story["summary"]
        app = story["chain"][-1]
        assert app["files"]["memory.min"]["effective_at_kubepods_limit"] == 0
        assert 31 * MIB <= app["usage"]["cache"] <= 34 * MIB


def test_a_kill_is_followed_live_and_explained_after_the_pod_has_gone(quick_node, memqos, guest):
    pod = quick_node.add_pod("greedy", {"app": Resources("16Mi", "32Mi")})
    known_to_the_daemon(memqos, pod)
    greed = f"echo $$ > {pod['app'].cgroup}/cgroup.procs; {workloads.touch_anonymous(64)}"
    rotate = "cd /var/lib/memqos; [ ! -e incidents.jsonl ] || mv incidents.jsonl incidents.1.jsonl"
    steps = [
        ("Waiting", f"{rotate}; {greed}", ""),
        (f"oom_kill {pod.namespace}/greedy", "", "\x03"),
    ]
    arguments = ["events", "-f", "-n", pod.namespace]
    assert guest.python(ON_A_TERMINAL, arguments=arguments, steps=steps) == [0, True]

    quick_node.remove_pod(pod)
    wait_until(lambda: not memqos.metrics().sum("memqos_floor_bytes", **pod.selector))
    story = result_of(memqos, f"explain {pod.namespace}/greedy")
    assert (story["verdict"], story["phase"]) == ("ended", "Deleted")
    assert "limit of 32 MiB" in story["summary"]


def test_top_follows_the_node_and_restores_the_terminal(quick_node, memqos, guest):
    pod = quick_node.add_pod("web", {"app": Resources("16Mi", "32Mi")})
    known_to_the_daemon(memqos, pod)
    steps = [
        (f"{pod.namespace}/web", f"echo 0 > {pod['app'].cgroup}/memory.low", ""),
        ("drift", "", "u"),
        ("Sorted by usage", "", "q"),
    ]
    assert guest.python(ON_A_TERMINAL, arguments=["top"], steps=steps) == [0, True]


def test_doctor_leaves_the_pins_alone_and_notices_what_is_wrong(quick_node, memqos, guest):
    def failed():
        checks = result_of(memqos, "doctor")["checks"]
        return {check["name"] for check in checks if check["outcome"] == "failed"}

    pins = guest.run(PINS).stdout
    assert memqos.cli("doctor").stdout.endswith("memqos can do its job here.\n")
    assert guest.run(PINS).stdout == pins

    # As after an upgrade that has not been loaded, on a disk that has gone read-only.
    guest.run(
        """set -e; systemctl stop memqos; cd /sys/fs/bpf/memqos
        old=$(readlink current); new=00000000-${old#*-}; mv $old $new; ln -sfn $new current
        mount --bind -o ro /var/lib/memqos /var/lib/memqos"""
    )
    try:
        pins = guest.run(PINS).stdout
        assert failed() == {"pins", "state folder", "daemon"}
        assert guest.run(PINS).stdout == pins
    finally:
        guest.run("umount /var/lib/memqos")
        memqos.stop()


def test_without_a_daemon_and_without_root(bare_quick_node, memqos, guest):
    memqos.reset()
    pod = bare_quick_node.add_pod("web", {"app": Resources("64Mi", "128Mi")})
    story = result_of(memqos, f"explain {pod.namespace}/web")
    assert (story["verdict"], story["history"]) == ("kept", None)
    assert "No daemon" in story["missing"][0]
    (planned,) = result_of(memqos, "plan")["pods"]
    assert planned["containers"]["app"]["memory.low"] == pod["app"].value("memory.low")

    guest.run("mkdir -m 700 /var/lib/memqos")
    result = guest.run("setpriv --reuid 65534 --regid 65534 --clear-groups memqos check", False)
    assert (result.returncode, "You are not root" in result.stderr) == (2, True)
