"""memqos top: every pod's memory, live."""

import sys
import time
from pathlib import Path

import click
from msgspec import structs

from memqos.cli.output import WIDTH, Line, Page, config_option, output_option, print_json
from memqos.cli.source import from_option, get_snapshot
from memqos.cli.top_text import body, head, legend
from memqos.errors import MemqosError
from memqos.views.overview import ORDERS, Overview, in_order, overview

# Without a daemon, each look asks the API server for the node's pods.
_SECONDS_WITHOUT_DAEMON = 10
# A look is followed by a pause at least this many times as long: the node may be struggling.
_PAUSE_FACTOR = 4
_SORT_KEYS = {order[0]: order for order in ORDERS}
_HELP = "[q]uit [c]lasses  Sort: " + " ".join(f"[{o[0]}]{o[1:]}" for o in ORDERS)


@click.command(short_help="Show every pod's memory, live.")
@click.option(
    "--sort",
    type=click.Choice(list(ORDERS)),
    default="findings",
    show_default=True,
    help="`limit` is the share of its limit that a pod uses.",
)
@click.option("--flat", is_flag=True, help="Do not group pods by class.")
@click.option("-n", "--namespace", help="Only this namespace's pods.")
@click.option(
    "--interval",
    type=click.IntRange(1, 3600),
    metavar="SECONDS",
    default=2,
    show_default=True,
    help="Time between refreshes.",
)
@click.option("--once", is_flag=True, help="Print once, as in a pipe.")
@from_option
@config_option
@output_option
def command(
    sort: str,
    flat: bool,
    namespace: str | None,
    interval: int,
    once: bool,
    file: Path | None,
    config: Path | None,
    output: str,
) -> None:
    """Show each pod's usage against its floor, throttle line and limit, with reclaim and findings.

    The first letter of an order sorts by it, c turns grouping by class off and on, and q quits.
    """
    session = _Session(file, config, namespace, interval, sort, not flat)
    view = session.view
    if output == "json":
        print_json(structs.replace(view, pods=in_order(view.pods, sort)))
    elif once or not (sys.stdin.isatty() and Page().is_interactive):
        page = Page()
        header, *rows = body(view, sort, not flat, WIDTH, shorten=False)
        page.lines([*head(view, WIDTH), header, *rows, ("", None), legend()])
    else:
        from memqos.cli.terminal import run_full_screen

        run_full_screen(session)


class _Session:
    def __init__(
        self,
        file: Path | None,
        config: Path | None,
        namespace: str | None,
        interval: int,
        order: str,
        grouped: bool,
    ) -> None:
        self._file, self._config, self._namespace = file, config, namespace
        self._interval, self._order, self._grouped = interval, order, grouped
        self._scroll, self._page = 0, 1
        self.due_at: float | None = None
        self.view = self._look()

    def refresh(self) -> None:
        try:
            self.view = self._look()
        except MemqosError as error:
            self.view = structs.replace(self.view, missing=[f"This view is old. {error}"])
            self.due_at = time.monotonic() + _SECONDS_WITHOUT_DAEMON

    def press(self, key: str) -> None:
        steps = {"down": 1, "j": 1, "up": -1, "k": -1, "home": -self._scroll}
        steps |= {"next": self._page, " ": self._page, "previous": -self._page}
        steps["end"] = len(self.view.pods) + self._page
        if key in steps:
            self._scroll += steps[key]
        elif key in _SORT_KEYS:
            self._order, self._scroll = _SORT_KEYS[key], 0
        elif key == "c":
            self._grouped, self._scroll = not self._grouped, 0

    def draw(self, width: int, height: int) -> list[Line]:
        header, *rows = body(self.view, self._order, self._grouped, width, shorten=True)
        top = [*head(self.view, width), header]
        self._page = room = max(1, height - len(top) - 3)
        self._scroll = first = max(0, min(self._scroll, len(rows) - room))
        shown = rows[first : first + room]
        place = f"Sorted by {self._order}."
        if len(rows) > room:
            place += f" Lines {first + 1} to {first + len(shown)} of {len(rows)}; arrows scroll."
        blank: list[Line] = [("", None)] * (room - len(shown))
        return [*top, *shown, *blank, (place, "dim"), legend(), (_HELP, "reverse")]

    def _look(self) -> Overview:
        began = time.monotonic()
        snapshot = get_snapshot(self._file, self._config, incidents=False)
        view = overview(snapshot)
        if not self._file:
            now, least = time.monotonic(), 0 if snapshot.daemon else _SECONDS_WITHOUT_DAEMON
            self.due_at = now + max(self._interval, least, _PAUSE_FACTOR * (now - began))
        pods = [row for row in view.pods if self._namespace in (None, row.namespace)]
        return structs.replace(view, pods=pods)
