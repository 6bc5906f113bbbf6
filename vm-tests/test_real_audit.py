"""The model against real kubelets."""

import json

import pytest

from harness import MIB, PodSpec, Resources
from harness.real_node import GATE_ON, SMALL_NODE
from observe import (
    await_finding,
    await_known,
    await_value,
    check,
    errors,
    incidents,
    relative,
    select,
    start_with,
)

GATE_OFF = {"featureGates": {"MemoryQoS": False}}
OLD = "1.25"


def container(name, requests=None, limits=None, **fields):
    resources = {"requests": requests or {}, "limits": limits or {}}
    return {"name": name, "resources": resources} | fields


def memory(size, cpu=None):
    return {"memory": size} | ({"cpu": cpu} if cpu else {})


def shapes(version):
    done = {"command": ["true"]}
    specs = {
        "besteffort": {"containers": [container("a")]},
        "guaranteed": {"containers": [container("a", None, memory("32Mi", "10m"))]},
        "guaranteed-pair": {
            "containers": [container(n, None, memory("20M", "10m")) for n in ("a", "b")]
        },
        "burstable": {"containers": [container("a", memory("16Mi"), memory("64Mi"))]},
        "no-limit": {"containers": [container("a", memory("24Mi"))]},
        "equal-no-cpu": {"containers": [container("a", None, memory("24Mi"))]},
        "zero-request": {"containers": [container("a", memory("0"), memory("45Mi"))]},
        "cpu-only": {"containers": [container("a", {"cpu": "10m"})]},
        "odd-sizes": {"containers": [container("a", memory("12345678"), memory("0.05Gi"))]},
        "mixed": {"containers": [container("a", memory("8Mi"), memory("32Mi")), container("b")]},
        "big-init": {
            "initContainers": [container("init", memory("48Mi"), memory("96Mi"), **done)],
            "containers": [container("a", memory("8Mi"), memory("32Mi"))],
        },
        "critical": {
            "priorityClassName": "system-node-critical",
            "containers": [container("a", memory("8Mi"))],
        },
        "overhead": {
            "runtimeClassName": "heavy",
            "containers": [container("a", None, memory("32Mi", "10m"))],
        },
    }
    if version != OLD:
        sidecar = container("side", memory("8Mi"), memory("24Mi"), restartPolicy="Always")
        specs["sidecar"] = {
            "initContainers": [sidecar],
            "containers": [container("a", memory("16Mi"), memory("32Mi"))],
        }
        specs["pod-level"] = {
            "resources": {"requests": memory("32Mi"), "limits": memory("64Mi")},
            "containers": [container("a", memory("8Mi")), container("b")],
        }
    return [{"metadata": {"name": name}, "spec": spec} for name, spec in specs.items()]


def node_variants():
    for version in "1.34", OLD:
        for driver in "systemd", "cgroupfs":
            for gate, config in ("on", SMALL_NODE), ("off", GATE_OFF):
                marks = [pytest.mark.real(version=version, driver=driver, config=config)]
                usual = (version, driver, gate) == ("1.34", "systemd", "on")
                marks += [] if usual else [pytest.mark.slow]
                yield pytest.param(version, marks=marks, id=f"{version}-{driver}-gate-{gate}")


@pytest.mark.parametrize("version", list(node_variants()))
def test_an_untouched_node_matches_the_model(real_node, memqos, guest, version):
    node = real_node
    classes = "/apis/node.k8s.io/v1/runtimeclasses"
    if not node.api("GET", classes)["items"]:
        overhead = {"podFixed": {"memory": "10Mi"}}
        node.api(
            "POST",
            classes,
            {"metadata": {"name": "heavy"}, "handler": "runc", "overhead": overhead},
        )
    earlier = incidents(memqos, "broken_promise")
    pods = node.add_pods(shapes(version))
    pods.append(node.add_static_pod(PodSpec("static", {"app": Resources("16Mi", "48Mi")})))
    await_known(memqos, *pods)

    findings = check(memqos)
    risks = {"page_cache_oom_risk", "implicit_throttling_factor", "protection_off"}
    assert [each for each in findings if each["kind"] not in risks] == []
    assert incidents(memqos, "broken_promise") == earlier

    guest.write("/run/pods.json", json.dumps({"kind": "List", "items": [p.manifest for p in pods]}))
    plan = json.loads(memqos.cli("plan -f /run/pods.json -o json").stdout)
    expected = [
        (getattr(node, level), plan[level]) for level in ("kubepods", "burstable", "besteffort")
    ]
    for pod, planned in zip(pods, plan["pods"], strict=True):
        assert planned["qos_class"] == pod.qos
        expected.append((pod, planned["pod"]))
        expected += [(each, planned["containers"][name]) for name, each in pod.containers.items()]
    compared = 0
    for group, values in expected:
        actual = {
            file: group.oom_score_adj if file == "oom_score_adj" else group.value(file)
            for file in values
        }
        assert actual == values, group
        compared += len(values)
    print(f"{len(pods)} pods, {compared} values")
    assert len(pods) >= 12


@pytest.mark.real(config=SMALL_NODE)
def test_resize_rollback_and_return(real_node, memqos):
    node = real_node
    web, grown, shrunk = node.add_pods(
        PodSpec(name, {"app": Resources("64Mi", "128Mi")}) for name in ("web", "grown", "shrunk")
    )
    node.resize(grown, {"app": Resources("96Mi", "192Mi")})
    node.resize(shrunk, {"app": Resources("32Mi", "128Mi")})
    findings = check(memqos)
    assert errors(findings) == []
    for pod, size in (grown, 96), (shrunk, 32):
        assert pod["app"].value("memory.min") == size * MIB
        (stale,) = select(findings, "stale_after_resize", cgroup=relative(pod))
        assert (stale["expected"], stale["actual"]) == (size * MIB, pod.value("memory.min"))

    node.restart_kubelet(SMALL_NODE | GATE_OFF)
    await_finding(memqos, "stale_throttle", **web["app"].selector)
    findings = check(memqos)
    assert errors(findings) == []
    for group in node.kubepods, node.burstable, web, web["app"]:
        assert select(findings, "stale_protection", cgroup=relative(group), expected=0)
    assert select(findings, "stale_throttle", cgroup=relative(web["app"]), actual=127504384)
    assert incidents(memqos, "broken_promise", namespace=web.namespace) == []

    start_with(memqos, mode="enforce")
    await_value(web["app"], "memory.high", "max")
    await_value(web, "memory.min", 0)
    assert web["app"].value("memory.oom.group") == 0
    assert web.status("app")["restartCount"] == 0
    assert web.status("app")["containerID"].endswith(web["app"].id)

    start_with(memqos)
    for group in node.burstable, node.kubepods:  # as on a node that never had the gate on
        group.set({"memory.min": 0})
    unprotected = node.add_pod("unprotected", {"app": Resources(limit="32Mi")})
    node.restart_kubelet(SMALL_NODE | GATE_ON)
    await_finding(memqos, "awaiting_recreation", **unprotected.selector)
    assert errors(check(memqos)) == []
    await_value(node.kubepods, "memory.min", (64 + 96 + 32 + 32) * MIB, timeout=120)
    findings = check(memqos)
    assert errors(findings) == []
    assert select(findings, "awaiting_recreation", cgroup=relative(unprotected), actual=0)
    assert incidents(memqos, "broken_promise") == []
