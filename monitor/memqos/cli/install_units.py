"""memqos install-units: put the systemd units in place for an install from a wheel or git."""

import subprocess
import sys
from pathlib import Path

import click

from memqos.errors import MemqosError

_PACKAGE = Path(__file__).parents[1]
_PACKAGED_COMMAND = "/usr/bin/memqos"


@click.command()
@click.option(
    "--directory",
    type=click.Path(file_okay=False, path_type=Path),
    default="/etc/systemd/system",
    show_default=True,
    help="Where to write the units.",
)
@click.option("--reload/--no-reload", default=True, help="Have systemd read them.")
def command(directory: Path, reload: bool) -> None:
    """Install the systemd units, set to run this copy of memqos."""
    source = _PACKAGE / "systemd_units"
    if not source.is_dir():
        source = _PACKAGE.parents[1] / "systemd"
    try:
        directory.mkdir(parents=True, exist_ok=True)
        for unit in sorted(source.iterdir()):
            text = unit.read_text().replace(_PACKAGED_COMMAND, f'"{sys.executable}" -P -m memqos')
            (directory / unit.name).write_text(text)
            click.echo(f"Wrote {directory / unit.name}")
        if reload:
            subprocess.run(["systemctl", "daemon-reload"], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise MemqosError(
            f"Cannot install the units: {error}.", "Run this as root, on a machine with systemd."
        ) from error
    click.echo("Start it with: systemctl enable --now memqos")
