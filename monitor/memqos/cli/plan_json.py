"""The document that `memqos plan -o json` prints."""

from typing import Any

from memqos.kube.pod import Pod
from memqos.policy.forecast import Forecast
from memqos.policy.promise import UNMANAGED_RESERVED
from memqos.policy.transition import Transition
from memqos.policy.versions import format_version


def plan_as_json(
    plan: Forecast, transition: Transition | None, warnings: list[str], skipped: dict[str, int]
) -> dict[str, Any]:
    settings, node = plan.settings, plan.node
    reserved = {
        key: node.reserved.get(cgroup, UNMANAGED_RESERVED)
        for key, cgroup in (
            ("kube_reserved", settings.kube_reserved_cgroup),
            ("system_reserved", settings.system_reserved_cgroup),
        )
        if cgroup
    }
    return {
        "kubelet_version": format_version(settings.version),
        "memory_qos": settings.memory_qos,
        "reservation_policy": settings.reservation_policy,
        "throttling_factor": settings.throttling_factor,
        "machine": plan.machine,
        "allocatable": settings.allocatable(plan.machine.capacity),
        "kubepods": node.kubepods,
        "burstable": node.burstable,
        "besteffort": node.besteffort,
        "reserved": node.reserved,
        **reserved,
        "pods": [
            {
                **_names(each.pod),
                "kind": each.kind,
                "replica": replica,
                "replicas": each.replicas,
                "qos_class": each.pod.qos_class,
                "active": each.pod.active,
                "cpu_share": round(each.cpu_share, 6),
                "pod": each.promise.pod,
                "containers": each.promise.containers,
            }
            for each in plan.workloads
            for replica in range(each.replicas)
        ],
        "kill_order": [
            {
                **_names(each.pod),
                "container": each.container.name,
                "oom_score_adj": each.oom_score_adj,
            }
            for each in plan.kill_order
        ],
        "eviction_order": [_names(pod) for pod in plan.eviction_order],
        "changes": transition.changes if transition else None,
        "skipped": skipped,
        "warnings": warnings,
        "rejected": [],
    }


def _names(pod: Pod) -> dict[str, str]:
    return {"namespace": pod.namespace, "name": pod.name}
