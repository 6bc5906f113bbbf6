"""Printing what `apply` and `undo` did."""

from collections.abc import Sequence

from memqos.cli.output import console, format_value, print_json
from memqos.enforce.writer import Outcome
from memqos.policy.corrections import EXPLANATIONS
from memqos.units import printable


def print_outcomes(
    outcomes: Sequence[Outcome],
    notes: Sequence[str],
    names: dict[str, str],
    output: str,
    dry_run: bool,
) -> None:
    """`names` gives cgroups shorter names than their paths."""
    if output == "json":
        changes = [
            {
                "cgroup": each.correction.cgroup,
                "file": each.correction.file,
                "old": each.correction.old,
                "new": each.correction.new,
                "reason": each.correction.reason,
                "result": "planned" if dry_run and each.took_effect else each.result,
                "note": each.note,
            }
            for each in outcomes
        ]
        print_json({"changes": changes, "withheld": notes})
        return

    screen = console()
    for each in outcomes:
        change = each.correction
        verb = ("would set" if dry_run else "set") if each.took_effect else each.result
        old, new = (format_value(change.file, value) for value in (change.old, change.new))
        what = f"{old} -> {new}" if old != new else f"{new}, in systemd too"
        name = printable(names.get(change.cgroup, change.cgroup))
        screen.print(
            f"{verb} {name} {change.file}: {what}", style=None if each.took_effect else "red"
        )
        why = f"Because {EXPLANATIONS[change.reason]}. " if each.took_effect else ""
        screen.print(f"  {why}{each.note}".rstrip(), style="dim")
    for note in notes:
        screen.print(f"Withheld: {printable(note)}", style="yellow")
    if not outcomes and not notes:
        screen.print("Nothing to change.")
