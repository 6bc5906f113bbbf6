"""memqos events: the incident log."""

import re
import time
from collections.abc import Iterable
from contextlib import closing, suppress
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import click

from memqos.cli.follow import LogFollower
from memqos.cli.output import Page, config_option, format_time, output_option, print_json, warn
from memqos.cli.source import complete_pod, from_option, load_snapshot, reading_the_node
from memqos.config import Config, load_config
from memqos.control import ask_daemon
from memqos.errors import MemqosError
from memqos.report.incident import Incident, IncidentKind
from memqos.report.incident_log import read_incidents
from memqos.units import quoted

_POLL_SECONDS = 0.5
_UNITS = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_AGE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) *(min|[smhd]) *")
_STYLES: dict[str, str] = {
    IncidentKind.OOM_KILL: "red",
    IncidentKind.UNEXPECTED_RECLAIM: "red",
    IncidentKind.BROKEN_PROMISE: "red",
    IncidentKind.CORRECTION: "green",
}


class _Filter(NamedTuple):
    pod: str | None
    namespace: str | None
    kinds: tuple[str, ...]
    since: float
    until: float

    def select(self, incidents: Iterable[Incident]) -> list[Incident]:
        return sorted(filter(self._admits, incidents), key=lambda each: each.time)

    def _admits(self, incident: Incident) -> bool:
        names = (incident.subject, f"{incident.namespace}/{incident.pod}", incident.pod)
        return (
            self.since <= incident.time <= self.until
            and (not self.kinds or incident.kind in self.kinds)
            and self.namespace in (None, incident.namespace)
            and (
                self.pod is None
                or any(incident.pod and fnmatchcase(name or "", self.pod) for name in names)
            )
        )


@click.command(short_help="List OOM kills, broken promises and other incidents.")
@click.option(
    "--pod",
    metavar="NAMESPACE/POD",
    shell_complete=complete_pod,
    help="Only this pod's. The namespace can be left out, and * matches anything.",
)
@click.option("-n", "--namespace", help="Only this namespace's.")
@click.option(
    "--kind",
    "kinds",
    multiple=True,
    metavar="KIND",
    type=click.Choice([kind.value for kind in IncidentKind]),
    help=f"One of {', '.join(IncidentKind)}. May be repeated.",
)
@click.option("--since", metavar="TIME", help="An age such as 1h30m, or 2026-03-01T14:30 in UTC.")
@click.option("--until", metavar="TIME", help="Likewise.")
@click.option("--last", type=click.IntRange(0), metavar="N", help="Only the last N so far.")
@click.option("-f", "--follow", is_flag=True, help="Go on to print incidents as they happen.")
@from_option
@config_option
@output_option
def command(
    pod: str | None,
    namespace: str | None,
    kinds: tuple[str, ...],
    since: str | None,
    until: str | None,
    last: int | None,
    follow: bool,
    file: Path | None,
    config: Path | None,
    output: str,
) -> None:
    """List this node's incidents, oldest first.

    In a pipe each is one line. With -f and -o json, each is one JSON object on a line.
    """
    if follow and (file or until):
        raise click.UsageError("--follow cannot be used with --from or --until.")
    snapshot = load_snapshot(file, config) if file else None
    now = snapshot.state.taken_at if snapshot else time.time()
    wanted = _Filter(
        pod,
        namespace,
        kinds,
        parse_time(since, now) if since else 0,
        parse_time(until, now) if until else float("inf"),
    )
    if snapshot:
        incidents, missing = list(snapshot.incidents), list(snapshot.missing)
    else:
        with reading_the_node():
            settings = load_config(config)
            follower = LogFollower(settings.state_dir) if follow else None
            incidents = follower.take() if follower else list(read_incidents(settings.state_dir))
        missing = _missing(settings)
    shown = wanted.select(incidents)
    shown = shown if last is None else shown[max(0, len(shown) - last) :]

    if output == "json" and not follow:
        print_json({"incidents": shown, "missing": missing})
        return
    warn(missing)
    page = Page()
    _print(page, shown, output)
    if follow:
        assert follower
        with closing(follower), suppress(KeyboardInterrupt):
            if page.is_terminal:
                warn(["Waiting for incidents. Ctrl-C ends."])
            while True:
                time.sleep(_POLL_SECONDS)
                _print(page, wanted.select(follower.take()), output)
    elif not shown:
        warn(
            [f"No incident matches, of {len(incidents)} logged." if incidents else "No incidents."]
        )


def parse_time(text: str, now: float) -> float:
    if text and not _AGE.sub("", text):
        return now - sum(float(number) * _UNITS[unit] for number, unit in _AGE.findall(text))
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise MemqosError(
            f"{quoted(text)} is not a time.",
            "Give an age such as 90s, 10m, 2h or 1d, or a date such as 2026-03-01T14:30 in UTC.",
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _missing(config: Config) -> list[str]:
    try:
        if ask_daemon(config.socket):
            return []
    except MemqosError as error:
        return [str(error)]
    return ["No daemon is running, so no new incident is logged. Start it: systemctl start memqos"]


def _print(page: Page, incidents: Iterable[Incident], output: str) -> None:
    for each in incidents:
        title = f"{format_time(each.time)} {each.kind} {each.subject or 'node'}"
        if output == "json":
            print_json(each, one_line=True)
        elif page.is_terminal:
            page.line(title, _STYLES.get(each.kind, "yellow"))
            page.say(each.message, indent=2)
        else:
            page.line(f"{title}: {each.message}")
