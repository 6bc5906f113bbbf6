"""memqos doctor: what works on this node, what does not, and the remedy."""

import sys
from pathlib import Path

import click

from memqos.cli.doctor_node import Check, Outcome, examine_node, examine_service, failure
from memqos.cli.doctor_tracing import examine_tracing
from memqos.cli.output import Page, config_option, count, output_option, print_json
from memqos.config import load_config
from memqos.errors import MemqosError

_STYLES = {Outcome.OK: "green", Outcome.WARNING: "yellow", Outcome.FAILED: "bold red"}
_INDENT = 25


@click.command(short_help="Test whether memqos can do its job on this node.")
@config_option
@output_option
def command(config: Path | None, output: str) -> None:
    """Test the kernel, the loader, privileges, the kubelet, the API server and the daemon.

    It changes nothing. Exits with 1 if the daemon is not doing its job or could not do it.
    """
    try:
        settings = load_config(config)
    except (MemqosError, OSError) as error:
        checks = [failure("configuration", error)]
    else:
        checks = [
            Check("configuration", Outcome.OK, f"Valid, with mode: {settings.mode}."),
            *examine_node(settings),
            *examine_tracing(settings),
            *examine_service(settings),
        ]
    failed = sum(check.outcome is Outcome.FAILED for check in checks)
    if output == "json":
        print_json({"ok": not failed, "checks": checks})
    else:
        _print(checks, failed)
    sys.exit(bool(failed))


def _print(checks: list[Check], failed: int) -> None:
    page = Page()
    for check in checks:
        label = f"{check.outcome:<8} {check.name}".ljust(_INDENT)
        page.say(check.detail, _STYLES.get(check.outcome), _INDENT, label)
        if check.remedy:
            page.say(f"Remedy: {check.remedy}", indent=_INDENT)
    page.line()
    page.line(f"{count(failed, 'check')} failed." if failed else "memqos can do its job here.")
