"""A node of a given size, and the work that is put on it."""

import contextlib
import random
import statistics
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from harness import MIB, Guest, Memqos, PodSpec, QuickNode, Resources, wait_until, workloads
from harness.cache import PROJECT
from harness.kube_files import PKI, credentials
from harness.quick_node import PODS_FILE

KERNEL = "6.12"
IN_GUEST = Path(__file__).with_name("in_guest.py")
CHURN_SECONDS = 2


class Scene:
    """Pods have two containers and a sandbox. Requests are small so that 1,100 of them fit."""

    def __init__(self, guest: Guest) -> None:
        self.guest = guest
        self.node = QuickNode(guest)
        self._serve_pods()
        self.memqos = Memqos(guest, kubeconfig="/etc/kubernetes/kubelet.conf").install()
        self._chance = random.Random(2570)
        self._made = 0
        members = {"app": Resources("16Mi", "64Mi", oom_group=False), "idle": Resources("1Mi")}
        self.worker = self.node.add_pod("worker", members)

    def measure(self, function: str, *arguments: object) -> Any:
        return self.guest.call(IN_GUEST, function, *arguments, timeout=3600)

    def grow_to(self, size: int) -> None:
        self.node.add_pods([self._next_pod() for _ in range(size - len(self.node.pods))])

    def start_memqos(self, **keys: Any) -> None:
        self.memqos.reset()
        self.memqos.configure(**keys)
        self.memqos.start()

        def knows_all() -> bool:
            return len(self.memqos.metrics().samples("memqos_floor_bytes")) == 2 * len(
                self.node.pods
            )

        wait_until(knows_all, 600, "memqos to know every pod")

    @contextlib.contextmanager
    def working(self, load: str) -> Iterator[None]:
        """`idle`; `reclaim`, a reader at its limit that never rests; or `churn`."""
        stop = threading.Event()
        churner = threading.Thread(target=self._churn, args=(stop,))
        reader = load == "reclaim" and self.worker["app"].spawn(workloads.loop_over_file(256))
        if load == "churn":
            churner.start()
        try:
            yield
        finally:
            stop.set()
            if reader:
                self.guest.run(f"kill -9 -{reader}")
            if load == "churn":
                churner.join()

    def _serve_pods(self) -> None:
        for path, content in credentials().items():
            self.guest.write(path, content)
        for name in "bench/pod_server.py", "tests/fake_api.py":
            self.guest.write(f"/run/bench/{Path(name).name}", (PROJECT / name).read_text())
        self.guest.spawn(
            f"python3 /run/bench/pod_server.py {PODS_FILE} {PKI} v{self.node.version}.0"
        )

    def _churn(self, stop: threading.Event) -> None:
        while not stop.wait(CHURN_SECONDS):
            self.node.remove_pod(self.node.pods[1])
            self.node.add_pods([self._next_pod()])

    def _next_pod(self) -> PodSpec:
        self._made += 1
        guaranteed = {"app": Resources(limit=3 * MIB), "side": Resources(limit=3 * MIB)}
        burstable = {"app": Resources(MIB, 64 * MIB), "side": Resources(MIB // 2)}
        best_effort = {"app": Resources(), "side": Resources()}
        members = self._chance.choices((guaranteed, burstable, best_effort), (1, 7, 2))[0]
        return PodSpec(f"service-{self._made}-{self._chance.getrandbits(40):x}", members)


def spread(values: Sequence[float], scale: float = 1, digits: int = 2) -> str:
    """The median, and the range."""
    low, middle, high = (scale * f(values) for f in (min, statistics.median, max))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def say(name: str, *cells: object) -> None:
    print(f"{name:<46}", *cells, sep="  ", flush=True)
