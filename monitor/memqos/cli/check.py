"""memqos check: audit the node once, with no daemon and no BPF."""

import sys
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

import click

from memqos.cli.output import STYLES, Page, config_option, count, output_option, print_json, warn
from memqos.cli.source import from_option, load_snapshot, reading_the_node
from memqos.config import load_config
from memqos.errors import MemqosError
from memqos.node import NodeState
from memqos.policy.findings import Finding, Severity
from memqos.snapshot import findings_with_history
from memqos.survey import survey

_SHOWN_PER_KIND = 5


@click.command()
@click.option("--all", "show_all", is_flag=True, help="List every finding of each kind.")
@from_option
@config_option
@output_option
def command(show_all: bool, file: Path | None, config: Path | None, output: str) -> None:
    """Audit this node against what its kubelet promised.

    Exits with 0 if no finding is an error, 1 if one is, and 2 if the node could not be checked.
    """
    if file:
        snapshot = load_snapshot(file, config)
        if problem := snapshot.state.kubelet.problem:
            raise MemqosError(f"When the snapshot was taken, the promise was unknown. {problem}")
        state, findings = snapshot.state, snapshot.findings()
        warn(snapshot.missing if snapshot.daemon else ())
    else:
        with reading_the_node():
            settings = load_config(config)
            state = survey(settings)
        findings = findings_with_history(state, settings)
    if output == "json":
        print_json({"node": state.name, "kubelet": state.kubelet.version, "findings": findings})
    else:
        _print(state, findings, None if show_all else _SHOWN_PER_KIND)
    sys.exit(any(finding.severity is Severity.ERROR for finding in findings))


def _subject(finding: Finding) -> str:
    names = [name for name in (finding.namespace, finding.pod, finding.container) if name]
    return "/".join(names) or finding.cgroup or "node"


def _print(state: NodeState, findings: Sequence[Finding], limit: int | None) -> None:
    page = Page()
    for (severity, kind), group in groupby(findings, lambda each: (each.severity, each.kind)):
        alike = list(group)
        page.line(f"{severity}: {kind}", STYLES[severity])
        lines = [f"{_subject(each)}: {each.message}" for each in alike[:limit]]
        if len(lines) < len(alike):
            lines.append(f"... and {len(alike) - len(lines)} more; --all lists them.")
        for line in (*lines, *dict.fromkeys(f"Remedy: {each.remedy}" for each in alike[:limit])):
            page.say(line, indent=2)
        page.line()

    counts = Counter(finding.severity for finding in findings)
    page.say(
        f"{state.name}: kubelet {state.kubelet.version}, {count(len(state.pods), 'pod')}, "
        f"{count(counts[Severity.ERROR], 'error')}, {count(counts[Severity.WARNING], 'warning')}."
    )
