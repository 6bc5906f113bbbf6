"""HTTP to the API server, with a deadline on every wait and whichever credential is current."""

import logging
import socket
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import httpx2 as httpx
import msgspec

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

logging.getLogger(httpx.__name__).setLevel(logging.WARNING)  # It logs every request at INFO.


class Connection:
    """Safe to share between threads."""

    def __init__(self, kubeconfig: str | None, timeout: float) -> None:
        self._credentials = Credentials(kubeconfig)
        self._timeout = timeout
        self._lock = threading.Lock()
        self._client: tuple[Endpoint, httpx.Client] | None = None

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
    ) -> Iterator[httpx.Response]:
        """A response of any status, with its body still to be read.

        With `silence`, a body that pauses for so many seconds simply ends.
        """
        headers = {"Accept": "application/json", "User-Agent": f"memqos/{__version__}"}
        if body is not None:
            subtype = "merge-patch+json" if method == "PATCH" else "json"
            headers["Content-Type"] = f"application/{subtype}"
        server = "its address"
        try:
            for is_last_try in (False, True):
                endpoint, token, client = self._current()
                server = endpoint.server
                request = client.build_request(
                    method,
                    path,
                    params=params,
                    content=None if body is None else msgspec.json.encode(body),
                    headers=headers | ({"Authorization": f"Bearer {token}"} if token else {}),
                    timeout=httpx.Timeout(self._timeout, read=silence or self._timeout),
                    extensions={"sni_hostname": endpoint.server_name},
                )
                with closing(client.send(request, stream=True)) as response:
                    if response.status_code == httpx.codes.UNAUTHORIZED and not is_last_try:
                        with self._lock:
                            self._credentials.rejected()
                        continue
                    try:
                        yield response
                    except httpx.ReadTimeout:
                        if not silence:
                            raise
                    return
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise MemqosError(
                f"Cannot reach the API server at {printable(server)}: "
                f"{printable(str(error) or type(error).__name__).rstrip('.')}.",
                "Check that it is up, and that the kubeconfig has its address and authority.",
            ) from error

    def _current(self) -> tuple[Endpoint, str, httpx.Client]:
        with self._lock:
            endpoint, token = self._credentials.current()
            if self._client is None or self._client[0] != endpoint:
                # Connections are not kept, so an old client needs no closing while a watch uses it.
                transport = httpx.HTTPTransport(
                    verify=endpoint.tls_context(),
                    proxy=endpoint.proxy,
                    socket_options=_KEEPALIVE,
                    limits=httpx.Limits(max_keepalive_connections=0),
                )
                self._client = endpoint, httpx.Client(base_url=endpoint.server, transport=transport)
            return endpoint, token, self._client[1]
