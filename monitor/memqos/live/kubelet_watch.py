"""Keeps up with the kubelet: its restarts, its files and its version."""

import logging
import threading
import time
from collections.abc import Callable

from msgspec import structs

from memqos.discovery import Discovery
from memqos.errors import MemqosError
from memqos.kube.api import NodeInfo
from memqos.kube.kubelet import find_kubelet, is_running, newer_files
from memqos.kube.settings import KubeletSettings
from memqos.node import Kubelet
from memqos.policy.versions import NEWEST_KNOWN

log = logging.getLogger(__name__)

_SEARCH_SECONDS = 1.0
# An upgraded kubelet tells the API server its version some time after it starts.
_NODE_REREADS = (2, 3, 5, 10, 20, 40)
_RETRY_SECONDS = 3


def _unknown(problem: str) -> Kubelet:
    return Kubelet(KubeletSettings(version=NEWEST_KNOWN), problem=problem)


class KubeletWatch:
    def __init__(self, discovery: Discovery, on_change: Callable[[], None]) -> None:
        self._discovery = discovery
        self._on_change = on_change
        self.kubelet = _unknown("The kubelet's version is not known yet.")
        self.node: NodeInfo | None = None
        self.running = True
        self._read_with: NodeInfo | None = None
        self._searched_at = 0.0
        self._restarted = threading.Event()
        if discovery.client is None:
            self.node = discovery.read_node()
        else:
            threading.Thread(target=self._follow_node, name="node", daemon=True).start()

    def refresh(self, urgent: bool = False) -> Kubelet:
        """While no kubelet runs, the last one's promise stands."""
        discovery = self._discovery
        if discovery.process and not is_running(discovery.process):
            self.running = False
            if urgent or time.monotonic() - self._searched_at >= _SEARCH_SECONDS:
                self._searched_at = time.monotonic()
                if successor := find_kubelet():
                    discovery.process, self.running, self._read_with = successor, True, None
                    self._restarted.set()
        node = self.node
        if node and node != self._read_with:
            self._read(node)
        return self.kubelet

    def review_files(self) -> None:
        if self.kubelet.problem:
            self._read_with = None
        elif self._discovery.process and self.running:
            pending = tuple(newer_files(self._discovery.process))
            if pending != self.kubelet.pending_files:
                self.kubelet = structs.replace(self.kubelet, pending_files=pending)

    def _read(self, node: NodeInfo) -> None:
        self._read_with = node
        try:
            self.kubelet = self._discovery.read_kubelet(node)
        except MemqosError as error:
            if str(error) != self.kubelet.problem:
                log.error("%s", error)
                self.kubelet = _unknown(str(error))

    def _follow_node(self) -> None:
        while True:
            for delay in _NODE_REREADS:
                self._ask()
                time.sleep(delay)
            self._restarted.wait()
            self._restarted.clear()

    def _ask(self) -> None:
        complaint = ""
        while True:
            try:
                node = self._discovery.read_node()
                break
            except MemqosError as error:
                if str(error) != complaint:
                    log.warning("%s", complaint := str(error))
                time.sleep(_RETRY_SECONDS)
        if node != self.node:
            self.node = node
            self._on_change()
