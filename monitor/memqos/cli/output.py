"""Options and printing that the commands share. rich is imported only for text output."""

import json
import os
import re
import shutil
import signal
import sys
import textwrap
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import click
import msgspec

from memqos.units import format_bytes, printable

if TYPE_CHECKING:
    from rich.console import Console

WIDTH = 100
STYLES = {"error": "bold red", "warning": "yellow", "info": "cyan"}  # By severity.
Line = tuple[str, str | None]  # Text and its style.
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


def print_json(value: object, *, one_line: bool = False) -> None:
    """Print Structs, mappings and lists as indented JSON, in ASCII that no terminal acts on."""
    text = msgspec.json.format(msgspec.json.encode(value), indent=-1 if one_line else 2).decode()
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


class Page:
    """Lines on standard output. Whatever a terminal would act on in them is spelt out."""

    def __init__(self) -> None:
        self._console = console()
        self.is_terminal = self._console.is_terminal
        self.is_interactive = sys.stdout.isatty() and not self._console.is_dumb_terminal

    def line(self, text: str = "", style: str | None = None) -> None:
        if style and self.is_terminal:
            self._console.print(printable(text), style=style, soft_wrap=True)
        else:
            click.echo(printable(text))

    def lines(self, lines: Iterable[Line]) -> None:
        for text, style in lines:
            self.line(text, style)

    def say(self, text: str, style: str | None = None, indent: int = 0, label: str = "") -> None:
        """A paragraph. `label` goes into the indent of its first line."""
        for line in _wrap(text, self._console.width, indent):
            self.line(label + line[len(label) :], style)
            label = ""

    def heading(self, title: str) -> None:
        self.lines([("", None), (title, "bold")])

    def section(self, title: str, paragraphs: Iterable[str]) -> None:
        """Left out if it would be empty."""
        for number, paragraph in enumerate(paragraphs):
            if number == 0:
                self.heading(title)
            self.say(paragraph, indent=2)


def _wrap(text: str, width: int, indent: int = 0) -> list[str]:
    """Names and paths stay whole, so that they can be copied."""
    lines = textwrap.wrap(
        printable(text), max(width - indent, 1), break_long_words=False, break_on_hyphens=False
    )
    return [" " * indent + line for line in lines]


def warn(notes: Iterable[str]) -> None:
    for note in notes:
        click.echo("\n".join(_wrap(note, WIDTH)), err=True)


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def format_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def aligned(
    headers: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[str] = ()
) -> list[str]:
    """A table as plain lines, in which no name is split. Columns named in `right` hold figures.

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
