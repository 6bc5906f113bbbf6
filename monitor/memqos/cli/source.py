"""Where a read-only command gets its node from: this machine, or a snapshot file."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from memqos.documents import read_bytes, read_stream
from memqos.errors import MemqosError

# The rest is imported when it is needed, so that an offline plan stays quick.
if TYPE_CHECKING:
    from memqos.snapshot import Snapshot

_POD_NAME = re.compile(r"[a-z0-9.-]+/[a-z0-9.-]+")

from_option = click.option(
    "--from",
    "file",
    type=click.Path(dir_okay=False, allow_dash=True, readable=False, path_type=Path),
    help="Read a file from `memqos snapshot` instead of this node.",
)


def load_snapshot(file: Path, config: Path | None) -> "Snapshot":
    from memqos.snapshot_file import decode_snapshot

    if config:
        raise click.UsageError("A snapshot brings its own configuration: leave out --config.")
    if str(file) == "-":
        return decode_snapshot(read_stream(sys.stdin.buffer), "Standard input")
    return decode_snapshot(read_bytes(file), str(file))


def get_snapshot(
    file: Path | None, config: Path | None, *, usage: bool = True, incidents: bool = True
) -> "Snapshot":
    from memqos.config import load_config
    from memqos.snapshot import take_snapshot

    if file:
        return load_snapshot(file, config)
    with reading_the_node():
        return take_snapshot(load_config(config), usage=usage, incidents=incidents)


@contextmanager
def reading_the_node() -> Iterator[None]:
    """Tell a user who is not root that this is what stands in the way."""
    try:
        yield
    except (MemqosError, PermissionError) as error:
        cause: BaseException | None = error
        while cause and not isinstance(cause, PermissionError):
            cause = cause.__cause__ or cause.__context__
        if not isinstance(cause, PermissionError) or os.geteuid() == 0:
            raise
        raise MemqosError(
            f"You are not root, and cannot read {cause.filename or 'a file'}.",
            "Run it with sudo: memqos reads the kubelet's files and credentials, and its state.",
        ) from error


def complete_pod(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    from memqos.views.names import known_pods

    file, config = context.params.get("file"), context.params.get("config")
    try:
        pods = {} if str(file) == "-" else known_pods(get_snapshot(file, config, usage=False))
    except (MemqosError, click.UsageError, OSError):
        return []
    # A shell puts these on the command line unquoted.
    names = sorted("/".join(name) for name in pods)
    return [name for name in names if name.startswith(typed) and _POD_NAME.fullmatch(name)]
