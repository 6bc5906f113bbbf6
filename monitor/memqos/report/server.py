"""Serves the metrics. A slow scraper holds one thread for a few seconds, and nothing else."""

import gzip
import socket
import ssl
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client.exposition import gzip_accepted

from memqos.config import Config, Tls
from memqos.errors import MemqosError
from memqos.report.exposition import CONTENT_TYPE, Exposition
from memqos.report.metrics import Ledger

CONNECTION_SECONDS = 10
MAX_CONNECTIONS = 16
_REMEMBERED_SCRAPERS = 64
# A scraper that is new to this daemon may have read older series from the one before it.
_NEWCOMER_SECONDS = 120
# Sent by Prometheus and by the agents that stand in for it.
_SCRAPER_HEADER = "X-Prometheus-Scrape-Timeout-Seconds"


class _Handler(BaseHTTPRequestHandler):
    server: "MetricsServer"
    timeout = CONNECTION_SECONDS

    def do_GET(self) -> None:
        began, is_scraper = time.monotonic(), _SCRAPER_HEADER in self.headers
        scraper = (self.client_address[0], self.headers.get("User-Agent", "")[:100])
        last_scrape = self.server.last_scrape(scraper) if is_scraper else float("inf")
        body = self.server.exposition.render(last_scrape)
        # A scraper that gave up has not seen its zeros.
        if is_scraper and time.monotonic() - began < _timeout(self.headers[_SCRAPER_HEADER]):
            self.server.note_scrape(scraper, began)
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", CONTENT_TYPE)
        if gzip_accepted(self.headers.get("Accept-Encoding", "")):
            body = gzip.compress(body, compresslevel=1)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""


def _timeout(header: str) -> float:
    try:
        return float(header)
    except ValueError:
        return CONNECTION_SECONDS


class MetricsServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, config: Config, ledger: Ledger) -> None:
        host, _, port = config.listen.rpartition(":")
        self.address_family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        self.exposition = Exposition(ledger)
        self._tls = _tls_context(config.tls) if config.tls else None
        self._scrapers: dict[tuple[str, str], float] = {}
        self._open: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        try:
            super().__init__((host.strip("[]"), int(port)), _Handler)
        except OSError as error:
            raise MemqosError(
                f"Cannot listen on {config.listen}: {error.strerror}.",
                "Stop what holds the port (another memqos?), or set `listen` to another.",
            ) from error

    def start(self) -> None:
        threading.Thread(target=self._accept_forever, name="metrics", daemon=True).start()

    def server_bind(self) -> None:
        """Without HTTPServer's reverse lookup of the host name, which can hang."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)

    def last_scrape(self, scraper: tuple[str, str]) -> float:
        return self._scrapers.get(scraper, time.monotonic() - _NEWCOMER_SECONDS)

    def note_scrape(self, scraper: tuple[str, str], began: float) -> None:
        with self._lock:
            self._scrapers.pop(scraper, None)
            self._scrapers[scraper] = began
            if len(self._scrapers) > _REMEMBERED_SCRAPERS:
                del self._scrapers[next(iter(self._scrapers))]

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = super().get_request()
        if self._tls:
            connection = self._tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        with self._lock:
            self._open[connection] = None
            # The oldest makes room, so that connections which hang cannot lock scrapers out.
            if len(self._open) > MAX_CONNECTIONS:
                oldest = next(iter(self._open))
                del self._open[oldest]
                with suppress(OSError):
                    socket.socket.shutdown(oldest, socket.SHUT_RDWR)
        return connection, address

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._open.pop(request, None)
        super().close_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that hangs up or fails its handshake is not worth a traceback."""
        with suppress(OSError):
            raise

    def _accept_forever(self) -> None:
        while True:
            self.handle_request()  # Unlike serve_forever(), this does not wake twice a second.


def _tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(tls.certificate, tls.key, password="")
        if tls.client_ca:
            context.load_verify_locations(tls.client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as error:
        raise MemqosError(
            f"Cannot load the files under `tls`: {error}.",
            "Give PEM files that root can read, and a key with no passphrase.",
        ) from error
    return context
