"""memqos attach: load and pin the BPF programs. memqos-bpf.service runs this."""

from pathlib import Path

import click

from memqos.cli.output import config_option
from memqos.config import load_config
from memqos.tracing.attach import attach


@click.command(hidden=True)
@config_option
def command(config: Path | None) -> None:
    """Load the BPF programs and leave them pinned."""
    attached = attach(load_config(config))
    click.echo(f"Tracing with {attached.loader} and {attached.probes}.")
