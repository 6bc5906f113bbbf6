"""The DaemonSet's pod under the real kubelet. With no controllers, the test does their part."""

import copy
import json
import re

import pytest
import yaml

from harness import MIB, Resources, wait_until
from harness.cache import host
from harness.node import KUBELET_CONFIG
from packaged import (
    API_ADDRESS,
    KUBERNETES,
    SERVICE_ACCOUNT,
    add_victim,
    assert_nothing_is_left,
    assert_traced_once,
    cluster_authority,
    container_image,
    guest_of_its_own,  # noqa: F401
    install_deb,
    loaded_programs,
    make_certificates,
    node_info,
    overrun,
)

pytestmark = pytest.mark.slow

CAP_BPF = 39
FOLDER = "/tmp/kubernetes"
TOKEN_SOURCES = [{"serviceAccountToken": {"path": "token"}}, {"configMap": {"name": "authority"}}]


@pytest.fixture
def node(bare_real_node, guest, tmp_path):
    """It has the image, and a copy of the manifests."""
    guest.write("/tmp/image.tar", container_image().read_bytes())
    host("tar", "-C", KUBERNETES.parent, "-cf", tmp_path / "manifests.tar", KUBERNETES.name)
    guest.write("/tmp/manifests.tar", (tmp_path / "manifests.tar").read_bytes())
    guest.run(
        "ctr -n k8s.io images import /tmp/image.tar && tar -C /tmp -xf /tmp/manifests.tar",
        timeout=600,
    )
    return bare_real_node


