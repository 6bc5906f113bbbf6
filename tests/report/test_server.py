import gzip
import http.client
import shutil
import socket
import ssl
import subprocess
import threading
from contextlib import ExitStack, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families as parse_text

from manual import promtool
from memqos.config import Config, Tls
from memqos.errors import MemqosError
from memqos.report import metrics
from memqos.report.metrics import Ledger, Subject
from memqos.report.server import CONNECTION_SECONDS, MAX_CONNECTIONS, MetricsServer

DB = Subject("shop", "db", "app", "Guaranteed")
# Shorter than the server's own timeout, so that waiting for that cannot pass a test.
PATIENCE = CONNECTION_SECONDS / 2


def scraper(name):
    return {
        "X-Prometheus-Scrape-Timeout-Seconds": "10",
        "User-Agent": name,
        "Accept-Encoding": "gzip",
    }


@pytest.fixture
def ledger():
    ledger = Ledger()
    ledger.add(metrics.OOM_KILLS, DB, 1, "pod")
    return ledger


@pytest.fixture
def serve(ledger):
    with ExitStack() as stack:

        def serve(tls=None):
            server = MetricsServer(Config(listen="127.0.0.1:0", tls=tls), ledger)
            stack.enter_context(server)
            # start() has no end, and would outlive the test.
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            stack.callback(server.shutdown)
            return server.socket.getsockname()

        yield serve


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """Three self-signed identities, each as (certificate, key)."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to make certificates")
    directory = tmp_path_factory.mktemp("pem")
    names = ("server", "client", "stranger")
    for name in names:
        command = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 "
            f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1 -out {name} -keyout {name}.key"
        )
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return {name: (str(directory / name), str(directory / f"{name}.key")) for name in names}


def client(pem, identity=None):
    context = ssl.create_default_context(cafile=pem["server"][0])
    if identity:
        context.load_cert_chain(*pem[identity])
    return context


def get(address, headers=None, context=None):
    if context:
        connection = http.client.HTTPSConnection(*address, timeout=PATIENCE, context=context)
    else:
        connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
    try:
        connection.request("GET", "/metrics", headers=headers or {})
        response = connection.getresponse()
        zipped = response.headers["Content-Encoding"] == "gzip"
        assert zipped == ("Accept-Encoding" in (headers or {}))
        return (gzip.decompress(response.read()) if zipped else response.read()).decode()
    finally:
        connection.close()


def kills(text):
    samples = [sample for family in parse_text(text) for sample in family.samples]
    return {s.labels["pod"]: s.value for s in samples if s.name == metrics.OOM_KILLS.name}


def test_each_scraper_sees_a_first_increase_once(serve, ledger):
    address = serve()
    assert kills(get(address, scraper("a"))) == {"db": 0}
    assert kills(get(address, scraper("a"))) == {"db": 1}
    assert kills(get(address, scraper("b"))) == {"db": 0}
    ledger.add(metrics.OOM_KILLS, DB._replace(pod="job"), 2, "pod")
    for name in "ab":
        assert kills(get(address, scraper(name))) == {"db": 1, "job": 0}
        assert kills(get(address, scraper(name))) == {"db": 1, "job": 2}


def test_a_plain_client_gets_true_values_and_takes_nothing_from_a_scraper(serve):
    address = serve()
    assert kills(get(address, {"User-Agent": "a"})) == {"db": 1}
    assert kills(get(address, scraper("a"))) == {"db": 0}


def test_a_taken_port_is_explained(serve, ledger):
    listen = "{}:{}".format(*serve())
    with pytest.raises(MemqosError) as raised:
        MetricsServer(Config(listen=listen), ledger)
    assert raised.value.problem == f"Cannot listen on {listen}: Address already in use."
    assert "`listen`" in raised.value.remedy


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("sent", [b"", b"\x16\x03"], ids=["silent", "unfinished"])
def test_hanging_clients_do_not_lock_a_scraper_out(serve, pem, secure, sent, capfd):
    address = serve(Tls(*pem["server"]) if secure else None)
    with ExitStack() as stack:
        hanging = []
        for _ in range(MAX_CONNECTIONS + 4):
            hanging.append(stack.enter_context(socket.create_connection(address, PATIENCE)))
            hanging[-1].sendall(sent)
        assert kills(get(address, context=client(pem) if secure else None)) == {"db": 1}
        # The oldest was hung up on: reading it ends, rather than timing out.
        with suppress(ConnectionResetError):
            hanging[0].makefile("rb").read()
    assert "Traceback" not in capfd.readouterr().err


def test_tls_refuses_plain_text_and_goes_on_serving(serve, pem):
    address = serve(Tls(*pem["server"]))
    with pytest.raises((ConnectionError, http.client.BadStatusLine)):
        get(address)
    assert kills(get(address, context=client(pem))) == {"db": 1}


@pytest.mark.parametrize("identity", [None, "stranger"])
def test_only_a_client_with_a_trusted_certificate_is_served(serve, pem, identity):
    address = serve(Tls(*pem["server"], client_ca=pem["client"][0]))
    with pytest.raises((ssl.SSLError, ConnectionError)):
        get(address, context=client(pem, identity))
    assert kills(get(address, context=client(pem, "client"))) == {"db": 1}


@pytest.mark.parametrize("fault", ["missing", "wrong key", "passphrase", "not a CA"])
def test_bad_tls_files_are_explained(serve, pem, tmp_path, fault):
    certificate, key = pem["server"]
    locked = str(tmp_path / "locked")
    subprocess.run(
        ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked],
        check=True,
    )
    tls = {
        "missing": Tls(str(tmp_path / "absent"), key),
        "wrong key": Tls(certificate, pem["client"][1]),
        "passphrase": Tls(certificate, locked),
        "not a CA": Tls(certificate, key, client_ca=key),
    }[fault]
    with pytest.raises(MemqosError, match="Cannot load the files under `tls`"):
        serve(tls)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ('a"} 1\nmemqos_forged{x="', 'a"} 1\\nmemqos_forged{x="'),
        ("back\\slash\\", "back\\slash\\"),
        ("\x1b[2J\r\0", "\\x1b[2J\\r\\x00"),
        ("\u202egnp.exe", "\\u202egnp.exe"),
        ("bad\udcff", "bad\\udcff"),
        ("naïve 名前", "naïve 名前"),
    ],
)
def test_label_text_stays_text(serve, ledger, name, shown):
    ledger.add(metrics.OOM_KILLS, DB._replace(pod=name), 3, "pod")
    address = serve()
    text = get(address)
    assert kills(text) == {"db": 1, shown: 3}
    subprocess.run([promtool(), "check", "metrics"], input=text.encode(), check=True)
