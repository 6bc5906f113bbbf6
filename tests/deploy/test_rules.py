import re
import subprocess

import pytest
import yaml

from manual import PROJECT, promtool, sections, table
from memqos.policy.findings import Kind

RULES_FILE = PROJECT / "deploy/prometheus/rules.yaml"
CASE_FILES = sorted((RULES_FILE.parent / "tests").glob("*.yaml"))
RULES = [rule for g in yaml.safe_load(RULES_FILE.read_text())["groups"] for rule in g["rules"]]
ALERTS = {rule["alert"]: rule for rule in RULES if "alert" in rule}
RECORDS = {rule["record"]: rule for rule in RULES if "record" in rule}


def run_promtool(*arguments):
    result = subprocess.run([promtool(), *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_promtool_accepts_the_rules():
    run_promtool("check", "rules", RULES_FILE)


@pytest.mark.parametrize("cases", CASE_FILES, ids=lambda path: path.stem)
def test_cases(cases):
    run_promtool("test", "rules", cases)


def test_every_alert_has_a_case_for_firing_and_one_for_silence():
    covered = {
        (case["alertname"], bool(case["exp_alerts"]))
        for path in CASE_FILES
        for test in yaml.safe_load(path.read_text())["tests"]
        for case in test.get("alert_rule_test", ())
    }
    assert covered == {(name, fires) for name in ALERTS for fires in (True, False)}


def test_only_the_headline_alert_pages():
    (critical,) = [rule for rule in ALERTS.values() if rule["labels"]["severity"] == "critical"]
    assert critical["alert"] == "MemQoSUnexpectedGuaranteedReclaim"
    assert "for" not in critical


def test_aggregations_keep_the_cluster():
    for rule in RULES:
        assert not re.search(r"\b(sum|max|min|count|group) ?\(", rule["expr"]), rule
        for labels in re.findall(r"\b(?:by|on) \((.*?)\)", rule["expr"]):
            assert "cluster" in labels.split(", "), rule


@pytest.mark.parametrize("name", ALERTS)
def test_each_alert_has_a_runbook_and_a_next_command(name):
    annotations = ALERTS[name]["annotations"]
    assert annotations["runbook_url"] == f"docs/alerts.md#{name.lower()}"
    assert re.search(r"run\s+`(memqos|systemctl|journalctl) ", annotations["description"])
    headings = re.findall(r"^\*\*(\w+)\.\*\*", sections("alerts.md")[name], re.MULTILINE)
    assert headings == ["Meaning", "Impact", "Diagnosis", "Mitigation"]


def test_the_manual_lists_the_alerts_and_recording_rules():
    assert list(sections("alerts.md")) == ["Overview", *ALERTS]
    assert [row[:2] for row in table("alerts.md", "Overview")] == [
        [f"[{name}](#{name.lower()})", rule["labels"]["severity"]] for name, rule in ALERTS.items()
    ]
    assert [row[0] for row in table("metrics.md", "Recording rules")] == list(RECORDS)


def test_the_manual_marks_the_findings_that_make_a_node_unsafe():
    expression = RECORDS["node:memqos_unsafe_for_tiered_reservation:info"]["expr"]
    kinds = re.search(r'kind=~"(.*?)"', expression)[1].split("|")
    assert {row[0] for row in table("findings.md", "Kinds") if row[2]} == set(kinds)


def test_every_kind_of_error_has_an_alert():
    errors = {Kind(row[0]) for row in table("findings.md", "Kinds") if row[1] == "error"}
    selected = re.findall(r'severity="error", kind=~"(.*?)"', RULES_FILE.read_text())
    assert set("|".join(selected).split("|")) == errors
