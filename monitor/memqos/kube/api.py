"""The few things that memqos asks of the API server."""

import logging
import os
import random
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import quote

import msgspec

from memqos.errors import MemqosError
from memqos.kube import k3s
from memqos.kube.kubelet_config import parse_flags
from memqos.kube.pod import Pod, parse_pod
from memqos.kube.quantity import parse_quantity
from memqos.units import printable

if TYPE_CHECKING:
    from urllib3 import BaseHTTPResponse

log = logging.getLogger(__name__)

PAGE_SIZE = 250
_WATCH_SECONDS = (300, 600)
_LONGEST_RETRY_AFTER = 300
_REMEDIES = {
    401: "Check that the credential has not expired, and that the node's clock is right.",
    403: "Let this identity get its Node, list and watch pods, and create and patch Events.",
    404: "Check the node's name against `kubectl get nodes`.",
    429: "It is overloaded; try again later.",
}
_T = TypeVar("_T")
Object = dict[str, Any]


class ApiError(MemqosError):
    """The API server answered, and refused."""

    def __init__(self, status: int, message: str, retry_after: float = 0) -> None:
        super().__init__(
            f"The API server answered {status}: {printable(message[:400]).rstrip('.')}.",
            _REMEDIES.get(status, "Check the API server's health."),
        )
        self.status = status
        self.retry_after = min(retry_after, _LONGEST_RETRY_AFTER)
        # Too old to resume from, or from a future that a restore of etcd has undone.
        self.version_is_lost = status == 410 or "Too large resource version" in message


class NodeInfo(msgspec.Struct, frozen=True):
    name: str
    kubelet_version: str
    capacity: int
    kubelet_arguments: tuple[str, ...] = ()  # Flags that only the Node tells of, as with k3s.


