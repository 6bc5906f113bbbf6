import json
from pathlib import Path

import pytest
from click.testing import CliRunner

from memqos.cli import plan
from memqos.cli.main import cli
from memqos.errors import MemqosError
from memqos.kube.pod import parse_pod
from memqos.kube.settings import resolve_settings
from memqos.node import Kubelet, NodeState
from memqos.policy.promise import Machine

DATA = Path(__file__).parents[1] / "data"
VECTORS = json.loads((DATA / "kubelet-vectors.json").read_text())
MI = 1 << 20
NODE = ("--kubelet-version", "1.37", "--capacity", "16Gi")
OFFLINE = (*NODE, "--kubelet-config", DATA / "plan/kubelet.yaml")
GATE_ON = {"featureGates": {"MemoryQoS": True}}


@pytest.fixture(autouse=True)
def _off_a_node(monkeypatch):
    def survey(_config):
        raise MemqosError("No kubelet is running.", "Run this on a node.")

    monkeypatch.setattr(plan, "_survey", survey)


@pytest.fixture
def on_a_node(monkeypatch):
    def lay_out(minor, config, **kubelet):
        resources = {"requests": {"memory": "64Mi"}, "limits": {"memory": "128Mi"}}
        pod = {
            "metadata": {"name": "web"},
            "spec": {"containers": [{"name": "app", "resources": resources}]},
            "status": {"containerStatuses": [{"name": "app", "state": {"running": {}}}]},
        }
        node = NodeState(
            taken_at=0,
            kubelet=Kubelet(resolve_settings(config, (1, minor)), config=config, **kubelet),
            machine=Machine(8 << 30),
            kubepods="/kubepods",
            pods=[parse_pod(pod)],
        )
        monkeypatch.setattr(plan, "_survey", lambda _config: node)

    return lay_out


def run(*arguments, status=0, stdin=None):
    result = CliRunner().invoke(
        cli, ["plan", *map(str, arguments)], input=stdin, env={"COLUMNS": "100"}
    )
    assert result.exit_code == status, (result.output, result.exception)
    return result.output


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "-o", "json", **options))


@pytest.mark.parametrize("case", VECTORS["cases"], ids=lambda case: case["id"])
def test_vector(case, tmp_path):
    (tmp_path / "config").write_text(json.dumps(case["config"]))
    result = run_json(
        *("-f", "-", "--kubelet-config", tmp_path / "config"),
        *("--kubelet-version", case["kubelet_version"], "--capacity", case["node_capacity_bytes"]),
        *("--page-size", case["page_size"], "--swap", case.get("node_swap_bytes", 0)),
        stdin=json.dumps({"kind": "List", "items": [case["pod"], *case.get("other_pods", ())]}),
    )
    found = result | result["pods"][0]
    assert {key: found[key] for key in case["expected"]} == case["expected"]


def test_text():
    assert run("-f", DATA / "plan/shop.yaml", *OFFLINE) == (DATA / "plan/shop.txt").read_text()


def test_replicas_are_listed_and_summed_across_files():
    extra = "kind: Pod\nspec: {containers: [{name: a, resources: {requests: {memory: 40Mi}}}]}"
    result = run_json("-f", DATA / "plan/shop.yaml", "-f", "-", *OFFLINE, stdin=extra)
    names = [each["name"] for each in result["pods"]]
    assert names == ["web", "web", "web", "db", "report", "unnamed-4"]
    assert result["burstable"]["memory.low"] == (3 * 320 + 40) * MI
    assert sum(each["cpu_share"] for each in result["pods"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("output", ["text", "json"])
def test_names_stay_text(output):
    name = "[red]a\x1b[2J\n\u202e\ud800" + "x" * 60
    pod = {"metadata": {"name": name}, "spec": {"containers": [{"name": ":smile:"}]}}
    printed = run("-f", "-", *OFFLINE, "-o", output, stdin=json.dumps(pod))
    assert not {"\x1b", "\u202e"} & set(printed)
    assert "[red]a\\" in printed
    assert ":smile:" in printed
    assert max(map(len, printed.splitlines())) <= 100 or output == "json"


def test_a_rejected_configuration_exits_with_1(tmp_path):
    (tmp_path / "config").write_text("memoryThrottlingFactor: 2")
    arguments = (*NODE, "--kubelet-config", tmp_path / "config")
    assert "would reject" in run(*arguments, status=1)
    assert "at most 1" in run_json(*arguments, status=1)["rejected"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "give --kubelet-version and --capacity"),
        ((*OFFLINE, "-f", DATA / "absent.yaml"), "No such file"),
        ((*OFFLINE, "--capacity", "16GB"), "Write 16Gi"),
        ((*OFFLINE, "--capacity", "16"), "Give a unit"),
        ((*OFFLINE, "--page-size", "5000"), "not a page size"),
        ((*OFFLINE, "--kubelet-version", "1.3"), "no Memory QoS"),
        ((*NODE, "--kubelet-config", DATA / "plan/shop.yaml"), "KubeletConfiguration"),
    ],
)
def test_bad_input_exits_with_2(arguments, message):
    assert message in run(*arguments, status=2)


