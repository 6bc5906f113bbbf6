"""memqos detach: remove every pin."""

import click

from memqos.tracing.pins import detach


@click.command()
def command() -> None:
    """Remove memqos's BPF programs and maps from the kernel.

    Stop the daemon first: what it has not yet read is lost.
    """
    click.echo("Detached." if detach() else "Nothing was attached.")
