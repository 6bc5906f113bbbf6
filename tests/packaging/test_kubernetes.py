import re
import subprocess
from pathlib import Path

import pytest
import yaml

from memqos import __version__
from memqos.config import load_config

DEPLOY = Path(__file__).parents[2] / "deploy"
KUBERNETES = DEPLOY / "kubernetes"


def read(name):
    return yaml.safe_load((KUBERNETES / name).read_text())


def test_the_prometheus_rule_is_current():
    rules = yaml.safe_load((DEPLOY / "prometheus/rules.yaml").read_text())
    is_current = read("monitoring/prometheus-rule.yaml")["spec"] == rules
    assert is_current, "Run `make manifests`."


def test_the_daemon_set_runs_this_version():
    (container,) = read("daemonset.yaml")["spec"]["template"]["spec"]["containers"]
    assert container["image"] == f"localhost/memqos:{__version__}"


def test_the_role_only_reads_nodes_and_pods():
    documents = yaml.safe_load_all((KUBERNETES / "rbac.yaml").read_text())
    rules = [rule for document in documents for rule in document.get("rules", ())]
    granted = {(verb, kind) for r in rules for verb in r["verbs"] for kind in r["resources"]}
    assert granted == {("get", "nodes"), ("list", "pods"), ("watch", "pods")}


def test_as_shipped_the_pod_observes_and_serves_only_loopback():
    config = load_config(KUBERNETES / "config.yaml")
    assert (config.in_cluster, config.mode, config.pod_events) == (True, "observe", False)
    assert config.listen.startswith("127.0.0.1:")


@pytest.mark.parametrize("name", ["config.yaml", "scrape-units/config.yaml"])
def test_serving_beyond_loopback_asks_for_a_client_certificate(name, tmp_path):
    uncommented = re.sub(r"(?m)^# (?= *[a-z_]+:)", "", (KUBERNETES / name).read_text())
    (tmp_path / "config.yaml").write_text(uncommented)
    config = load_config(tmp_path / "config.yaml")
    assert config.listen == "0.0.0.0:22570"
    assert config.tls.client_ca


def test_the_pod_monitor_finds_the_pods_and_its_certificates(tmp_path):
    monitor = read("monitoring/pod-monitor.yaml")["spec"]
    assert monitor["selector"] == read("daemonset.yaml")["spec"]["selector"]
    tls = monitor["podMetricsEndpoints"][0]["tlsConfig"]
    wanted = {
        each["key"] for each in (tls["ca"]["secret"], tls["cert"]["secret"], tls["keySecret"])
    }

    folder = tmp_path / "certificates"
    subprocess.run([KUBERNETES / "make-certificates", folder], check=True)
    assert {path.name for path in (folder / "scraper").iterdir()} == wanted
    verify = ["openssl", "verify", "-CAfile", "scraper/ca.crt", "-purpose", "sslserver"]
    named = ["-verify_hostname", tls["serverName"], "server/server.crt"]
    subprocess.run(verify + named, cwd=folder, check=True)


def test_certificates_are_never_overwritten(tmp_path):
    command = [KUBERNETES / "make-certificates", tmp_path / "certificates"]
    subprocess.run(command, check=True)
    key = tmp_path / "certificates/server/server.key"
    first = key.read_text()
    assert subprocess.run(command).returncode
    assert key.read_text() == first
