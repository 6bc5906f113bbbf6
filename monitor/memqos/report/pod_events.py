"""Warning Events on pods, merged and rate-limited with the figures of client-go's correlator."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TypeVar

from memqos.errors import MemqosError
from memqos.kube.api import ApiClient, ApiError, Object
from memqos.kube.pod import Pod
from memqos.units import printable

log = logging.getLogger(__name__)

QUEUE_SIZE = 1000
BURST = 25
REFILL_SECONDS = 300
SIMILAR_MESSAGES = 10
SIMILAR_SECONDS = 600
COMBINED = "(combined from similar events): "
_REMEMBERED = 1024
_MAX_MESSAGE_BYTES = 1024
_MAX_NAME = 253
_T = TypeVar("_T")


@dataclass(slots=True)
class _Series:
    """One Event object, and how often what it tells has happened."""

    name: str
    first_at: str
    count: int = 0
    created: bool = False


@dataclass(slots=True)
class _Allowance:
    at: float
    tokens: float = BURST


@dataclass(slots=True)
class _Similar:
    at: float
    messages: set[int] = field(default_factory=set)


class PodEvents:
    """`sent`, `dropped` (rate limit or full queue) and `failed` add up to the posts handled."""

    def __init__(
        self,
        client: ApiClient,
        node_name: str | None = None,
        retry_delays: tuple[float, ...] = (1, 5, 15, 30),
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.sent = self.dropped = self.failed = 0
        self._client = client
        self._node_name = node_name
        self._retry_delays = retry_delays
        self._clock = clock
        self._series: dict[Hashable, _Series] = {}
        self._allowances: dict[Hashable, _Allowance] = {}
        self._similar: dict[Hashable, _Similar] = {}
        self._problem = ""
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._queue: queue.Queue[tuple[Pod, str, _Series, Object] | None] = queue.Queue(QUEUE_SIZE)
        self._thread = threading.Thread(target=self._run, name="pod-events", daemon=True)
        self._thread.start()

    def post(self, pod: Pod, reason: str, message: str) -> None:
        """Never blocks. Limits apply before the queue, so that one pod cannot fill it."""
        message = printable(message)
        now = self._clock()
        stamp = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        with self._lock:
            combined = self._is_one_of_many(pod, reason, message, now)
            key = (pod.uid, reason, None if combined else hash(message))
            series = _recall(self._series, key, _Series(_event_name(pod), stamp))
            series.count += 1  # Even if it is dropped, so that the next update catches up.
            text = (COMBINED * combined + message).encode()[:_MAX_MESSAGE_BYTES]
            update = {
                "count": series.count,
                "lastTimestamp": stamp,
                "message": text.decode(errors="ignore"),
            }
            if self._take_token(pod, now):
                with suppress(queue.Full):
                    self._queue.put_nowait((pod, reason, series, update))
                    return
            self.dropped += 1

    def stop(self, timeout: float = 2.0) -> None:
        """Give what is queued a moment to go out, without retries."""
        self._stopping.set()
        with suppress(queue.Full):
            self._queue.put(None, timeout=timeout)
            self._thread.join(timeout)

    def _is_one_of_many(self, pod: Pod, reason: str, message: str, now: float) -> bool:
        similar = _recall(self._similar, (pod.uid, reason), _Similar(now))
        if now - similar.at > SIMILAR_SECONDS:
            similar.messages.clear()
        similar.at = now
        if len(similar.messages) < SIMILAR_MESSAGES:
            similar.messages.add(hash(message))
        return len(similar.messages) == SIMILAR_MESSAGES

    def _take_token(self, pod: Pod, now: float) -> bool:
        allowance = _recall(self._allowances, pod.uid, _Allowance(now))
        tokens = min(BURST, allowance.tokens + (now - allowance.at) / REFILL_SECONDS)
        allowance.at, allowance.tokens = now, tokens - 1 if tokens >= 1 else tokens
        return tokens >= 1

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                self._send_patiently(*item)
            except Exception as error:  # Events are best effort, and the thread must outlive any.
                if str(error) != self._problem:
                    expected = isinstance(error, MemqosError)
                    log.warning("An Event was not recorded. %s", error, exc_info=not expected)
                self._problem = str(error)
                self.failed += 1
            else:
                self._problem = ""
                self.sent += 1

    def _send_patiently(self, pod: Pod, reason: str, series: _Series, update: Object) -> None:
        for delay in self._retry_delays:
            try:
                return self._send(pod, reason, series, update)
            except MemqosError as error:
                if isinstance(error, ApiError):
                    if error.status < 500 and error.status != 429:
                        raise
                    delay += error.retry_after
                if self._stopping.wait(delay):
                    raise
        return self._send(pod, reason, series, update)

    def _send(self, pod: Pod, reason: str, series: _Series, update: Object) -> None:
        if series.created:
            try:
                self._client.patch_event(pod.namespace, series.name, update)
                return
            except ApiError as error:
                if error.status != 404:  # Events expire after an hour.
                    raise
        node_name = self._node_name or self._client.node_name
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"name": series.name, "namespace": pod.namespace},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "namespace": pod.namespace,
                "name": pod.name,
                # For a mirror pod, `kubectl describe` looks for the static pod's UID, not its own.
                "uid": pod.uid,
            },
            "type": "Warning",
            "reason": reason,
            "source": {"component": "memqos", "host": node_name},
            "reportingComponent": "memqos",
            "reportingInstance": node_name,
            "firstTimestamp": series.first_at,
        }
        try:
            self._client.create_event(pod.namespace, event | update)
        except ApiError as error:
            if error.status != 409:
                raise
            # An earlier try arrived, although its answer did not.
            self._client.patch_event(pod.namespace, series.name, update)
        series.created = True


def _event_name(pod: Pod) -> str:
    suffix = f".{time.time_ns():x}"
    return pod.name[: _MAX_NAME - len(suffix)].rstrip(".-") + suffix


def _recall(cache: dict[Hashable, _T], key: Hashable, new: _T) -> _T:
    """The entry for key, or else `new`, in a cache that forgets the least recently used."""
    cache[key] = entry = cache.pop(key, new)
    if len(cache) > _REMEMBERED:
        del cache[next(iter(cache))]
    return entry
