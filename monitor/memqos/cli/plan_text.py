"""`memqos plan` for people."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from memqos.cli.output import aligned, console, format_value
from memqos.kube.pod import Pod
from memqos.kube.settings import KubeletSettings
from memqos.policy.forecast import Forecast
from memqos.policy.promise import Values
from memqos.policy.transition import Applied, Change, Transition
from memqos.policy.versions import Policy, format_version
from memqos.units import format_bytes, printable

_COLUMNS = {"MIN": "memory.min", "LOW": "memory.low", "HIGH": "memory.high", "MAX": "memory.max"}
_FIGURES = (*_COLUMNS, "SWAP", "CPU", "OOM ADJ", "PRIORITY", "REQUEST", "NOW", "THEN")
_ORDER_LENGTH = 20
_CHANGE_HEADINGS: dict[Applied, str] = {
    "kubelet_restart": "These change when the kubelet restarts",
    "container_restart": "These running containers keep their old values until they restart",
    "pod_recreation": "These pods keep their old values until they are recreated",
    "never": "These keep their old values, which the new kubelet never writes",
}


def print_plan(
    plan: Forecast, transition: Transition | None, warnings: list[str], skipped: dict[str, int]
) -> None:
    out = console()
    machine = plan.machine
    out.print(f"Kubelet {_describe(plan.settings)}", style="bold")
    out.print(
        f"{format_bytes(machine.capacity)} of memory, "
        f"{format_bytes(plan.settings.allocatable(machine.capacity))} after reservations, "
        f"{format_bytes(machine.page_size)} pages."
    )
    node = plan.node
    levels = {"kubepods": node.kubepods, "burstable": node.burstable, "besteffort": node.besteffort}
    rows = [
        [name, *_cells(values, _COLUMNS)]
        for name, values in (levels | node.reserved).items()
        if values
    ]
    _section(out, "", ["CGROUP", *_COLUMNS], rows)
    _print_pods(out, plan)
    _print_orders(out, plan)
    if transition:
        _print_transition(out, transition)
    if skipped or warnings:
        out.print()
    if skipped:
        out.print(f"Skipped: {', '.join(f'{count} {kind}' for kind, count in skipped.items())}.")
    for warning in warnings:
        out.print(f"Warning: {printable(warning)}", style="yellow", soft_wrap=True)


def _describe(settings: KubeletSettings) -> str:
    version = format_version(settings.version)
    if not settings.memory_qos:
        return f"{version}: Memory QoS off."
    protection = {Policy.NONE.value: "no protection", Policy.LEGACY.value: "memory.min for all"}
    factor = settings.throttling_factor
    return (
        f"{version}: Memory QoS on, "
        f"{protection.get(settings.reservation_policy, printable(settings.reservation_policy))}, "
        f"{'no throttling' if factor is None else f'throttling factor {factor}'}."
    )


def _section(out: Console, title: str, headers: list[str], rows: Sequence[list[str]]) -> None:
    if rows:
        out.print()
        if title:
            out.print(f"{title}:")
        heading, *lines = aligned(headers, rows, right=_FIGURES)
        out.out(heading, style="bold")
        out.out("\n".join(lines))


def _cells(values: Values, columns: dict[str, str]) -> list[str]:
    return [format_value(file, values[file]) if file in values else "" for file in columns.values()]


def _name(pod: Pod) -> str:
    return f"{pod.namespace}/{pod.name}"


def _print_pods(out: Console, plan: Forecast) -> None:
    columns = dict(_COLUMNS)
    if plan.machine.swap:
        columns["SWAP"] = "memory.swap.max"
    columns["OOM ADJ"] = "oom_score_adj"

    def rows() -> Iterator[list[str]]:
        for each in plan.workloads:
            pod = each.pod
            count = f" x{each.replicas}" if each.replicas != 1 else ""
            ended = "" if pod.active else f" ({pod.phase})"
            share = f"{each.cpu_share:.1%}" if each.cpu_share else ""
            values = _cells(each.promise.pod, columns)
            yield [_name(pod) + count + ended, pod.qos_class, share, *values]
            for container in pod.containers:
                kind = "" if container.kind == "app" else f" ({container.kind})"
                values = _cells(each.promise.containers[container.name], columns)
                yield [f"  {container.name}{kind}", "", "", *values]

    title = "Pods. CPU is each pod's share when all are busy"
    _section(out, title, ["POD AND CONTAINERS", "CLASS", "CPU", *columns], list(rows()))


def _print_orders(out: Console, plan: Forecast) -> None:
    kills = [
        [_name(each.pod), each.container.name, each.pod.qos_class, str(each.oom_score_adj)]
        for each in plan.kill_order
    ]
    evictions = [
        [_name(pod), str(pod.priority), format_value("memory.min", pod.memory_request)]
        for pod in plan.eviction_order
    ]
    for title, headers, rows in (
        ("Kernel kill order, at equal usage", ["CONTAINER", "CLASS", "OOM ADJ"], kills),
        ("Kubelet eviction order, with each pod at its limit", ["PRIORITY", "REQUEST"], evictions),
    ):
        if len(rows) > _ORDER_LENGTH:
            title += f" (first {_ORDER_LENGTH} of {len(rows)}; -o json has all)"
        ranked = [
            [f"{rank:2}. {name}", *rest]
            for rank, (name, *rest) in enumerate(rows[:_ORDER_LENGTH], 1)
        ]
        _section(out, title, ["POD", *headers], ranked)


def _print_transition(out: Console, transition: Transition) -> None:
    out.print()
    out.print(f"This node now runs kubelet {_describe(transition.old)}", style="bold")
    if not transition.changes:
        out.print("No value would change for the pods that are on it.")
    for applied, title in _CHANGE_HEADINGS.items():
        rows = [
            [
                _subject(each),
                each.file,
                format_value(each.file, each.old),
                format_value(each.file, each.new),
            ]
            for each in transition.changes
            if each.applied_at == applied
        ]
        _section(out, title, ["CGROUP", "FILE", "NOW", "THEN"], rows)


def _subject(change: Change) -> str:
    return "/".join(filter(None, (change.namespace, change.pod, change.container))) or change.cgroup
