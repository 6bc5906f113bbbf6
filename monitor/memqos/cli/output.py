"""Options and printing that the commands share. rich is imported only for text output."""

import json
import os
import re
import shutil
import signal
import sys
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click
import msgspec

from memqos.units import format_bytes, printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

WIDTH = 100
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]+")

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="Output format.",
)
config_option = click.option(
    "--config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The memqos configuration.  [default: /etc/memqos/config.yaml]",
)


def print_json(value: object) -> None:
    """Print Structs, mappings and lists as indented JSON, in ASCII that no terminal acts on."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=2).decode()
    click.echo(_BEYOND_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text))


def leave_broken_pipe() -> NoReturn:
    """End as a process killed by SIGPIPE does: silently, and with no status of our own."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(128 + signal.SIGPIPE)


def console() -> "Console":
    """A console that takes text literally. It honours NO_COLOR, and is plain in a pipe."""
    from rich.console import Console

    class PipeAwareConsole(Console):
        def on_broken_pipe(self) -> None:
            leave_broken_pipe()

    width = min(shutil.get_terminal_size((WIDTH, 0)).columns, WIDTH)
    return PipeAwareConsole(markup=False, highlight=False, emoji=False, width=width)


def table(
    headers: Sequence[str], rows: Iterable[Sequence[object]] = (), *, right: Collection[str] = ()
) -> "Table":
    """A borderless table of printable cells. Columns named in `right` hold figures."""
    from rich.table import Table
    from rich.text import Text

    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        is_figure = header in right
        result.add_column(
            header, justify="right" if is_figure else "left", no_wrap=is_figure, overflow="fold"
        )
    for row in rows:
        result.add_row(*(each if isinstance(each, Text) else printable(str(each)) for each in row))
    return result


def aligned(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[str] = ()
) -> list[str]:
    """Like `table`, as plain lines: far quicker for thousands of rows, and no name is ever split.

    A first cell that is too long gets a line of its own.
    """
    from rich.cells import cell_len

    lines = [list(headers), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    room = max(WIDTH - sum(width + 2 for width in widths[1:]), len(headers[0]))
    widths[0] = max(size for line in lines if (size := cell_len(line[0])) <= room)
    result = []
    for line in lines:
        if cell_len(line[0]) > room:
            result.append(line[0])
            line[0] = ""
        padded = []
        for header, cell, width in zip(headers, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            padded.append(padding + cell if header in right else cell + padding)
        result.append("  ".join(padded).rstrip())
    return result


def format_value(file: str, value: int | str) -> str:
    """A cgroup file's value for people: sizes in units, and the rest as it is."""
    is_size = file not in ("memory.oom.group", "oom_score_adj")
    return format_bytes(value) if is_size and isinstance(value, int) and value else str(value)
