"""memqos check: audit the node once, with no daemon and no BPF."""

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import click

from memqos.cli.output import config_option, console, output_option, print_json
from memqos.config import load_config
from memqos.node import NodeState
from memqos.policy.audit import audit, in_reading_order
from memqos.policy.findings import Finding, Severity
from memqos.survey import survey
from memqos.units import printable

STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "yellow", Severity.INFO: "cyan"}
_SHOWN_PER_KIND = 5


@click.command()
@config_option
@output_option
@click.option("--all", "show_all", is_flag=True, help="List every finding of each kind.")
def command(config: Path | None, output: str, show_all: bool) -> None:
    """Audit this node against what its kubelet promised.

    Exits with 0 if no finding is an error, 1 if one is, and 2 if the node could not be checked.
    """
    settings = load_config(config)
    state = survey(settings)
    findings = in_reading_order(f for f in audit(state, settings).findings if not f.patience)
    if output == "json":
        print_json({"node": state.name, "kubelet": state.kubelet.version, "findings": findings})
    else:
        _print(state, findings, None if show_all else _SHOWN_PER_KIND)
    sys.exit(any(finding.severity is Severity.ERROR for finding in findings))


def subject(finding: Finding) -> str:
    names = [name for name in (finding.namespace, finding.pod, finding.container) if name]
    return printable("/".join(names) or finding.cgroup or "node")


def _print(state: NodeState, findings: Sequence[Finding], limit: int | None) -> None:
    from rich.padding import Padding

    screen = console()
    for (severity, kind), group in groupby(findings, lambda each: (each.severity, each.kind)):
        alike = list(group)
        screen.print(f"{severity}: {kind}", style=STYLES[severity])
        lines = [f"{subject(each)}: {each.message}" for each in alike[:limit]]
        if len(lines) < len(alike):
            lines.append(f"... and {len(alike) - len(lines)} more; --all lists them.")
        lines += dict.fromkeys(f"Remedy: {each.remedy}" for each in alike[:limit])
        screen.print(Padding("\n".join(lines), (0, 0, 1, 2), expand=False))

    counts = Counter(finding.severity for finding in findings)
    errors, warnings = counts[Severity.ERROR], counts[Severity.WARNING]
    screen.print(
        f"{printable(state.name)}: kubelet {printable(state.kubelet.version)}, "
        f"{_count(len(state.pods), 'pod')}, {_count(errors, 'error')}, "
        f"{_count(warnings, 'warning')}."
    )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
