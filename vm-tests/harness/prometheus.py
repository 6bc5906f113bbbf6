"""Debian's Prometheus in the guest, scraping the daemon and evaluating the project's rules."""

import json
from typing import Any, Self
from urllib.parse import urlencode

import yaml

from .cache import PROJECT
from .guest import Guest, wait_until
from .manifests import NODE_NAME
from .memqos import ADDRESS

LISTEN = "127.0.0.1:9090"
DIRECTORY = "/run/prometheus"
RULES = PROJECT / "deploy/prometheus/rules.yaml"
UNITS = {
    "monitoring.slice": "[Slice]\nMemoryMin=160M\n",
    "prometheus.service": f"""\
[Service]
Slice=monitoring.slice
MemoryMin=160M
OOMScoreAdjust=-1000
KillSignal=SIGKILL
SuccessExitStatus=SIGKILL
ExecStart=/usr/bin/prometheus --config.file={DIRECTORY}/config.yaml \\
    --storage.tsdb.path={DIRECTORY}/data --web.listen-address={LISTEN} --log.level=warn
""",
}


class Prometheus:
    """Starts empty. `rules` is the text of a rules file; `interval` is in seconds."""

    def __init__(self, guest: Guest, rules: str | None = None, interval: int = 3) -> None:
        self.guest, self.interval = guest, interval
        self.rules = RULES.read_text() if rules is None else rules

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        """Return once the first scrape has been tried."""
        every = f"{self.interval}s"
        target = {"targets": [ADDRESS], "labels": {"node": NODE_NAME}}
        config = {
            "global": {"scrape_interval": every, "evaluation_interval": every},
            "rule_files": ["rules.yaml"],
            "scrape_configs": [{"job_name": "memqos", "honor_labels": True}],
        }
        config["scrape_configs"][0]["static_configs"] = [target]
        self.guest.write_units(UNITS)
        self.stop()
        self.guest.write(f"{DIRECTORY}/rules.yaml", self.rules)
        self.guest.write(f"{DIRECTORY}/config.yaml", yaml.safe_dump(config))
        self.guest.run("systemctl start prometheus")
        wait_until(lambda: self.query("up"), 180, "Prometheus's first scrape")
        return self

    def stop(self) -> None:
        self.guest.run(f"systemctl stop prometheus && rm -rf {DIRECTORY}")

    def api(self, path: str, **parameters: object) -> Any:
        url = f"http://{LISTEN}/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(self.guest.http_get(url))["data"]

    def query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """The labels and value of each series of an instant vector."""
        series = self.api("query", query=expression)["result"]
        return [(one["metric"], float(one["value"][1])) for one in series]

    def alerts(self, name: str | None = None) -> list[dict[str, Any]]:
        """Pending and firing alerts, each with `labels`, `annotations` and `state`."""
        active = self.api("alerts")["alerts"]
        return [alert for alert in active if name in (None, alert["labels"]["alertname"])]

    def firing(self, name: str | None = None) -> list[dict[str, Any]]:
        return [alert for alert in self.alerts(name) if alert["state"] == "firing"]
