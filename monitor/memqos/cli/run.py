"""memqos run."""

import os
import sys
from pathlib import Path

import click

from memqos.cli.output import config_option


@click.command()
@config_option
def command(config: Path | None) -> None:
    """Trace this node, serve metrics and log incidents."""
    # A fresh interpreter, so that the daemon does not carry the command-line libraries.
    os.execv(
        sys.executable,
        [sys.executable, "-P", "-m", "memqos.daemon", *([str(config)] if config else [])],
    )
