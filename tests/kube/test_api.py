import base64
import json
import shutil
import socket
import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from fake_api import fake_api, pod_object, write_kubeconfig
from memqos.errors import MemqosError
from memqos.kube import credentials, kubeconfig
from memqos.kube.api import ApiClient, ApiError, NodeInfo

V1 = "client.authentication.k8s.io/v1"


@pytest.fixture
def server():
    with fake_api() as server:
        yield server


@pytest.fixture
def connect(tmp_path):
    def connect(server, user=None, node="n1", **cluster):
        return ApiClient(write_kubeconfig(tmp_path / "config", server.url, user, **cluster), node)

    return connect


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make certificates")
    folder = tmp_path_factory.mktemp("pki")
    for name in ("api", "first", "second"):
        subprocess.run(
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes "
            f"-keyout {name}.key -out {name}.crt -subj /O=system:nodes/CN=system:node:{name} "
            "-addext subjectAltName=DNS:api.test".split(),
            cwd=folder,
            check=True,
            capture_output=True,
        )
        parts = [(folder / f"{name}.{kind}").read_text() for kind in ("crt", "key")]
        (folder / f"{name}.pem").write_text("".join(parts))
    return folder


@pytest.fixture
def secure(pki):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pki / "api.pem")
    context.verify_mode = ssl.CERT_OPTIONAL
    for name in ("first", "second"):
        context.load_verify_locations(pki / f"{name}.crt")
    with fake_api(context) as server:
        authority = base64.b64encode((pki / "api.crt").read_bytes()).decode()
        server.trust = {"certificate-authority-data": authority, "tls-server-name": "api.test"}
        yield server


def plugin(folder, version=V1, **status):
    """A plugin that gives whatever the file `status` holds at the time."""
    (folder / "status").write_text(json.dumps({"status": status}))
    script = 'echo "$KUBERNETES_EXEC_INFO" > "$DIR/asked"; cat "$DIR/status"'
    env = [{"name": "DIR", "value": str(folder)}]
    return {"exec": {"apiVersion": version, "command": "sh", "args": ["-c", script], "env": env}}


def test_lists_every_page_and_skips_a_bad_pod(server, connect, caplog):
    pages = {
        None: {"metadata": {"continue": "2"}, "items": [pod_object("a"), pod_object("bad", "1K")]},
        "2": {"metadata": {}, "items": [pod_object("b")]},
    }
    server.answer = lambda request: (200, pages[request.query.get("continue")])
    assert [pod.name for pod in connect(server).list_pods()] == ["a", "b"]
    assert server.requests[1].query == {
        "fieldSelector": "spec.nodeName=n1",
        "limit": "250",
        "continue": "2",
    }
    assert "bad was skipped" in caplog.text


def test_read_node(server, connect):
    arguments = ["agent", "--token", "***", "--kubelet-arg", "kube-reserved=memory=1Gi"]
    node = {
        "metadata": {"annotations": {"k3s.io/node-args": json.dumps(arguments)}},
        "status": {"nodeInfo": {"kubeletVersion": "v1.34.1+k3s1"}, "capacity": {"memory": "4Ki"}},
    }
    server.answer = lambda request: (200, node)
    expected = NodeInfo("n1", "v1.34.1+k3s1", 4096, ("--kube-reserved=memory=1Gi",))
    assert connect(server).read_node() == expected


def test_a_rotated_certificate_is_used_and_names_the_node(secure, connect, pki, tmp_path):
    shutil.copy(pki / "first.pem", tmp_path / "current.pem")
    user = {"client-certificate": "current.pem", "client-key": "current.pem"}
    client = connect(secure, user, node=None, **secure.trust)
    client.list_pods()
    shutil.copy(pki / "second.pem", tmp_path / "current.pem")
    client.list_pods()
    assert client.node_name == "first"
    assert [each.subject for each in secure.requests] == ["system:node:first", "system:node:second"]


