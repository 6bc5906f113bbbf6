"""The packages, built as `make deb image` builds them, and what their scenarios share."""

import json
import sys

import pytest

from harness import PROJECT, Metrics, Resources, image, wait_until, wheel, workloads
from harness.cache import cached, digest, host
from harness.kube_files import PKI
from harness.memqos import ADDRESS

DEBIAN = PROJECT / "deploy/debian"
KUBERNETES = PROJECT / "deploy/kubernetes"
INCIDENTS = "/var/lib/memqos/incidents.jsonl"
TRACING_TYPES = ("kprobe", "raw_tracepoint", "tracing")
SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
# No proxy routes the API server's service address.
API_ADDRESS = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": "6443"}


def _runtime():
    def make(out):
        host(DEBIAN / "runtime", image.SUITE, out / "tree")

    return cached("runtime", digest(DEBIAN / "runtime", image.SUITE), make) / "tree"


def deb():
    runtime, built = _runtime(), wheel.build()

    def make(out):
        host("env", f"PYTHON={sys.executable}", DEBIAN / "build", runtime, built, out)

    return next(cached("deb", digest(DEBIAN, built), make).glob("*.deb"))


def container_image():
    runtime, package, folder = _runtime(), deb(), PROJECT / "deploy/image"

    def make(out):
        host(folder / "build", runtime, package, "localhost/memqos", out)

    return next(cached("image", digest(folder, package), make).glob("*.tar"))


@pytest.fixture(autouse=True)
def guest_of_its_own(guests):
    """Other scenarios leave memqos installed in their guest, and expect it to stay."""
    if guests.option.guest:
        yield
        return
    guests.stack.close()
    yield
    guests.stack.close()


def install_deb(guest):
    guest.write("/tmp/memqos.deb", deb().read_bytes())
    return guest.run("dpkg --install /tmp/memqos.deb", timeout=600)


def node_info(guest):
    def labels():
        metrics = Metrics(guest.http_get(f"http://{ADDRESS}/metrics"))
        return [sample.labels for sample in metrics.samples("memqos_node_info")]

    return wait_until(labels, 300, "the daemon's metrics")[0]


def loaded_programs(guest):
    """Ids of tracing programs. systemd and the runtime load other types."""
    programs = json.loads(guest.run("bpftool -j prog show").stdout)
    return {each["id"] for each in programs if each["type"] in TRACING_TYPES}


def assert_nothing_is_left(guest):
    wait_until(lambda: not loaded_programs(guest), 60, "the programs to be unloaded")
    assert not guest.exists("/sys/fs/bpf/memqos")


def add_victim(node, name):
    return node.add_pod(name, {"app": Resources("16Mi", "32Mi", command=workloads.IDLE)})


def overrun(pod):
    pod["app"].run(workloads.touch_anonymous(64), check=False)


def kills(guest, pod):
    incidents = map(json.loads, guest.read(INCIDENTS).splitlines())
    wanted = {"kind": "oom_kill", "namespace": pod.namespace, "pod": pod.name}
    return [each for each in incidents if wanted.items() <= each.items()]


def assert_traced_once(guest, pod):
    (kill,) = wait_until(lambda: kills(guest, pod), 120, f"the kill in {pod.name}")
    # Only BPF can name the process. Without it, kills are counted from cgroup files.
    assert kill["details"]["trigger"]["pid"] > 0
    assert kill["container"] == "app"


def make_certificates(guest):
    """Returns the folder."""
    guest.write("/tmp/make-certificates", (KUBERNETES / "make-certificates").read_text(), 0o755)
    guest.run("rm -rf /tmp/certificates && /tmp/make-certificates /tmp/certificates")
    return "/tmp/certificates"


def cluster_authority(guest):
    return guest.read(f"{PKI}/ca.crt")
