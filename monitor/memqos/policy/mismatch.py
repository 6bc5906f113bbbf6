"""Why a file differs from what is expected: drift, or something that the kubelet is known to do."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from memqos.cgroups.layout import Role, unit_name
from memqos.cgroups.tree import Cgroup
from memqos.node import NodeState, Write
from memqos.policy.findings import PROTECTION_FILES, Finding, Kind, Severity, amount, blame, show

APPLY = "Run `memqos apply`"
_QOS_FILES = (*PROTECTION_FILES, "memory.high")
# Those through which the kubelet's own changes arrive.
KUBELET_WRITERS = ("kubelet", "systemd", "runc", "crun", "k3s", "k3s-server", "k3s-agent")


class Expectation(NamedTuple):
    cgroup: Cgroup
    file: str
    value: int | str
    set_by_memqos: bool = False


class History(NamedTuple):
    predates_policy: bool = False  # It may have been made under other kubelet settings.
    resized: bool = False
    write: Write | None = None

    def was_lowered_from(self, value: int) -> bool:
        return self.write is not None and amount(self.write.before) >= value


def explain_mismatch(
    expectation: Expectation, history: History, subject: dict[str, Any], state: NodeState
) -> Finding:
    cgroup, file, expected, _ = expectation
    actual = cgroup.values[file]
    # A write that took the expected value away is the cause. Others only built the cgroup.
    write = history.write if history.write and history.write.before == expected else None
    kind, severity, consequence, remedy = _classify(expectation, history._replace(write=write))
    return Finding(
        kind=kind,
        severity=Severity.WARNING if state.kubelet.doubtful_files else severity,
        **subject,
        cgroup=cgroup.path,
        file=file,
        expected=expected,
        actual=actual,
        message=f"{file} is {show(actual)}, not {show(expected)}{consequence}.{blame(write)}",
        remedy=remedy,
        writer=write,
    )


def _classify(expectation: Expectation, history: History) -> tuple[Kind, Severity, str, str]:
    cgroup, file, expected, set_by_memqos = expectation
    actual = amount(cgroup.values[file])
    surplus = file in PROTECTION_FILES and actual > amount(expected)
    in_container = cgroup.place.role is Role.CONTAINER
    renew = "restart the container" if in_container else "recreate the pod"
    untouched = history.write is None and not set_by_memqos

    if untouched and history.predates_policy and file != "memory.max":
        if surplus:
            remedy = f"{APPLY}, or {renew}." if cgroup.place.pod_uid else f"{APPLY}."
            return Kind.STALE_PROTECTION, Severity.WARNING, ": left by earlier settings", remedy
        if file == "memory.high" and actual != amount("max"):
            return (
                Kind.STALE_THROTTLE,
                Severity.WARNING,
                ": left by earlier settings, and it still throttles",
                f"{APPLY} to lift it, or {renew}.",
            )
        return (
            Kind.AWAITING_RECREATION,
            Severity.WARNING,
            ": it is older than the kubelet's settings, which a kubelet restart does not apply",
            f"When convenient, {renew}.",
        )

    by_resize = untouched or (history.write and history.write.process in KUBELET_WRITERS)
    # A resize always rewrites a container's protection, but may leave the rest behind.
    left_behind = file == "memory.high" or (file in _QOS_FILES and (surplus or not in_container))
    if history.resized and by_resize and left_behind and not set_by_memqos:
        return (
            Kind.STALE_AFTER_RESIZE,
            Severity.WARNING,
            ": the kubelet did not update it when the pod was resized",
            f"{APPLY}, or {renew}.",
        )

    harmless_today = surplus or file in ("memory.oom.group", "memory.swap.max")
    correctable = file in PROTECTION_FILES or (file == "memory.high" and actual < amount(expected))
    if correctable:
        remedy = f"Stop whatever changed it. {APPLY} to put it right."
    elif cgroup.place.pod_uid:
        remedy = f"Stop whatever changed it, then {renew}."
    else:
        remedy = "Stop whatever changed it, then restart the kubelet."
    return Kind.DRIFT, Severity.WARNING if harmless_today else Severity.ERROR, "", remedy


def unit_mismatches(cgroup: Cgroup, subject: dict[str, Any], state: NodeState) -> Iterator[Finding]:
    stored, corrected = state.unit_values.get(cgroup.path, {}), state.corrected.get(cgroup.path, {})
    for file in (*_QOS_FILES, "memory.max"):
        actual = cgroup.values.get(file)
        if file in stored and actual not in (None, stored[file], corrected.get(file)):
            setting = "Memory" + file.removeprefix("memory.").title()
            yield Finding(
                kind=Kind.UNIT_PROPERTY_MISMATCH,
                severity=Severity.WARNING,
                **subject,
                cgroup=cgroup.path,
                file=file,
                expected=stored[file],
                actual=actual,
                message=f"{file} is {show(actual)}, but systemd holds {show(stored[file])}, and "
                "will write that back when any property of the unit changes.",
                remedy=f"Make them agree: {APPLY.lower()}, or "
                f"`systemctl set-property --runtime {unit_name(cgroup.path)} {setting}=VALUE`.",
            )
