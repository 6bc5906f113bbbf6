"""A query that names a series or a label value that does not exist is silent, not wrong."""

import json
import re
import subprocess

import pytest
import yaml

from manual import PROJECT, promtool
from memqos.enforce.writer import Result
from memqos.kube.pod import QosClass
from memqos.policy.findings import Kind, Severity
from memqos.policy.stalls import Stuck
from memqos.policy.verdicts import Scope, Verdict
from memqos.report.metrics import METRICS, Subject

RULES = (PROJECT / "deploy/prometheus/rules.yaml").read_text()
DASHBOARD = json.loads((PROJECT / "deploy/grafana/memqos.json").read_text())
PANELS = [panel for panel in DASHBOARD["panels"] if panel["type"] != "row"]
QUERIES = [target["expr"] for panel in PANELS for target in panel["targets"]]
VARIABLES = {each["name"]: each["query"] for each in DASHBOARD["templating"]["list"]}
TEXTS = {
    "rules": RULES,
    "dashboard": "\n".join([*QUERIES, *VARIABLES.values()]),
    **{
        page: (PROJECT / "docs" / page).read_text()
        for page in ("alerts.md", "findings.md", "metrics.md")
    },
}
LABELS = {m.name: {*m.labels, *(Subject._fields if m.per_container else ())} for m in METRICS}
VALUES = {
    "verdict": {*Verdict},
    "scope": {*Scope, "unknown"},
    "qos_class": {*QosClass},
    "severity": {*Severity},
    "result": {*Result},
    "reason": {*Stuck},
}


@pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)
def test_every_series_exists(text):
    used = set(re.findall(r"[\w:]*memqos_[\w:]+", text))
    assert used
    assert used <= {*LABELS, *re.findall(r"record: (\S+)", RULES)}


@pytest.mark.parametrize("source", ["rules", "dashboard"])
def test_selectors_name_real_labels_and_values(source):
    selectors = re.findall(r"(?<![\w:])(memqos_\w+)\{(.*?)\}", TEXTS[source])
    assert selectors
    for metric, matchers in selectors:
        known = VALUES | ({"kind": {*Kind}} if metric == "memqos_finding" else {})
        for label, values in re.findall(r'(\w+)[=!]~?=?"(.*?)"', matchers):
            assert label in {"cluster", "node", *LABELS[metric]}, metric
            if label in known:
                assert set(values.split("|")) <= known[label], metric


def test_dashboard_queries_parse(tmp_path):
    rules = [
        {"record": f"query{number}", "expr": re.sub(r"\$__\w+", "5m", query)}
        for number, query in enumerate(QUERIES)
    ]
    path = tmp_path / "rules.yaml"
    path.write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run([promtool(), "check", "rules", path], check=True)


def test_dashboard_uses_only_its_own_variables():
    used = re.findall(r"(?:\$\{?|var-)([a-z]\w*)", json.dumps(DASHBOARD))
    assert set(used) == set(VARIABLES)


def test_links_use_only_columns_that_their_table_has():
    linked = [panel for panel in PANELS if "overrides" in panel["fieldConfig"]]
    assert linked
    for panel in linked:
        (override,) = panel["fieldConfig"]["overrides"]
        url = override["properties"][0]["value"][0]["url"]
        columns = re.search(r"by \((.*?)\)", panel["targets"][0]["expr"])[1].split(", ")
        assert url.startswith(f"/d/{DASHBOARD['uid']}?")
        assert {override["matcher"]["options"], *re.findall(r"fields\.(\w+)", url)} <= {*columns}
