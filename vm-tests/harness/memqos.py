"""memqos in the guest: installed from its wheel, and run by its own units."""

from typing import Any, Self

import yaml
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from . import wheel
from .guest import CommandError, Guest, Result
from .node import Node

CONFIG = "/etc/memqos/config.yaml"
ADDRESS = "127.0.0.1:22570"
UNITS = "memqos-bpf.service memqos.service"
INSTALLED = "/run/harness/installed"


class Metrics:
    """One scrape. Names are as exposed, `_total` included."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._samples = [s for f in text_string_to_metric_families(text) for s in f.samples]

    def samples(self, name: str, /, **labels: str) -> list[Sample]:
        """The series that have these labels, each with `.labels` and `.value`."""
        return [s for s in self._samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name: str, /, **labels: str) -> float:
        """0 if nothing matches: to show that a counter stayed at 0, check `samples` too."""
        return sum(sample.value for sample in self.samples(name, **labels))


class Memqos:
    """`defaults` are configuration keys that outlast `reset`."""

    def __init__(self, guest: Guest, node: Node | None = None, **defaults: Any) -> None:
        self.guest, self.defaults = guest, defaults
        self._keys: dict[str, Any] = {}
        self._clean_start: object = None
        self.use(node)

    def use(self, node: Node | None) -> None:
        """Take what the configuration must say about the node from this one."""
        self.node = node
        if node:
            node.on_version_change = self._write_config

    def install(self, units: bool = True) -> Self:
        """Install the checkout as it is now. That stops a different build, if one is running."""
        self.guest.mount(wheel.environment_disk(), wheel.VENV)
        files = wheel.installed_files()
        stamp = f"{files} {units}"
        if self.guest.exists(INSTALLED) and self.guest.read(INSTALLED) == stamp:
            return self
        self.stop()
        self.guest.write("/run/harness/files.tar", files.read_bytes())
        self.guest.run(
            f"""set -e
            rm -rf {INSTALLED} {wheel.VENV}/{wheel.SITE}/memqos*
            tar -C {wheel.VENV} --no-same-owner -xf /run/harness/files.tar
            rm /run/harness/files.tar
            ln -sf {wheel.VENV}/bin/memqos /usr/local/bin/memqos
            {"memqos install-units" if units else ""}"""
        )
        self.guest.write(INSTALLED, stamp)
        return self

    def _config_text(self) -> str:
        needed = self.node.memqos_config() if self.node else {}
        return yaml.safe_dump(needed | self.defaults | self._keys)

    def _write_config(self) -> None:
        self.guest.write(CONFIG, self._config_text())

    def configure(self, **keys: Any) -> None:
        """Add keys to the configuration file, until `reset`. The daemon needs a `restart`."""
        self._keys |= keys
        self._clean_start = None
        self._write_config()

    def start(self) -> None:
        """Return once the daemon has told systemd that it is ready."""
        if not self.guest.exists(CONFIG):
            self._write_config()
        try:
            script = f"systemctl reset-failed {UNITS} 2>/dev/null; systemctl start {UNITS}"
            self.guest.run(script, timeout=300)
        except CommandError as error:
            error.add_note(self.journal(60))
            raise

    def stop(self) -> None:
        self._clean_start = None
        result = self.guest.run(f"systemctl stop {UNITS}", check=False)
        if result.returncode not in (0, 5):  # 5: not installed
            raise CommandError(result.stderr)

    def stop_enforcing(self) -> None:
        """Left running, it would correct the next scenario's pods."""
        if self._keys.get("mode") == "enforce":
            self.reset()

    def restart(self) -> None:
        self.stop()
        self.start()

    def reset(self) -> None:
        """Stop, go back to the default configuration, and forget all state."""
        self.stop()
        self._keys = {}
        self._write_config()
        self.guest.run("rm -rf /var/lib/memqos")

    def ensure_running(self) -> None:
        """Start afresh, unless the daemon, its configuration and the kubelet are all untouched."""

        def state() -> object:
            running = self.guest.run(f"systemctl show -P MainPID -P ActiveState kubelet {UNITS}")
            written = self.guest.exists(CONFIG) and self.guest.read(CONFIG)
            return running.stdout, written, self._config_text()

        if self._clean_start is None or self._clean_start != state():
            self.reset()
            self.start()
            self._clean_start = state()

    def cli(self, arguments: str, check: bool = True, timeout: float = 120) -> Result:
        return self.guest.run(f"memqos {arguments}", check, timeout)

    def metrics(self) -> Metrics:
        return Metrics(self.guest.http_get(f"http://{ADDRESS}/metrics"))

    def journal(self, lines: int | None = None, output: str = "cat") -> str:
        """What both units have logged since the guest booted."""
        units = " ".join(f"-u {unit}" for unit in UNITS.split())
        return self.guest.run(f"journalctl -q {units} -o {output} -n {lines or 'all'}").stdout