class _ListMeta(msgspec.Struct, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str = ""
    next_page: str = ""


class _Page(msgspec.Struct):
    metadata: _ListMeta
    items: list[msgspec.Raw] | None  # Decoded one at a time, to keep the peak of memory low.


class _Change(msgspec.Struct):
    type: str
    object: Object


class ApiClient:
    """Nothing is read or sent until the first call, so the server and the files may come later."""

    def __init__(
        self, kubeconfig: str | None, node_name: str | None, timeout: float = 10.0
    ) -> None:
        # Imported here because it is slow to import, and of no use when pods come from a file.
        from memqos.kube.connection import Connection

        self._connection = Connection(kubeconfig, timeout)
        self._node_name = node_name or (None if kubeconfig else os.environ.get("NODE_NAME"))

    @property
    def node_name(self) -> str:
        """May ask the API server, and so may raise MemqosError."""
        if not self._node_name:
            self._node_name = (
                self._connection.certified_node_name() or self._own_node() or self._host_node()
            )
        return self._node_name

    def list_pods(self) -> list[Pod]:
        """This node's pods. One that cannot be understood is logged and left out."""
        pods: list[Pod] = []

        def collect(obj: Object) -> None:
            try:
                pods.append(parse_pod(obj))
            except MemqosError as error:
                log.warning("%s", skipped(obj, error))

        self.visit_pods(collect)
        return pods

    def visit_pods(self, visit: Callable[[Object], None], not_before: str = "0") -> str:
        """Pass each pod of this node to `visit`, and return the version to watch from.

        The default is served from the watch cache. "" asks for the newest state, for which servers
        before 1.31 read every pod of the cluster from etcd.
        """
        paging = {"limit": str(PAGE_SIZE)}
        # As in client-go: a limit together with a version would bypass the cache.
        params = dict(paging) if not_before in ("", "0") else {}
        if not_before:
            params["resourceVersion"] = not_before
        while True:
            page = self._call("GET", "/api/v1/pods", _Page, self._selector() | params)
            for item in page.items or ():
                visit(_decode(item, Object))
            if not page.metadata.next_page:
                return page.metadata.version
            params = paging | {"continue": page.metadata.next_page}

    def watch_pods(
        self, version: str, silence: float, on_open: Callable[[Callable[[], None]], None]
    ) -> Iterator[tuple[str, Object]]:
        """Changes and bookmarks, until the server ends the watch or says nothing for `silence`.

        Once the server has accepted, `on_open` gets a function that ends the watch from any thread.
        """
        params = self._selector() | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": version,
            "timeoutSeconds": str(random.randint(*_WATCH_SECONDS)),
        }
        with self._connection.request("GET", "/api/v1/pods", params, silence=silence) as response:
            _check(response)
            on_open(lambda: _hang_up(response))
            for line in _lines(iter(response.read1, b"")):
                change = _decode(line, _Change)
                if change.type == "ERROR":
                    raise _refusal(change.object, 500)
                yield change.type, change.object

    def read_node(self) -> NodeInfo:
        node = self._read_node(self.node_name)
        try:
            annotation = (node["metadata"].get("annotations") or {}).get(k3s.NODE_ARGS_ANNOTATION)
            flags = parse_flags(k3s.annotated_arguments(_decode(annotation or "[]", list[str])))
            return NodeInfo(
                name=self.node_name,
                kubelet_version=node["status"]["nodeInfo"]["kubeletVersion"],
                capacity=int(parse_quantity(node["status"]["capacity"]["memory"])),
                kubelet_arguments=tuple(
                    f"--{flag}={value}" for flag, values in flags.items() for value in values
                ),
            )
        except (KeyError, TypeError):
            raise MemqosError(
                f"The Node {printable(self.node_name)} has no version or memory capacity yet.",
                "Wait for the kubelet to report its status.",
            ) from None

    def create_event(self, namespace: str, event: Object) -> None:
        self._call("POST", _events_path(namespace), msgspec.Raw, body=event)

    def patch_event(self, namespace: str, name: str, patch: Object) -> None:
        path = f"{_events_path(namespace)}/{quote(name, safe='')}"
        self._call("PATCH", path, msgspec.Raw, body=patch)

    def _selector(self) -> dict[str, str]:
        return {"fieldSelector": f"spec.nodeName={self.node_name}"}

    def _read_node(self, name: str) -> Object:
        return self._call("GET", f"/api/v1/nodes/{quote(name, safe='')}", Object)

    def _own_node(self) -> str | None:
        """Ask who we are (1.28 and later). On EKS only the server can map a token to its node."""
        group = "authentication.k8s.io/v1"
        review = {"apiVersion": group, "kind": "SelfSubjectReview"}
        try:
            answer = self._call("POST", f"/apis/{group}/selfsubjectreviews", Object, body=review)
        except ApiError as error:
            if error.status not in (403, 404):
                raise
            return None
        match answer.get("status", {}).get("userInfo"):
            case {"username": str(user)} if user.startswith("system:node:"):
                return user.removeprefix("system:node:")
            case {"extra": {"authentication.kubernetes.io/node-name": [str(name)]}}:
                return name
        return None

    def _host_node(self) -> str:
        """Checked against the Nodes, since a wrong guess would pass for a node with no pods."""
        for guess in (socket.gethostname, socket.getfqdn):
            try:
                self._read_node(name := guess().lower())
                return name
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                refusal = error
        raise MemqosError(
            f"This node's name in the cluster is not known. {refusal.problem}",
            "Give the name that `kubectl get nodes` shows; in a pod, set NODE_NAME.",
        )

    def _call(
        self,
        method: str,
        path: str,
        result: type[_T],
        params: Mapping[str, str] | None = None,
        body: Object | None = None,
    ) -> _T:
        with self._connection.request(method, path, params, body) as response:
            _check(response)
            return _decode(response.read(), result)


def skipped(obj: Object, error: MemqosError) -> str:
    """What to say of a pod that cannot be understood."""
    metadata = obj.get("metadata") or {}
    name = printable(f"{metadata.get('namespace')}/{metadata.get('name')}")
    return f"The pod {name} was skipped. {error.problem}"


def _events_path(namespace: str) -> str:
    return f"/api/v1/namespaces/{quote(namespace, safe='')}/events"


def _decode(data: bytes | str | msgspec.Raw, result: type[_T]) -> _T:
    try:
        return msgspec.json.decode(data, type=result)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise MemqosError(
            f"The API server's answer cannot be understood: {printable(str(error))}.",
            "Check that the kubeconfig's address is that of an API server.",
        ) from None


def _check(response: "BaseHTTPResponse") -> None:
    if 200 <= response.status < 300:
        return
    status: Object = {"message": response.reason}
    with suppress(MemqosError):
        status |= _decode(response.read(), Object)
    if (wait := response.headers.get("Retry-After", "")).isdecimal():
        status["details"] = {"retryAfterSeconds": int(wait)}
    raise _refusal(status, response.status)


def _refusal(status: Object, code: int) -> ApiError:
    wait = (status.get("details") or {}).get("retryAfterSeconds") or 0
    return ApiError(status.get("code") or code, str(status.get("message")), wait)


def _lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        *lines, rest = (rest + chunk).split(b"\n")
        yield from filter(None, lines)


def _hang_up(response: "BaseHTTPResponse") -> None:
    with suppress(OSError, RuntimeError, ValueError):  # Each means that it has ended already.
        response.shutdown()
