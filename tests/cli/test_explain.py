import time

import pytest

from cli_node import FORMAT_1, MIB, run
from memqos.kube.pod import Pod
from memqos.live.activity import Activity


def link(story, name, file="memory.min"):
    return next(each for each in story["chain"] if each["name"] == name)["files"][file]


def effective(story, name, file="memory.min"):
    setting = link(story, name, file)
    return setting["effective"], setting["effective_at_kubepods_limit"]


def test_a_kept_promise(node):
    node.add_pod("web", 64, 128, used=100)
    story = node.json("explain", "shop/web")
    assert (story["verdict"], story["next_steps"]) == ("kept", [])
    assert [each["name"] for each in story["chain"]] == ["kubepods", "burstable", "pod", "app"]
    assert effective(story, "app", "memory.low") == (64 * MIB, 64 * MIB)
    assert story["history"] is None
    assert "No daemon is running" in story["missing"][0]


def test_a_zero_at_kubepods_matters_only_when_the_machine_runs_short(node):
    node.add_pod("db", 128, 128, used=100)
    node.set(node.kubepods, {"memory.min": 0})
    story = node.json("explain", "shop/db")
    assert story["verdict"] == "broken"
    assert [each["name"] for each in story["chain"] if each["broken"]] == ["kubepods"]
    assert effective(story, "app") == (0, 100 * MIB)
    assert "memqos apply" in story["next_steps"][0]


def test_neighbours_share_a_diluted_ancestor(node):
    node.add_pod("db", 128, 128, used=120)
    node.add_pod("other", 128, 128, used=40)
    node.set(node.kubepods, {"memory.min": 80 * MIB})
    assert effective(node.json("explain", "shop/db"), "app") == (60 * MIB, 120 * MIB)


def test_a_fault_in_another_file_is_not_this_pods(node):
    node.add_pod("db", 128, 128)
    node.add_pod("web", 64, 128)
    node.set(node.kubepods, {"memory.low": 0})
    assert [node.json("explain", pod)["verdict"] for pod in ("db", "web")] == ["kept", "broken"]
    errors = {row["pod"]: bool(row["errors"]) for row in node.json("top")["pods"]}
    assert errors == {"db": False, "web": True}


def test_orders(node):
    node.add_pod("db", 128, 128, used=100)
    node.add_pod("web", 16, 128, used=90)
    node.add_pod("batch", used=10)
    stories = [node.json("explain", pod) for pod in ("db", "web", "batch")]
    assert [each["eviction_rank"]["position"] for each in stories] == [3, 1, 2]
    assert [each["kill_ranks"]["app"]["position"] for each in stories] == [3, 1, 2]


def test_a_mirror_pod(node):
    digest = "0123456789abcdef" * 2
    node.add_pod("etcd", 64, 128, uid=digest, annotations={"kubernetes.io/config.mirror": digest})
    text = node.run("explain", "shop/etcd").stdout
    assert "Kept: 64 MiB" in text
    assert "never, as it is a critical pod" in text


def test_a_pod_that_only_the_log_remembers(node):
    node.log(time.time(), qos_class="Guaranteed", details={"cause": "own_limit"})
    story = node.json("explain", "shop/db")
    assert (story["verdict"], story["qos_class"]) == ("ended", "Guaranteed")
    assert "Killed." in story["summary"]
    assert "Raise the memory limit" in story["next_steps"][0]


def test_a_new_pod_is_not_its_dead_namesake(node):
    node.log(time.time() - 60)
    node.add_pod("db", 64, 128)
    node.pods[0]["status"]["startTime"] = time.strftime("%FT%TZ", time.gmtime())
    with node.daemon(gone_pods=(Pod(uid="old", namespace="shop", name="db"),)):
        assert node.json("explain", "shop/db")["verdict"] == "kept"


@pytest.mark.parametrize(
    ("recent", "verdict"),
    [
        ({"kernel_breach": 50 * MIB}, "breached"),
        ({"misconfigured": 50 * MIB}, "harmed"),
        ({"kernel_breach": 8192, "own_limit": 50 * MIB}, "kept"),
    ],
)
def test_what_the_daemon_saw(node, recent, verdict):
    node.add_pod("db", 64, 128)
    seen = Activity(namespace="shop", pod="db", container="app", recent_reclaim=recent)
    with node.daemon(activity=(seen,)):
        story = node.json("explain", "db")
    assert (story["verdict"], story["history"]["recent_reclaim"]) == (verdict, recent)


def test_heavy_stalls_are_harm_before_the_daemon_names_them(node):
    node.add_pod("db", 64, 128)
    seen = Activity(namespace="shop", pod="db", container="app", stall_rate=0.9)
    with node.daemon(activity=(seen,)):
        story, (row,) = node.json("explain", "db"), node.json("top")["pods"]
    assert (story["verdict"], row["errors"]) == ("harmed", ["stalling"])
    assert "lose 900 ms each second" in story["summary"]


def test_what_is_not_traced_is_not_zero(node):
    node.add_pod("db", 64, 128)
    with node.daemon(signals=(), loader=None):
        text = node.run("explain", "db").stdout
    assert "Not traced." in text
    assert "Stalled in reclaim: not traced" in text


def test_a_daemon_that_talks_nonsense_is_done_without(node):
    node.add_pod("db", 64, 128)
    with node.answering(b"{"):
        story = node.json("explain", "db")
    assert story["verdict"] == "kept"
    assert "no usable answer" in story["missing"][0]


@pytest.mark.parametrize(
    ("typed", "hint"),
    [
        ("shop/chekout", "Did you mean shop/checkout?"),
        ("default/checkout", "Did you mean shop/checkout?"),
        ("shop/check", "Did you mean shop/checkout?"),
        ("db", "Did you mean other/db or shop/db?"),
        ("zzz", "`memqos top` lists"),
        ("", "`memqos top` lists"),
    ],
)
def test_a_wrong_name(node, typed, hint):
    for namespace, name in ("shop", "checkout"), ("shop", "db"), ("other", "db"):
        node.add_pod(name, namespace=namespace)
    result = node.run("explain", typed)
    assert (result.exit_code, hint in result.stderr) == (2, True)


@pytest.mark.parametrize("command", [("explain", "shop/x"), ("top",), ("events",), ("check",)])
def test_text_from_pods_stays_text(node, command):
    nasty = "\x1b[2J\n[red]\u202e\x9b"
    node.set(node.add_pod("x", 64, 128), {"memory.low": 0})
    node.set(node.add_pod(f"y{nasty}", 64, 128), {"memory.low": 0})
    node.log(time.time(), pod="x", container=nasty, message=nasty)
    for output in "text", "json":
        text = node.run(*command, "-o", output, color=True).stdout
        assert "[red]" in text
        assert text.replace("\n", "").isprintable()
        assert "\n[red]" not in text


def test_completion():
    words = f"memqos explain --from {FORMAT_1} shop/d"
    env = {"_MEMQOS_COMPLETE": "bash_complete", "COMP_WORDS": words, "COMP_CWORD": "4"}
    assert run(env=env).output == "plain,shop/db\n"
    assert run(env=env | {"COMP_WORDS": words.replace(".json", "")}).output.strip() == ""
