"""The lines of `memqos top`."""

import textwrap
from collections import Counter
from collections.abc import Sequence

from memqos.cli.output import Line, count, format_time
from memqos.kube.pod import QosClass
from memqos.policy.findings import Severity
from memqos.units import format_bytes, printable
from memqos.views.overview import Overview, Row, in_order

_BAR = 14
_FIGURES = "{:>6} {:>6} {:>6} {:<16} {:>7} {:>5} "
_FIGURES_WIDTH = len(_FIGURES.format(*[""] * 6)) + 1
_ROOM_FOR_FINDINGS = 19
_NARROWEST_NAME = 16


def head(view: Overview, width: int) -> list[Line]:
    counts = Counter(finding.severity for finding in view.findings)
    used = "" if view.usage is None else f" use {format_bytes(view.usage)}"
    used += f" of {format_bytes(view.limit)}" if used and view.limit else ""
    summary = (
        f"{view.node} at {format_time(view.taken_at)}: pods{used or ' not measured'}; "
        f"{count(counts[Severity.ERROR], 'error')}, {count(counts[Severity.WARNING], 'warning')}"
    )
    notes: list[Line] = [(summary, "bold")]
    wide = [each for each in view.findings if not each.pod]
    if wide:
        kinds = ", ".join(dict.fromkeys(each.kind for each in wide))
        style = "red" if wide[0].severity is Severity.ERROR else "yellow"
        notes.append((f"Node: {kinds} (see `memqos check`)", style))
    notes += [(note, "yellow") for note in view.missing]
    lines = [(line, s) for text, s in notes for line in textwrap.wrap(printable(text), width)]
    return [*lines, ("", None)]


def legend() -> Line:
    return "# used, under floor  + used, above it  - unused floor  ! throttle  ] limit", "dim"


def body(view: Overview, order: str, grouped: bool, width: int, shorten: bool) -> list[Line]:
    """The column headers, then the rows. What is too long is shortened, or gets a line."""
    rows = in_order(view.pods, order)
    indent = "  " * grouped
    longest = max((len(indent + printable(row.name)) for row in rows), default=0)
    spare = width - _FIGURES_WIDTH - (_ROOM_FOR_FINDINGS if shorten else len("FINDINGS"))
    name_width = max(min(longest, spare), _NARROWEST_NAME)
    titles = _FIGURES.format("USED", "FLOOR", "LIMIT", "", "RECLAIM", "STALL")
    lines: list[Line] = [(f"{'POD':<{name_width}} {titles}FINDINGS", "bold")]

    def add(row: Row) -> None:
        name = indent + printable(row.name)
        style = "red" if row.errors else "yellow" if row.warnings else None
        if len(name) > name_width and shorten:
            # The end of a name is what tells replicas apart.
            name = f"{name[: name_width - 7]}~{name[-6:]}"
        elif len(name) > name_width:
            lines.append((name, style))
            name = ""
        start = f"{name:<{name_width}} {_figures([row], _compact(row.limit), bar(row))}"
        notes, room = [*row.errors, *row.warnings], width - len(start)
        if notes and room < _ROOM_FOR_FINDINGS and not shorten:
            lines.append((start.rstrip(), style))
            start = indent + "  "
        lines.append(((start + _fit(notes, width - len(start))).rstrip(), style))

    for qos_class in QosClass if grouped else (None,):
        members = [row for row in rows if qos_class in (None, row.qos_class)]
        if qos_class and members:
            title = f"{qos_class} ({len(members)})"
            lines.append((f"{title:<{name_width}} {_figures(members, '', '')}".rstrip(), "bold"))
        for row in members:
            add(row)
    return lines if rows else [*lines, ("No pod is running.", None)]


def bar(row: Row) -> str:
    """Scaled to the limit. Without one, it is open-ended and scaled to what it has to show."""
    scale = row.limit or max(row.usage, row.floor, row.high or 0, 1)

    def cells(size: int) -> int:
        return max(0, min(_BAR, max(round(_BAR * size / scale), size > 0)))

    used, floor = cells(row.usage), cells(row.floor)
    marks = "#" * min(used, floor) + "+" * (used - floor) + "-" * (floor - used)
    marks = marks.ljust(_BAR, ".")
    if row.high is not None and (line := max(cells(row.high), 1)):
        marks = f"{marks[: line - 1]}!{marks[line:]}"
    return f"[{marks}{']' if row.limit else ' '}"


def _figures(rows: Sequence[Row], limit: str, picture: str) -> str:
    reclaim, stall = "?", "?"
    if rows[0].reclaim_rate is not None:
        rate = int(sum(row.reclaim_rate or 0 for row in rows))
        reclaim = f"{_compact(rate)}/s" if rate else "0"
    if rows[0].stall_rate is not None:
        stall = f"{sum(row.stall_rate or 0 for row in rows):.0%}"
    used, floor = sum(row.usage for row in rows), sum(row.floor for row in rows)
    return _FIGURES.format(_compact(used), _compact(floor or None), limit, picture, reclaim, stall)


def _compact(size: int | None) -> str:
    """As in a manifest: 96Mi, 1.5Gi."""
    if size is None:
        return "-"
    number, unit = format_bytes(size).split()
    return (f"{float(number):.0f}" if float(number) >= 10 else number) + unit.removesuffix("B")


def _fit(notes: list[str], room: int) -> str:
    """As many as there is room for, and how many are left."""
    text = ""
    for shown in range(len(notes), 0, -1):
        text = ", ".join(notes[:shown]) + (f" +{len(notes) - shown}" if notes[shown:] else "")
        if len(text) <= room:
            break
    text = printable(text)
    return text if len(text) <= room else text[: max(room, 2) - 1] + "~"
