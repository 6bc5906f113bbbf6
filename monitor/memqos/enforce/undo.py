"""Putting back what memqos changed. This needs the journal and the tree, and no kubelet."""

from collections.abc import Iterator

from memqos.cgroups.files import Mount
from memqos.cgroups.layout import Role, locate_names
from memqos.cgroups.tree import read_cgroup
from memqos.enforce.journal import Entry, Journal
from memqos.enforce.writer import Outcome, Result, Writer
from memqos.policy.corrections import Correction, Reason, in_safe_order
from memqos.policy.findings import show


def undo(mount: Mount, journal: Journal, dry_run: bool = False) -> Iterator[Outcome]:
    """The caller holds the journal's lock. What is skipped is dropped from the journal too."""
    restorable: dict[Correction, Entry] = {}
    for entry in list(journal.entries.values()):
        cgroup = read_cgroup(mount, entry.cgroup, _kubepods(entry.cgroup))
        actual = cgroup.values.get(entry.file) if cgroup and cgroup.id == entry.cgroup_id else None
        if actual is not None:
            back = Correction(
                entry.cgroup_id, entry.cgroup, entry.file, actual, entry.original, Reason.UNDO
            )
            if not (obstacle := _obstacle(entry, actual)):
                restorable[back] = entry
                continue
            yield Outcome(back, Result.SKIPPED, obstacle)
        if not dry_run:
            journal.close(entry.key)

    writer = Writer(mount, journal)
    for back in in_safe_order(restorable):
        entry = restorable[back]
        if dry_run:
            yield Outcome(back, Result.APPLIED)
            continue
        outcome = writer.restore(back, _kubepods(entry.cgroup), entry.original_property)
        if outcome.result is Result.APPLIED:
            journal.close(entry.key)
        yield outcome


def _obstacle(entry: Entry, actual: int | str) -> str:
    if entry.file == "memory.high":
        return "Lowering memory.high would throttle it at once. A container restart resets it."
    if entry.left(actual) or actual in (entry.original, entry.original_property):
        return ""
    return f"Someone has changed it since memqos set {show(entry.new)}."


def _kubepods(path: str) -> str:
    """The topmost kubepods on the path: a pod can make others only below it."""
    names = path.split("/")
    for depth, name in enumerate(names):
        if locate_names("", name).role is Role.KUBEPODS:
            return "/".join(names[: depth + 1])
    return path
