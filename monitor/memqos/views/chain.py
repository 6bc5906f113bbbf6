"""The cgroups from the top of the tree down to a pod's containers, and what each delivers."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from memqos.cgroups.layout import Role
from memqos.cgroups.tree import Cgroup
from memqos.node import NodeState, Usage, parent_path, tier_paths
from memqos.policy.effective import Level, effective_protection
from memqos.policy.findings import PROTECTION_FILES, Finding, Severity, amount
from memqos.policy.pod_audit import PodAudit
from memqos.policy.promise import Values, promise_node


class Setting(Struct, frozen=True, kw_only=True):
    promised: int | str | None  # None where the kubelet sets nothing.
    configured: int | str
    # For memory.min and memory.low: what is spared when the machine runs short, and when the pods
    # reach the limit of kubepods. None for a cgroup that is not under that limit.
    effective: int | None = None
    effective_at_kubepods_limit: int | None = None
    set_by_memqos: bool = False
    severity: Severity | None = None  # Of the gravest finding about this file.


class Link(Struct, frozen=True, kw_only=True):
    name: str
    role: Role
    cgroup: str
    depth: int
    broken: bool
    usage: Usage | None
    files: dict[str, Setting]


def lineage(path: str) -> list[str]:
    """From the top down."""
    return [*lineage(parent_path(path)), path] if path else []


def chain_paths(audit: PodAudit) -> list[str]:
    view = audit.view
    ends = [view.cgroup.path] if view.cgroup else []
    ends += [cgroups[-1].path for _, cgroups in view.placed()]
    return list(dict.fromkeys(path for end in ends for path in lineage(end)))


def build_chain(
    audit: PodAudit, state: NodeState, findings: Sequence[Finding], enforcing: bool
) -> list[Link]:
    """`findings` are those that bear on this pod, the gravest first."""
    promises = {path: (name, values) for path, name, values in _promises(audit, state)}
    severities = {(each.cgroup, each.file): each.severity for each in reversed(findings)}

    def setting(cgroup: Cgroup, file: str, promised: Values) -> Setting:
        value, corrected = cgroup.values[file], state.corrected.get(cgroup.path, {}).get(file)
        return Setting(
            promised=corrected if enforcing and corrected is not None else promised.get(file),
            configured=value,
            effective=_effective(state, cgroup.path, file, ""),
            effective_at_kubepods_limit=_effective(state, cgroup.path, file, state.kubepods),
            set_by_memqos=corrected == value,
            severity=severities.get((cgroup.path, file)),
        )

    links = []
    for path in chain_paths(audit):
        if cgroup := state.cgroups.get(path):
            name, promised = promises.get(path, (path.rpartition("/")[2], {}))
            files = {file: setting(cgroup, file, promised) for file in cgroup.values}
            links.append(
                Link(
                    name=name,
                    role=cgroup.place.role,
                    cgroup=path,
                    depth=path.count("/") - 1,
                    broken=any(each.severity is Severity.ERROR for each in files.values()),
                    usage=state.usage.get(path),
                    files=files,
                )
            )
    return links


def _promises(audit: PodAudit, state: NodeState) -> Iterator[tuple[str, str, Values]]:
    """Each cgroup's path, short name and promised values."""

    def if_known(values: Values) -> Values:
        return {} if state.kubelet.problem else values

    sums = promise_node(state.pods, state.kubelet.settings, state.machine)
    for level, path in tier_paths(state.kubepods).items():
        yield path, level, if_known(getattr(sums, level))
    if audit.view.cgroup:
        yield audit.view.cgroup.path, "pod", if_known(audit.promise.pod)
    for name, cgroups in audit.view.containers.items():
        for cgroup in cgroups:
            label = name + " (inner)" * cgroup.place.inner
            yield cgroup.path, label, if_known(audit.promise.containers[name])


def _effective(state: NodeState, path: str, file: str, limiter: str) -> int | None:
    if file not in PROTECTION_FILES or not path.startswith(f"{limiter}/"):
        return None
    steps = [step for step in lineage(path) if len(step) > len(limiter)]
    if not all(step in state.usage and step in state.cgroups for step in steps):
        return None

    def own(step: str) -> tuple[int, int]:
        setting = min(amount(state.cgroups[step].values.get(file)), 2**63)
        return state.usage[step].current, int(setting)

    claims = dict.fromkeys(steps, 0)
    for child in state.cgroups.keys() & state.usage.keys():
        if (parent := parent_path(child)) in claims:
            claims[parent] += min(own(child))
    levels = [Level(*own(step), claims[step]) for step in steps]
    values = effective_protection(
        levels, state.kernel.recursive_protection, state.machine.page_size
    )
    # The kernel's figure for the topmost level is its whole setting, used or not.
    return min(values[-1], levels[-1].usage)
