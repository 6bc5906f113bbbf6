"""What every source of pods shares: the pods, their freshness, and the thread that keeps them."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable

from memqos.errors import MemqosError
from memqos.kube.pod import Pod

log = logging.getLogger(__name__)

MAX_DELETED = 5000


class PodStore(ABC):
    def __init__(self) -> None:
        self.synced = False
        self.problem = ""
        self._lock = threading.Lock()
        self._pods: dict[str, Pod] = {}
        self._deleted: deque[Pod] = deque(maxlen=MAX_DELETED)
        self._healthy = False
        self._good_at = time.monotonic()
        self._on_change: Callable[[], None] = lambda: None
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None

    def fetch(self) -> list[Pod]:
        self._load()
        return list(self.pods().values())

    def start(self, on_change: Callable[[], None]) -> None:
        self._on_change = on_change
        self._thread = threading.Thread(target=self._run, name="pods", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        self._interrupt()
        if self._thread:
            self._thread.join(timeout=1)

    def pods(self) -> dict[str, Pod]:
        with self._lock:
            return dict(self._pods)

    def take_deleted(self) -> list[Pod]:
        with self._lock:
            deleted = list(self._deleted)
            self._deleted.clear()
        return deleted

    def stale_for(self) -> float:
        return 0.0 if self._healthy else time.monotonic() - self._good_at

    @abstractmethod
    def _load(self) -> None:
        """Read every pod."""

    @abstractmethod
    def _follow(self) -> float:
        """Keep up for a while, and return the seconds to wait before the next call."""

    @abstractmethod
    def _retry_delay(self, error: Exception) -> float: ...

    def _interrupt(self) -> None:  # noqa: B027
        """Make `_follow` return, if it can block for long."""

    def _run(self) -> None:
        delay = 0.0
        while not self._stopping.wait(delay):
            try:
                delay = self._follow()
            except Exception as error:  # Whatever it was, names must catch up afterwards.
                if not self._stopping.is_set():
                    self._failed(error)
                delay = self._retry_delay(error)

    def _failed(self, error: Exception) -> None:
        expected = isinstance(error, MemqosError)
        problem = str(error) if expected else f"Reading pods failed: {error!r}."
        if problem != self.problem:
            log.warning("Pods are out of sync. %s", problem, exc_info=not expected)
        self._healthy, self.problem = False, problem

    def _in_sync(self, problem: str = "") -> None:
        if self.problem and not self._healthy:
            log.info("Pods are in sync again.")
        self._good_at, self._healthy, self.problem = time.monotonic(), True, problem

    def _replace(self, pods: Iterable[Pod]) -> None:
        fresh = {pod.uid: pod for pod in pods}
        with self._lock:
            old = self._pods
            self._deleted.extend(pod for uid, pod in old.items() if uid not in fresh)
            self._pods = {
                uid: old[uid] if old.get(uid) == pod else pod for uid, pod in fresh.items()
            }
        changed = old != fresh or not self.synced
        self.synced = True
        if changed:
            self._notify()

    def _put(self, pod: Pod) -> None:
        with self._lock:
            if self._pods.get(pod.uid) == pod:
                return
            self._pods[pod.uid] = pod
        self._notify()

    def _remove(self, pod: Pod) -> None:
        with self._lock:
            if self._pods.get(pod.uid, pod).api_uid != pod.api_uid:
                return  # An earlier mirror of a static pod that is still there.
            self._pods.pop(pod.uid, None)
            self._deleted.append(pod)
        self._notify()

    def _notify(self) -> None:
        try:
            self._on_change()
        except Exception:
            log.exception("A change of pods could not be passed on.")