def deploy(node):
    """Apply the manifests, and return the pod that the DaemonSet's controller would make."""
    # Without the Prometheus Operator, the API server does not know its two kinds.
    documents = yaml.safe_load_all(node.kubectl(f"kustomize {FOLDER}").stdout)
    known = [each for each in documents if "monitoring.coreos.com" not in each["apiVersion"]]
    authority = {"ca.crt": cluster_authority(node.guest), "namespace": "memqos"}
    metadata = {"name": "authority", "namespace": "memqos"}
    known.append({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": authority})
    node.guest.write("/tmp/rendered.yaml", yaml.safe_dump_all(known))
    node.kubectl("apply -f /tmp/rendered.yaml")

    daemon_set = node.api("GET", "/apis/apps/v1/namespaces/memqos/daemonsets/memqos")
    pod = copy.deepcopy(daemon_set["spec"]["template"])
    pod["metadata"] |= {"name": "memqos", "namespace": "memqos"}
    # As the ServiceAccount admission plugin would. The kubelet asks for the token itself.
    pod["spec"]["volumes"].append({"name": "token", "projected": {"sources": TOKEN_SOURCES}})
    (container,) = pod["spec"]["containers"]
    container["volumeMounts"].append({"name": "token", "mountPath": SERVICE_ACCOUNT})
    container["env"] += [{"name": name, "value": value} for name, value in API_ADDRESS.items()]
    return pod


def log(pod):
    files = f"/var/log/pods/memqos_memqos_{pod.manifest['metadata']['uid']}/memqos/*"
    return pod.guest.run(f"cat {files}", check=False).stdout


def daemon_pid(pod):
    def started():
        for pid in pod["memqos"].pids() if "memqos" in pod.refresh().containers else ():
            words = pod.guest.read(f"/proc/{pid}/cmdline").split("\0")
            if words[0].endswith("/python") and "attach" not in words:
                return pid
        return None

    return wait_until(started, 300, "the daemon to start")


def inside(pod, command):
    run = f"ctr -n k8s.io tasks exec --exec-id test {pod['memqos'].id}"
    return pod.guest.run(f"{run} {command}", timeout=300).stdout


def test_the_pod_traces_a_kill_and_leaves_nothing(node, guest):
    template = deploy(node)
    victim = add_victim(node, "victim")
    pod = node.add_pod(template)
    pid = daemon_pid(pod)
    wait_until(lambda: node_info(guest)["kubelet_version"], 120, "the node to be read")
    assert node_info(guest).items() >= {"mode": "observe", "loader": "libbpf"}.items()
    overrun(victim)
    assert_traced_once(guest, victim)

    status = guest.read(f"/proc/{pid}/status")
    assert set(re.findall(r"Cap(?:Prm|Eff|Bnd):\t(\w+)", status)) == {f"{1 << CAP_BPF:016x}"}
    # The token is the only credential in reach.
    assert guest.run(f"ls /proc/{pid}/root/var/lib/kubelet").stdout.split() == ["config.yaml"]
    assert not guest.exists(f"/proc/{pid}/root/etc/kubernetes")
    assert "answered 403" not in log(pod)
    assert pod.status("memqos")["restartCount"] == 0

    # A kubelet configuration that is replaced by renaming reaches the daemon too.
    programs = loaded_programs(guest)
    guest.run(f"cp -p {KUBELET_CONFIG} /var/lib/new && mv /var/lib/new {KUBELET_CONFIG}")
    wait_until(lambda: pod.status("memqos")["restartCount"], 300, "a new container")
    pid = daemon_pid(pod)
    guest.run(f"test /proc/{pid}/root{KUBELET_CONFIG} -ef {KUBELET_CONFIG}")
    assert len(loaded_programs(guest)) == len(programs) > 0
    assert not loaded_programs(guest) & programs

    # No handler or hook gets to run.
    guest.run(f"kill -KILL {pid}")
    node.api("DELETE", f"{pod.url}?gracePeriodSeconds=0")
    wait_until(lambda: not pod.exists(), 300, "the pod's cgroup to go")
    assert_nothing_is_left(guest)
    assert_traced_once(guest, victim)

    install_deb(guest)
    daemon = guest.run("systemctl show -P MainPID memqos").stdout
    second = node.add_pod(template, wait=False)
    wait_until(lambda: "Another memqos daemon" in log(second), 300, "the pod to refuse")
    node.delete(second)
    assert guest.run("systemctl show -P MainPID memqos").stdout == daemon
    guest.run("dpkg --purge memqos", timeout=600)


def test_with_every_component_the_pod_serves_tls_posts_events_and_corrects(node, guest):
    guest.run(
        rf"""cd {FOLDER}
        sed -i 's/# - /- /' kustomization.yaml
        sed -i -E 's/^# ( *[a-z_]+:)/\1/' config.yaml"""
    )
    template = deploy(node)
    certificates = make_certificates(guest)
    node.kubectl(f"-n memqos create secret generic memqos-server --from-file={certificates}/server")
    victim = add_victim(node, "victim")
    database = node.add_pod("db", {"app": Resources("64Mi", "128Mi")})["app"]
    pod = node.add_pod(template)

    scrape = f"""cd {certificates}/scraper
        curl --cacert ca.crt --cert scraper.crt --key scraper.key \
            --resolve memqos:22570:127.0.0.1 https://memqos:22570/metrics"""
    wait_until(lambda: 'mode="enforce"' in guest.run(scrape, False).stdout, 300, "the metrics")

    database.set({"memory.min": 0})
    wait_until(lambda: database.value("memory.min") == 64 * MIB, 180, "the correction")
    held = f"systemctl show -P MemoryMin {database.unit}"
    assert int(guest.run(held).stdout) == 64 * MIB

    overrun(victim)
    events = f"/api/v1/namespaces/{victim.namespace}/events?fieldSelector=source%3Dmemqos"
    wait_until(
        lambda: "victim" in {e["involvedObject"]["name"] for e in node.api("GET", events)["items"]},
        120,
        "an Event on the victim",
    )
    assert json.loads(inside(pod.refresh(), "memqos undo --dry-run -o json"))

    node.delete(pod)
    assert_nothing_is_left(guest)
