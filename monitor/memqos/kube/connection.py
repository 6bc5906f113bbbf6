"""HTTP to the API server, with a deadline on every wait and whichever credential is current."""

import socket
import ssl
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote, urlencode

import msgspec
import urllib3
from urllib3.exceptions import HTTPError, InsecureRequestWarning, ReadTimeoutError

from memqos import __version__
from memqos.errors import MemqosError
from memqos.kube.credentials import Credentials, Endpoint
from memqos.units import printable

# The kernel gives up on a peer that has vanished after about a minute.
_KEEPALIVE = [
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 30),
    (socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 10),
    (socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3),
]

urllib3.disable_warnings(InsecureRequestWarning)  # Only a kubeconfig can ask for that.


class Connection:
    """Safe to share between threads. Requests are rare, so each has a socket of its own."""

    def __init__(self, kubeconfig: str | None, timeout: float) -> None:
        self._credentials = Credentials(kubeconfig)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._tls: tuple[Endpoint, ssl.SSLContext] | None = None

    def certified_node_name(self) -> str | None:
        return self._current()[0].node_name()

    @contextmanager
    def request(
        self,
        method: str,
        path: str,
        params: Mapping[str, str] | None = None,
        body: object = None,
        silence: float | None = None,
    ) -> Iterator[urllib3.BaseHTTPResponse]:
        """A response of any status, with its body still to be read.

        With `silence`, a body that pauses for so many seconds simply ends.
        """
        headers = {"Accept": "application/json", "User-Agent": f"memqos/{__version__}"}
        if body is not None:
            subtype = "merge-patch+json" if method == "PATCH" else "json"
            headers["Content-Type"] = f"application/{subtype}"
        target = f"{path}?{urlencode(params)}" if params else path
        server = "its address"
        try:
            for is_last_try in (False, True):
                endpoint, token, tls = self._current()
                server = endpoint.server
                with _manager(endpoint, tls) as manager:
                    response = manager.urlopen(
                        method,
                        server.rstrip("/") + target,
                        body=None if body is None else msgspec.json.encode(body),
                        headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}),
                        timeout=urllib3.Timeout(self._timeout, read=silence or self._timeout),
                        retries=False,
                        redirect=False,
                        preload_content=False,
                    )
                with closing(response):
                    if response.status == HTTPStatus.UNAUTHORIZED and not is_last_try:
                        with self._lock:
                            self._credentials.rejected()
                        continue
                    try:
                        yield response
                    except ReadTimeoutError:
                        if not silence:
                            raise
                    return
        except (HTTPError, OSError) as error:
            cause = error.__cause__ or error
            raise MemqosError(
                f"Cannot reach the API server at {printable(server)}: "
                f"{printable(str(cause) or type(cause).__name__).rstrip('.')}.",
                "Check that it is up, and that the kubeconfig has its address and authority.",
            ) from error

    def _current(self) -> tuple[Endpoint, str, ssl.SSLContext]:
        with self._lock:
            endpoint, token = self._credentials.current()
            if self._tls is None or self._tls[0] != endpoint:
                self._tls = endpoint, endpoint.tls_context()
            return endpoint, token, self._tls[1]


def _manager(endpoint: Endpoint, tls: ssl.SSLContext) -> urllib3.PoolManager:
    options: dict[str, Any] = {
        "ssl_context": tls,
        "server_hostname": endpoint.server_name,
        "socket_options": _KEEPALIVE,
    }
    if not endpoint.proxy:
        return urllib3.PoolManager(**options)
    login = urllib3.util.parse_url(endpoint.proxy).auth
    headers = urllib3.make_headers(proxy_basic_auth=login and unquote(login))
    return urllib3.ProxyManager(endpoint.proxy, proxy_headers=headers, **options)