def test_assumptions_are_stated():
    result = run_json("-f", DATA / "plan/shop.yaml", *NODE, "--kubelet-version", "1.50")
    assert "assumes the kubelet's defaults" in result["warnings"][0]
    assert "newer than memqos knows" in result["warnings"][1]
    assert result["changes"] is None


def test_an_empty_kubelet_configuration_is_pointed_out(tmp_path):
    (tmp_path / "config").touch()
    assert "is empty" in run_json(*NODE, "--kubelet-config", tmp_path / "config")["warnings"][0]


def changes(result):
    return {
        (each["cgroup"], each["file"], each["new"], each["applied_at"])
        for each in result["changes"]
    }


def test_on_a_node_the_defaults_are_its_own(on_a_node):
    on_a_node(34, GATE_ON)
    result = run_json()
    assert (result["kubelet_version"], result["changes"]) == ("1.34", [])
    assert result["kubepods"]["memory.max"] == 8 << 30
    assert result["pods"][0]["containers"]["app"]["memory.high"] == 127504384


def test_an_unknown_kubelet_is_not_guessed_at(on_a_node):
    on_a_node(37, {}, problem="Its file cannot be read.")
    assert "Its file cannot be read." in run("--kubelet-version", "1.37", status=2)
    result = run_json(*OFFLINE)
    assert (result["changes"], len(result["pods"])) == (None, 1)
    assert "not compared" in result["warnings"][0]


def test_a_file_newer_than_the_kubelet_is_pointed_out(on_a_node):
    on_a_node(37, {}, doubtful_files=("/config.yaml",))
    assert "/config.yaml changed after" in run_json()["warnings"][0]


def test_moving_to_1_37_ends_implicit_throttling_and_protection(on_a_node):
    on_a_node(35, GATE_ON)
    assert changes(run_json("--kubelet-version", "1.37")) == {
        ("kubepods", "memory.min", 0, "kubelet_restart"),
        ("burstable", "memory.min", 0, "never"),
        ("pod", "memory.min", 0, "pod_recreation"),
        ("container", "memory.min", 0, "container_restart"),
        ("container", "memory.high", "max", "container_restart"),
    }
    text = run("--kubelet-version", "1.37")
    assert "Throttling ends silently" in text
    assert "Protection ends silently" in text
    assert "default/web/app  memory.high  121.6 MiB   max" in text


def test_an_explicit_factor_survives_the_upgrade(on_a_node):
    on_a_node(36, {**GATE_ON, "memoryThrottlingFactor": 0.9})
    result = run_json("--kubelet-version", "1.37")
    assert (result["changes"], result["warnings"]) == ([], [])


@pytest.mark.parametrize(("minor", "applied"), [(36, "never"), (37, "kubelet_restart")])
def test_a_rollback_clears_the_sums_only_from_1_37(on_a_node, tmp_path, minor, applied):
    on_a_node(minor, {**GATE_ON, "memoryReservationPolicy": "TieredReservation"})
    (tmp_path / "config").write_text("featureGates: {MemoryQoS: false}")
    found = changes(run_json("--kubelet-config", tmp_path / "config"))
    assert {("kubepods", "memory.min", 0, applied), ("burstable", "memory.low", 0, applied)} < found
