"""Incidents that are news of something else: a finding, an eviction, records that were lost."""

import time

import msgspec

from memqos.kernel import boot_id
from memqos.kube.pod import Pod
from memqos.node import Usage
from memqos.policy.findings import Finding, about
from memqos.report.incident import Incident, IncidentKind
from memqos.units import format_bytes, printable


def finding_incident(finding: Finding) -> Incident:
    details = msgspec.to_builtins(finding)
    subject = {name: details.pop(name) for name in ("namespace", "pod", "container", "qos_class")}
    del details["patience"], details["message"]
    where = "" if finding.pod else f"{printable(finding.cgroup or '')}: "
    return Incident(
        time=finding.writer.at if finding.writer else time.time(),
        kind=IncidentKind.BROKEN_PROMISE,
        **subject,
        message=where + finding.message,
        details=details,
    )


def eviction_id(pod: Pod) -> str:
    return f"eviction-{pod.api_uid}"


def eviction_incident(pod: Pod, usage: Usage | None) -> Incident:
    """`usage` is the pod's, if its cgroup was still there. The kubelet's words give it too."""
    working_set = usage.current - usage.inactive_cache if usage else None
    used = "" if working_set is None else f"used {format_bytes(working_set)} and "
    return Incident(
        time=time.time(),
        kind=IncidentKind.EVICTION,
        **about(pod),
        message=f"The kubelet evicted this {pod.qos_class} pod, which {used}requested "
        f"{format_bytes(pod.memory_request)}: {printable(pod.eviction_message[:1000])}",
        details={"request": pod.memory_request, "working_set": working_set},
        id=eviction_id(pod),
    )


def loss_incident(total: int) -> Incident:
    return Incident(
        time=time.time(),
        kind=IncidentKind.RECORDS_LOST,
        message=f"The kernel's buffer was full: {total} OOM kills in all have gone unrecorded.",
        details={"kills": total},
        id=f"lost-{boot_id()[:8]}-{total}",
    )