def test_an_unknown_server_gets_no_token(secure, connect, pki):
    trust = {"certificate-authority": str(pki / "first.crt"), "tls-server-name": "api.test"}
    with pytest.raises(MemqosError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(secure, {"token": "secret"}, **trust).list_pods()
    assert secure.requests == []


@pytest.mark.filterwarnings("ignore:Unverified HTTPS")
def test_verification_is_skipped_only_if_the_kubeconfig_says_so(secure, connect):
    with pytest.raises(MemqosError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(secure).list_pods()
    assert connect(secure, **{"insecure-skip-tls-verify": True}).list_pods() == []


def test_a_certificate_for_another_name_is_refused(secure, connect):
    with pytest.raises(MemqosError, match="CERTIFICATE_VERIFY_FAILED"):
        connect(secure, **secure.trust | {"tls-server-name": "other.test"}).list_pods()


def test_a_redirect_is_not_followed(server, connect):
    server.answer = lambda request: (302, {}, {"Location": f"{server.url}/elsewhere"})
    with pytest.raises(ApiError, match="302"):
        connect(server, {"token": "secret"}).list_pods()
    assert len(server.requests) == 1


def test_the_proxy_gets_the_request_and_its_login(server, connect):
    with fake_api() as proxy:
        proxy.pods = [pod_object("a")]
        address = proxy.url.replace("//", "//me:p%40ss@")
        assert len(connect(server, **{"proxy-url": address}).list_pods()) == 1
    assert server.requests == []
    assert proxy.requests[0].proxy_login == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


def test_a_plugin_may_give_a_certificate(secure, connect, pki, tmp_path):
    certificate, key = ((pki / f"second.{kind}").read_text() for kind in ("crt", "key"))
    user = plugin(tmp_path, f"{V1}beta1", clientCertificateData=certificate, clientKeyData=key)
    connect(secure, user, **secure.trust).list_pods()
    assert secure.requests[0].subject == "system:node:second"
    assert json.loads((tmp_path / "asked").read_text())["apiVersion"] == f"{V1}beta1"


def test_a_plugin_runs_again_only_on_refusal_or_expiry(server, connect, tmp_path):
    client = connect(server, plugin(tmp_path, token="a"))
    client.list_pods()
    plugin(tmp_path, token="b", expirationTimestamp="2001-01-01T00:00:00Z")
    client.list_pods()
    server.answer = lambda request: request.token == "a" and (401, {})
    client.list_pods()
    plugin(tmp_path, token="c")
    client.list_pods()
    assert [request.token for request in server.requests] == ["a", "a", "a", "b", "c"]


def test_a_plugin_is_not_run_from_a_file_that_anyone_can_change(server, connect, tmp_path):
    client = connect(server, plugin(tmp_path, token="a"))
    (tmp_path / "config").chmod(0o666)
    with pytest.raises(MemqosError, match="was not run"):
        client.list_pods()
    assert not (tmp_path / "asked").exists()


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo no role >&2; exit 3", "exited with 3: no role"),
        ("echo hello", "gave no credential"),
        ("""echo '{"status": {}}'""", "neither a token"),
    ],
)
def test_a_failing_plugin_is_explained(server, connect, script, message):
    user = {"exec": {"apiVersion": V1, "command": "sh", "args": ["-c", script]}}
    with pytest.raises(MemqosError, match=message):
        connect(server, user).list_pods()


def test_a_token_file_is_read_again(server, connect, tmp_path):
    client = connect(server, {"tokenFile": "token"})
    for token in "ab":
        (tmp_path / "token").write_text(token + "\n")
        client.list_pods()
    assert [request.token for request in server.requests] == ["a", "b"]


def test_the_service_account(secure, tmp_path, monkeypatch):
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", str(tmp_path))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(secure.server_port))
    with pytest.raises(MemqosError, match="no service account"):
        ApiClient(None, "n1").list_pods()
    for name in ("token", "namespace", "ca.crt"):
        (tmp_path / name).write_text(name)
    endpoint, token = credentials.Credentials(None).current()
    assert (endpoint.server, endpoint.authority, token) == (secure.url, b"ca.crt", "token")


@pytest.mark.parametrize(
    "user",
    [
        {"username": "system:node:ip-1.internal"},
        {"extra": {"authentication.kubernetes.io/node-name": ["ip-1.internal"]}},
    ],
)
def test_the_server_tells_which_node_a_token_is_for(server, connect, user):
    server.answer = lambda request: (201, {"status": {"userInfo": user}})
    assert connect(server, node=None).node_name == "ip-1.internal"


def test_the_host_name_counts_only_if_it_is_a_node(server, connect, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "Host")
    monkeypatch.setattr(socket, "getfqdn", lambda: "host.lan")
    with pytest.raises(MemqosError, match="name in the cluster is not known"):
        connect(server, node=None).list_pods()
    server.answer = lambda request: request.path == "/api/v1/nodes/host.lan" and (200, {})
    assert connect(server, node=None).node_name == "host.lan"


def test_a_refusal_carries_its_status_and_wait(server, connect):
    server.answer = lambda request: (429, {"message": "busy\x1b"}, {"Retry-After": "7"})
    with pytest.raises(ApiError, match=r"429: busy\\x1b") as caught:
        connect(server).list_pods()
    assert caught.value.retry_after == 7


def test_a_server_that_never_answers(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        path = write_kubeconfig(tmp_path / "config", f"http://127.0.0.1:{mute.getsockname()[1]}")
        with pytest.raises(MemqosError, match="timed out"):
            ApiClient(path, "n1", timeout=0.05).list_pods()


@pytest.mark.parametrize("text", ["", "clusters: 1", "clusters: []\ncontexts: []", "[1]"])
def test_a_bad_kubeconfig_is_named(tmp_path, text):
    (tmp_path / "config").write_text(text)
    with pytest.raises(MemqosError, match=str(tmp_path)):
        ApiClient(str(tmp_path / "config"), "n1").list_pods()


def test_pods_from_a_file_do_not_cost_the_client_library():
    script = "import sys, memqos.kube.sources; sys.exit('urllib3' in sys.modules)"
    assert subprocess.run([Path(sys.executable), "-c", script]).returncode == 0
