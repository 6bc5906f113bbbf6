"""memqos snapshot: a node in one file."""

import re
import sys
import time
from pathlib import Path

import click

from memqos.cli.output import config_option, count, output_option, print_json, warn
from memqos.cli.source import get_snapshot
from memqos.snapshot_file import encode_snapshot, save_snapshot
from memqos.units import format_bytes, printable


@click.command(short_help="Save this node to a file, to examine elsewhere.")
@click.argument(
    "file",
    required=False,
    type=click.Path(dir_okay=False, allow_dash=True, readable=False, path_type=Path),
)
@config_option
@output_option
def command(file: Path | None, config: Path | None, output: str) -> None:
    """Save this node to FILE, which check, explain, top, events and plan read with --from.

    FILE defaults to memqos-NODE-TIME.json, and - is standard output. It holds names, sizes and
    incidents, and no environment variables, command lines or credentials.
    """
    if str(file) == "-" and sys.stdout.isatty():
        raise click.UsageError("A snapshot is not for a terminal. Redirect it, or name a file.")
    snapshot = get_snapshot(None, config)
    state, data = snapshot.state, encode_snapshot(snapshot)
    warn(snapshot.missing)
    if str(file) == "-":
        click.echo(data, nl=False)
        return
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(state.taken_at))
    file = file or Path(re.sub(r"[^\w.-]", "_", f"memqos-{state.name[:100]}-{stamp}.json"))
    save_snapshot(data, file)
    pods, incidents, name = len(state.pods), len(snapshot.incidents), printable(str(file))
    if output == "json":
        sizes = {"bytes": len(data), "pods": pods, "incidents": incidents}
        print_json({"file": name, **sizes, "missing": snapshot.missing})
    else:
        click.echo(
            f"Wrote {name}: {count(pods, 'pod')}, {count(incidents, 'incident')}, "
            f"{format_bytes(len(data))}."
        )
