"""This node's pods, kept up to date from the API server or from a file."""

import logging
import random
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from memqos.documents import read_documents
from memqos.errors import MemqosError
from memqos.kube.api import ApiClient, ApiError, Object, skipped
from memqos.kube.pod import Pod, parse_pod
from memqos.kube.pod_store import PodStore
from memqos.units import printable, quoted

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.25
_STEADY_WATCH_SECONDS = 10.0
_AS_KUBECTL = "Give pods as `kubectl get pods -A -o json` prints them."


class PodSource(Protocol):
    synced: bool  # It has listed the pods at least once.
    problem: str  # Why it is stale, or which pod it had to skip.

    def fetch(self) -> list[Pod]:
        """Read the pods once, or raise MemqosError."""

    def start(self, on_change: Callable[[], None]) -> None:
        """Follow the pods. `on_change` runs in the source's thread, also after the first list."""

    def stop(self) -> None: ...

    def pods(self) -> dict[str, Pod]:
        """A copy, by `Pod.uid`. A pod that has not changed stays the same object."""

    def take_deleted(self) -> list[Pod]:
        """The final state of each pod that was deleted since the last call."""

    def stale_for(self) -> float:
        """Seconds since the pods were last known to be right; 0 while they are."""


class ApiPods(PodStore):
    """`silence` allows for one bookmark a minute; `backoff` is the first delay and the longest."""

    def __init__(
        self, client: ApiClient, silence: float = 90.0, backoff: tuple[float, float] = (0.5, 30.0)
    ) -> None:
        super().__init__()
        self._client = client
        self._silence = silence
        self._backoff = backoff
        self._delay = backoff[0]
        self._version = "0"
        self._must_list = True
        self._skipped: dict[str, str] = {}
        self._hang_up: Callable[[], None] = lambda: None

    def _load(self) -> None:
        pods: list[Pod] = []

        def collect(obj: Object) -> None:
            if pod := self._parse(obj):
                pods.append(pod)

        self._skipped.clear()
        try:
            self._version = self._client.visit_pods(collect, self._version)
        except ApiError as error:
            if error.version_is_lost:
                self._version = ""
            raise
        self._must_list = False
        self._heard()
        self._replace(pods)

    def _follow(self) -> float:
        if self._must_list:
            self._load()
        began, version = time.monotonic(), self._version
        try:
            for kind, obj in self._client.watch_pods(version, self._silence, self._opened):
                self._apply(kind, obj)
        except MemqosError as error:
            if time.monotonic() - self._good_at < self._silence and self._healthy:
                self._good_at = time.monotonic()  # It was well until this moment.
            if not (isinstance(error, ApiError) and error.version_is_lost):
                raise
            self._must_list = True
            self._healthy = False
        finally:
            self._hang_up = lambda: None
            steady = self._version != version or time.monotonic() - began > _STEADY_WATCH_SECONDS
            if steady and self._healthy:
                self._delay = self._backoff[0]
        if time.monotonic() - self._good_at >= self._silence:
            self._healthy = False  # Until a new watch is accepted.
        return self._next_delay()

    def _opened(self, hang_up: Callable[[], None]) -> None:
        self._hang_up = hang_up
        self._heard()
        if self._stopping.is_set():
            hang_up()

    def _apply(self, kind: str, obj: Object) -> None:
        pod = None if kind == "BOOKMARK" else self._parse(obj)
        if kind == "DELETED":
            self._skipped.pop(obj["metadata"].get("uid"), None)
        self._heard()
        if pod:
            (self._remove if kind == "DELETED" else self._put)(pod)
        self._version = obj["metadata"]["resourceVersion"]

    def _parse(self, obj: Object) -> Pod | None:
        """The pod, or else the last state of it that could be understood."""
        uid = (obj.get("metadata") or {}).get("uid", "")
        try:
            pod = parse_pod(obj)
        except MemqosError as error:
            if uid not in self._skipped:
                self._skipped[uid] = skipped(obj, error)
                log.warning("%s", self._skipped[uid])
            return next((each for each in self.pods().values() if each.api_uid == uid), None)
        self._skipped.pop(uid, None)
        return pod

    def _heard(self) -> None:
        self._in_sync(next(iter(self._skipped.values()), ""))

    def _interrupt(self) -> None:
        self._hang_up()

    def _retry_delay(self, error: Exception) -> float:
        if not isinstance(error, MemqosError):
            self._must_list = True  # Resuming would bring the same change again.
        return self._next_delay() + (error.retry_after if isinstance(error, ApiError) else 0)

    def _next_delay(self) -> float:
        delay, self._delay = self._delay, min(self._delay * 2, self._backoff[1])
        return random.uniform(delay / 2, delay)


class FilePods(PodStore):
    def __init__(self, path: str | Path) -> None:
        super().__init__()
        self._path = Path(path)
        self._seen: tuple[int, ...] | None = None

    def _load(self) -> None:
        self._seen = self._signature()  # First, so that a write during the read is noticed.
        source = printable(str(self._path))
        documents = read_documents(self._path)
        # Also what a file looks like halfway through being rewritten.
        if not any(_kind(document) in ("Pod", "List", "PodList") for document in documents):
            raise MemqosError(f"{source} holds neither a Pod nor a list of pods.", _AS_KUBECTL)
        try:
            pods = [parse_pod(obj) for obj in _pod_objects(documents)]
        except MemqosError as error:
            raise MemqosError(f"{source}: {error.problem}", error.remedy) from error
        for pod in pods:
            if not pod.uid:
                raise MemqosError(
                    f"{source}: the pod {quoted(pod.name)} has no metadata.uid, "
                    "so its cgroup cannot be found.",
                    _AS_KUBECTL,
                )
        self._in_sync()
        self._replace(pods)

    def _follow(self) -> float:
        if self._healthy:
            self._good_at = time.monotonic()
        if self._signature() != self._seen:
            self._load()
        return _POLL_SECONDS

    def _retry_delay(self, error: Exception) -> float:
        if isinstance(error.__cause__, OSError):
            self._seen = None  # This can pass with no change to the file.
        return _POLL_SECONDS

    def _signature(self) -> tuple[int, ...]:
        try:
            status = self._path.stat()
        except OSError:
            return ()
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _kind(document: Any) -> str | None:
    """The kind. The items of a PodList carry none, and neither need a list that jq has made."""
    if isinstance(document, list):
        return "List"
    if not isinstance(document, dict):
        return None
    implied = "List" if "items" in document else "Pod" if "metadata" in document else None
    return document.get("kind") or implied


def _pod_objects(documents: Any) -> Iterator[Object]:
    if not isinstance(documents, list):
        raise MemqosError("A list's items are not a list.", _AS_KUBECTL)
    for document in documents:
        kind = _kind(document)
        if kind == "Pod":
            yield document
        elif isinstance(document, list):
            yield from _pod_objects(document)
        elif kind in ("List", "PodList"):
            yield from _pod_objects(document.get("items") or [])
