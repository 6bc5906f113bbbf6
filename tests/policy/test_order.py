import pytest

from memqos.kube.pod import Container, Pod, QosClass
from memqos.kube.settings import resolve_settings
from memqos.policy.order import cpu_shares, eviction_order, kill_order
from memqos.policy.promise import Machine

GI = 1 << 30


def pod(name, qos_class="Burstable", request=0, **fields):
    return Pod(
        name=name,
        qos_class=QosClass(qos_class),
        containers=(Container("app", memory_request=request),),
        memory_request=request,
        **fields,
    )


@pytest.mark.parametrize(("used", "names"), [(GI, "ebg"), (4 * GI, "beg")])
def test_a_burstable_pod_far_over_its_request_is_killed_before_best_effort(used, names):
    pods = [pod("g", "Guaranteed", 8 * GI), pod("b", request=2 * GI), pod("e", "BestEffort")]
    usage = {"g": 8 * GI, "b": used, "e": GI // 8}
    settings = resolve_settings({}, (1, 37))
    order = kill_order(pods, lambda each, _: usage[each.name], settings, Machine(16 * GI))
    assert "".join(each.pod.name for each in order) == names


def test_eviction_ranks_by_excess_then_priority_and_spares_critical_pods():
    pods = [
        pod("within", request=4 * GI, priority=-5),
        pod("important", priority=10),
        pod("slightly over", request=GI),
        pod("far over"),
        pod("static", static=True),
        pod("finished", active=False),
    ]
    order = [each.name for each in eviction_order(pods, lambda _: 2 * GI)]
    assert order == ["far over", "slightly over", "important", "within"]


def test_cpu_is_shared_by_tier_then_within_it():
    pods = [
        pod("g", "Guaranteed", cpu_request=1000),  # cpu.weight 39
        pod("b1", cpu_request=500),  # 20, within a tier of 39
        pod("b2", cpu_request=500),
        pod("e1", "BestEffort"),  # 1, within a tier of 1
        pod("e2", "BestEffort"),
        pod("finished", cpu_request=9000, active=False),
    ]
    assert cpu_shares(pods) == pytest.approx([each / 79 for each in (39, 19.5, 19.5, 0.5, 0.5, 0)])
    assert cpu_shares(pods[3:4]) == [1]
