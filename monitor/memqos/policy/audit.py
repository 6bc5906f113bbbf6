"""The whole audit. The daemon repeats only the parts that a change touches."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from memqos.config import Config
from memqos.node import NodeState, join_pods
from memqos.policy.findings import Finding, Kind, Severity
from memqos.policy.node_audit import Shortfall, audit_sums, describe_shortfall, find_shortfalls
from memqos.policy.pod_audit import PodAudit, audit_pod
from memqos.policy.risks import find_risks


class Audit(Struct, frozen=True):
    pods: Sequence[PodAudit] = ()
    shortfalls: Sequence[Shortfall] = ()
    findings: Sequence[Finding] = ()  # Including those that need patience.


def audit(state: NodeState, config: Config) -> Audit:
    return audit_node([audit_pod(view, state, config) for view in join_pods(state)], state, config)


def audit_node(pods: Sequence[PodAudit], state: NodeState, config: Config) -> Audit:
    findings = [finding for pod in pods for finding in pod.findings]
    findings += audit_sums(pods, state, config)

    shortfalls = find_shortfalls(pods, state)
    # A pod's own cgroup is short only with a mismatch, whose cause decides how grave that is.
    drifted = {(each.cgroup, each.file) for each in findings if each.kind is Kind.DRIFT}
    owners = {each.view.pod.uid: each.view.pod for each in pods}
    for shortfall in shortfalls:
        owner = owners.get(shortfall.cgroup.place.pod_uid)
        if owner is None or (shortfall.cgroup.path, shortfall.file) in drifted:
            findings.append(describe_shortfall(shortfall, owner, state))

    findings += find_risks(pods, state, config)
    return Audit(pods, shortfalls, findings)


def in_reading_order(findings: Iterable[Finding]) -> list[Finding]:
    severities = list(Severity)
    return sorted(
        findings,
        key=lambda each: (severities.index(each.severity), each.kind, each.cgroup or ""),
    )
