"""memqos plan: what a node would be set to."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from memqos.cli.output import config_option, output_option, print_json
from memqos.cli.plan_json import plan_as_json
from memqos.cli.source import from_option, load_snapshot, reading_the_node
from memqos.documents import Source, read_stream
from memqos.errors import MemqosError
from memqos.kube.kubelet_config import read_config_file
from memqos.kube.manifests import Manifests, Workload, parse_manifests, read_sources
from memqos.kube.quantity import parse_bytes
from memqos.kube.settings import ignored_fields, parse_version, resolve_settings, validate
from memqos.policy.forecast import forecast
from memqos.policy.promise import Machine
from memqos.policy.transition import transition
from memqos.policy.versions import OLDEST_KNOWN, Version, format_version
from memqos.units import printable, quoted

if TYPE_CHECKING:
    from memqos.node import NodeState

_USUAL_PAGE_SIZE = 4096
_SMALLEST_CAPACITY = 1 << 20


def _version(text: str) -> Version:
    version = parse_version(text)
    if version < OLDEST_KNOWN:
        raise MemqosError(
            f"Kubelet {format_version(version)} has no Memory QoS.",
            f"Give {format_version(OLDEST_KNOWN)} or later.",
        )
    return version


def _capacity(text: str) -> int:
    if (capacity := parse_bytes(text)) < _SMALLEST_CAPACITY:
        raise MemqosError(f"{quoted(text)} is less than 1 MiB.", "Give a unit, as in 16Gi.")
    return capacity


def _page_size(text: str) -> int:
    size = parse_bytes(text)
    if size < _USUAL_PAGE_SIZE or size.bit_count() != 1:
        raise MemqosError(f"{quoted(text)} is not a page size.", "Give 4096, 16Ki or 64Ki.")
    return size


def _parsed(parse: Callable[[str], Any]) -> Callable[[click.Context, click.Parameter, Any], Any]:
    def callback(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Any:
        try:
            return None if text is None else parse(text)
        except MemqosError as error:
            raise click.BadParameter(str(error)) from None

    return callback


@click.command("plan", short_help="Show what a node would be set to.")
@click.option(
    "-f",
    "--filename",
    "filenames",
    multiple=True,
    type=click.Path(allow_dash=True, path_type=Path),
    help="Manifests: a file, a directory, or - for standard input. May be repeated.",
)
@click.option(
    "--kubelet-config",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A KubeletConfiguration.",
)
@click.option(
    "--kubelet-version",
    metavar="VERSION",
    callback=_parsed(_version),
    help="Such as 1.37 or v1.34.3.",
)
@click.option(
    "--capacity", metavar="QUANTITY", callback=_parsed(_capacity), help="Memory, such as 16Gi."
)
@click.option(
    "--page-size", metavar="BYTES", callback=_parsed(_page_size), help="4096 when not on a node."
)
@click.option("--swap", metavar="QUANTITY", callback=_parsed(parse_bytes), help="Swap space.")
@from_option
@config_option
@output_option
def command(
    filenames: tuple[Path, ...],
    kubelet_config: Path | None,
    kubelet_version: Version | None,
    capacity: int | None,
    page_size: int | None,
    swap: int | None,
    file: Path | None,
    config: Path | None,
    output: str,
) -> None:
    """Show the cgroup values, CPU shares and kill order that a kubelet would give pods.

    On a node, or with --from, what you leave out is taken from that node, and the plan ends with
    what would change there. Nothing is written.

    Exits with 1 if the kubelet would reject the configuration, and with 2 on bad input.

    \b
    Examples:
      memqos plan -f app.yaml --kubelet-config kubelet.yaml --kubelet-version 1.37 --capacity 16Gi
      memqos plan --kubelet-version 1.37
    """
    sources = [source for path in filenames for source in _read_manifests(path)]
    fields = read_config_file(kubelet_config) if kubelet_config else None
    warnings = []
    if fields == {}:
        warnings.append("The kubelet configuration is empty, so every setting has its default.")
    node = load_snapshot(file, config).state if file else None
    if not node and not (sources and fields is not None and kubelet_version and capacity):
        try:
            node = _survey(config)
        except MemqosError as error:
            if config or not (kubelet_version and capacity):
                raise _needs_options(error, kubelet_version, capacity) from error
            assumed = "the kubelet's defaults" if fields is None else "no pods"
            warnings.append(f"This plan assumes {assumed}, as no node was read. {error.problem}")
    if node:
        if node.kubelet.problem and (fields is None or not kubelet_version):
            raise MemqosError(
                node.kubelet.problem, "To plan anyway, give --kubelet-config and --kubelet-version."
            )
        warnings += _doubts(node)
        fields = node.kubelet.config if fields is None else fields
        kubelet_version = kubelet_version or node.kubelet.settings.version
        capacity = capacity or node.machine.capacity
        page_size = page_size or node.machine.page_size
        swap = node.machine.swap if swap is None else swap
    assert kubelet_version is not None
    assert capacity is not None
    fields = fields or {}

    if problems := validate(fields, kubelet_version, capacity):
        _print_rejection(problems, kubelet_version, output)
        sys.exit(1)
    settings = resolve_settings(fields, kubelet_version)
    machine = Machine(capacity, page_size or _USUAL_PAGE_SIZE, swap or 0)
    if sources:
        manifests = parse_manifests(sources, settings)
    else:
        manifests = Manifests([Workload(pod) for pod in node.pods] if node else [], [], {})
    result = forecast(manifests.workloads, settings, machine)
    changes = None
    if node and not node.kubelet.problem:
        changes = transition(node.pods, node.kubelet.settings, settings, node.machine)
    warnings += [
        *ignored_fields(fields, kubelet_version),
        *manifests.warnings,
        *result.warnings,
        *(changes.warnings if changes else ()),
    ]
    if output == "json":
        print_json(plan_as_json(result, changes, warnings, manifests.skipped))
    else:
        from memqos.cli.plan_text import print_plan

        print_plan(result, changes, warnings, manifests.skipped)


def _survey(config: Path | None) -> "NodeState":
    # Imported here, so that an offline plan does not load the API client.
    from memqos.config import load_config
    from memqos.survey import survey

    with reading_the_node():
        return survey(load_config(config))


def _doubts(node: "NodeState") -> list[str]:
    if node.kubelet.problem:
        return [f"The plan is not compared with this node. {node.kubelet.problem}"]
    return [
        f"{printable(file)} changed after the kubelet started, so what the node runs with "
        "may differ from what this plan takes it to be."
        for file in node.kubelet.doubtful_files
    ]


def _needs_options(
    cause: MemqosError, version: Version | None, capacity: int | None
) -> MemqosError:
    options = {"--kubelet-version": version, "--capacity": capacity}
    missing = " and ".join(name for name, value in options.items() if not value)
    offline = f"To plan without a node, give {missing}." if missing else ""
    return MemqosError(cause.problem, f"{cause.remedy} {offline}".strip())


def _read_manifests(path: Path) -> list[Source]:
    if str(path) == "-":
        return [Source(read_stream(sys.stdin.buffer), "standard input")]
    return read_sources(path)


def _print_rejection(problems: list[str], version: Version, output: str) -> None:
    if output == "json":
        print_json({"kubelet_version": format_version(version), "rejected": problems})
        return
    click.echo(f"Kubelet {format_version(version)} would reject this configuration:")
    for problem in problems:
        click.echo(f"  {problem}")
