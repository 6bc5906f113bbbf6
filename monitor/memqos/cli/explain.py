"""memqos explain: one pod, in plain words."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from memqos.cgroups.layout import Role
from memqos.cli.output import (
    STYLES,
    Page,
    aligned,
    config_option,
    count,
    format_time,
    format_value,
    output_option,
    print_json,
)
from memqos.cli.source import complete_pod, from_option, get_snapshot
from memqos.policy.findings import Severity, amount
from memqos.policy.verdicts import UNEXPECTED, Verdict
from memqos.units import format_bytes, format_duration
from memqos.views.chain import Link, Setting
from memqos.views.explanation import Explanation, History, explain

_SHOWN_INCIDENTS = 5
_PROTECTIONS = {
    "memory.min": "Hard protection (memory.min)",
    "memory.low": "Soft protection (memory.low)",
}
_VERDICT_STYLES = {"broken": "red", "breached": "red", "harmed": "yellow", "kept": "green"}
_MEANINGS: dict[str, str] = {
    Verdict.KERNEL_BREACH: "from under the floor, although the files were right",
    Verdict.MISCONFIGURED: "from under the floor, because the files were wrong",
    Verdict.UNJUDGED: "while the promise was unknown or changing",
    Verdict.SOFT_YIELD: "from under a soft floor, as the kernel may when nothing else is left",
    Verdict.UNPROTECTED: "from under the request, which nothing reserved",
    Verdict.ABOVE_RESERVATION: "from above the request",
    Verdict.OWN_LIMIT: "because of its own limit or memory.high",
}


@click.command(short_help="Tell what a pod was promised, what it got, and what to do.")
@click.argument("pod", metavar="NAMESPACE/POD", shell_complete=complete_pod)
@from_option
@config_option
@output_option
def command(pod: str, file: Path | None, config: Path | None, output: str) -> None:
    """Tell what a pod was promised, what it got, what happened to it, and what to do.

    It works for a pod that has just died, too. The namespace can be left out if only one pod has
    the name.
    """
    story = explain(get_snapshot(file, config), pod)
    if output == "json":
        print_json(story)
        return
    page = Page()
    traits = ", ".join(filter(None, (story.qos_class, "static" * story.static, story.phase)))
    when = format_time(story.taken_at)
    page.say(f"{story.namespace}/{story.pod} ({traits}) on {story.node} at {when}", "bold")
    page.say(f"{story.verdict.title()}: {story.summary}", _VERDICT_STYLES.get(story.verdict))
    if story.chain:
        _print_protection(page, story)
        _print_usage(page, story.chain)
    _print_findings(page, story)
    if story.history:
        _print_history(page, story.history)
    _print_incidents(page, story)
    page.section("When memory runs out", _ranks(story))
    page.section("Missing", story.missing)
    calm = "Nothing is urgent. Look at the findings." if story.findings else "Nothing needs doing."
    page.section("Next step", story.next_steps or [calm])


def _label(link: Link) -> str:
    return "  " * link.depth + link.name


def _size(value: int | str | None) -> str:
    return "-" if value is None else format_value("", value)


def _mark(setting: Setting) -> str:
    if setting.severity is Severity.ERROR:
        return "<- broken"
    if setting.set_by_memqos:
        return "<- set by memqos"
    return "<- differs" if setting.promised not in (None, setting.configured) else ""


def _print_table(page: Page, headers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for line in aligned([*headers, ""], rows, right=headers[1:]):
        page.line(f"  {line}", "red" if line.endswith("broken") else None)


def _print_protection(page: Page, story: Explanation) -> None:
    own = [link for link in story.chain if link.role in (Role.POD, Role.CONTAINER)]
    for file, title in _PROTECTIONS.items():
        settings = [link.files[file] for link in own if file in link.files]
        if not any(each.promised or each.configured for each in settings):
            continue
        rows = []
        for link in story.chain:
            if each := link.files.get(file):
                used = link.usage.current if link.usage else None
                effective = (each.effective, each.effective_at_kubepods_limit)
                sizes = map(_size, (each.promised, each.configured, used, *effective))
                rows.append([_label(link), *sizes, _mark(each)])
        page.heading(title)
        headers = ("CGROUP", "PROMISED", "CONFIGURED", "USED", "EFFECTIVE", "AT KUBEPODS")
        _print_table(page, headers, rows)
        note = (
            "Of what is used, EFFECTIVE is protected when the machine runs short, and AT KUBEPODS "
            "when the pods reach the limit that they share."
        )
        if any((each.effective or 0) > amount(each.configured) for each in settings):
            note += (
                " What exceeds CONFIGURED is a share of a parent's spare protection, and goes when "
                "a neighbour claims it."
            )
        page.say(note, "dim", indent=2)


def _print_usage(page: Page, chain: Sequence[Link]) -> None:
    rows = []
    for link in chain:
        use = link.usage
        sizes = (use.current, use.anon, use.cache, use.shmem) if use else (None,) * 4
        ceilings = [link.files.get(file) for file in ("memory.high", "memory.max")]
        mark = min(filter(None, (_mark(each) for each in ceilings if each)), default="")
        limits = (each.configured if each else None for each in ceilings)
        rows.append([_label(link), *map(_size, (*sizes, *limits)), mark])
    page.heading("Usage")
    _print_table(page, ("CGROUP", "USED", "ANON", "CACHE", "SHMEM", "THROTTLE", "LIMIT"), rows)


def _print_findings(page: Page, story: Explanation) -> None:
    names = {link.cgroup: link.name for link in story.chain}
    if story.findings:
        page.heading("Findings")
    for each in story.findings:
        place = names.get(each.cgroup or "") or each.container or ("pod" if each.pod else "node")
        page.say(f"{each.severity}: {each.kind} ({place})", STYLES[each.severity], indent=2)
        is_next = each.severity is Severity.ERROR or each.remedy in story.next_steps
        remedy = "" if is_next else f" Remedy: {each.remedy}"
        page.say(each.message + remedy, indent=4)


def _print_history(page: Page, history: History) -> None:
    page.heading(f"Reclaim in the last {format_duration(history.recent_seconds)}")
    if not history.recent_reclaim:
        page.say("Not traced." if history.recent_reclaim is None else "None.", indent=2)
    for verdict, size in sorted((history.recent_reclaim or {}).items(), key=lambda each: -each[1]):
        line = f"{format_bytes(size):>9}  {verdict}: {_MEANINGS.get(verdict, 'see the manual')}"
        page.line(f"  {line}", "red" if verdict in UNEXPECTED else None)

    stalled, throttled = (
        "not traced" if seconds is None else format_duration(seconds)
        for seconds in (history.stalled_seconds, history.throttled_seconds)
    )
    page.section(
        f"Since the daemon started, {format_duration(history.watched_seconds)} ago",
        [f"Stalled in reclaim: {stalled}. Throttled: {throttled}. OOM kills: {history.oom_kills}."],
    )


def _print_incidents(page: Page, story: Explanation) -> None:
    if story.incidents:
        page.heading("Incidents")
    if (hidden := len(story.incidents) - _SHOWN_INCIDENTS) > 0:
        page.say(f"{count(hidden, 'earlier one')}: see `memqos events`.", "dim", indent=2)
    for each in story.incidents[-_SHOWN_INCIDENTS:]:
        age = format_duration(max(0, round(story.taken_at - each.time)))
        place = each.container or ("pod" if each.pod else "node")
        page.say(f"{age} ago: {each.kind} ({place})", indent=2)
        page.say(each.message, indent=4)


def _ranks(story: Explanation) -> Iterator[str]:
    if rank := story.eviction_rank:
        yield f"Eviction by the kubelet: number {rank.position} of {count(rank.of, 'pod')}."
    elif story.critical and story.kill_ranks:
        yield "Eviction by the kubelet: never, as it is a critical pod."
    for name, rank in story.kill_ranks.items():
        yield (
            f"OOM kill by the kernel: {name} is about number {rank.position} of "
            f"{count(rank.of, 'container')}."
        )
