"""memqos undo: put back what memqos changed."""

import sys
from pathlib import Path

import click

from memqos.cgroups.files import find_mount
from memqos.cli.changes import print_outcomes
from memqos.cli.output import config_option, output_option
from memqos.config import load_config
from memqos.control import ask_daemon
from memqos.enforce.journal import Journal
from memqos.enforce.undo import undo
from memqos.enforce.writer import Result
from memqos.errors import MemqosError
from memqos.tracing.pins import require_root


@click.command()
@config_option
@output_option
@click.option("--dry-run", is_flag=True, help="Show the changes, and make none.")
def command(config: Path | None, output: str, dry_run: bool) -> None:
    """Put back every value that is still as memqos left it, and list the rest.

    Exits with 1 if a change failed.
    """
    settings = load_config(config)
    require_root("read its journal and write to cgroups")
    daemon = ask_daemon(settings.socket)
    if daemon and daemon.mode == "enforce" and not dry_run:
        raise MemqosError(
            "The daemon is enforcing, and would make its changes again.",
            "Set `mode: observe` and restart it, or stop it, and then undo.",
        )
    journal = Journal(settings.state_dir)
    with journal.locked(wait=True):
        journal.reload()
        outcomes = list(undo(find_mount(settings.cgroup_mount), journal, dry_run))
    print_outcomes(outcomes, (), {}, output, dry_run)
    sys.exit(any(each.result is Result.FAILED for each in outcomes))
