"""Wiring and the loop."""

import gc
import logging
import os
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from memqos import __version__
from memqos.cgroups.files import find_mount
from memqos.config import Config, load_config
from memqos.control import ControlSocket
from memqos.discovery import Discovery, NoKubeletError
from memqos.errors import MemqosError
from memqos.live.monitor import Monitor
from memqos.report.server import MetricsServer
from memqos.systemd import notify
from memqos.tracing.pins import Attachment, current_attachment, require_root
from memqos.tracing.sources import build_id
from memqos.tracing.tracer import Tracer

log = logging.getLogger("memqos")

TICK_SECONDS = 1.0
PATROL_SECONDS = 5.0


class Daemon:
    def __init__(self, config_path: Path | None) -> None:
        config = load_config(config_path)
        require_root("trace the kernel and read the kubelet's files")
        mount = find_mount(config.cgroup_mount)
        discovery = _discover(config)
        self._control = ControlSocket(config.socket)
        self._tracer = _open_tracer(config_path)
        self._stopping = False

        wakeups, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._wakeups = wakeups
        self._monitor = Monitor(config, mount, discovery, self._tracer, self._wake)
        self._server = MetricsServer(config, self._monitor.ledger)
        log.info("memqos %s is in %s mode, on %s.", __version__, config.mode, config.listen)

    def run(self) -> None:
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._stop)
        events = select.epoll()
        events.register(self._wakeups, select.EPOLLIN)
        events.register(self._control, select.EPOLLIN)
        for ring in (self._tracer.kills, self._tracer.changes) if self._tracer else ():
            # By edge, since a kill that waits for its name stays in the ring.
            events.register(ring.fd, select.EPOLLIN | select.EPOLLET)
        self._server.start()
        notify("READY=1\nSTATUS=Running")
        gc.freeze()

        monitor = self._monitor
        tick_at = patrol_at = time.monotonic()
        while not self._stopping:
            due_at = monitor.react()
            now = time.monotonic()
            if now >= tick_at:
                monitor.tick()
                tick_at = time.monotonic() + TICK_SECONDS
                if now >= patrol_at:
                    monitor.patrol()
                    notify("WATCHDOG=1")
                    self._require_same_pins()
                    patrol_at = now + PATROL_SECONDS
                due_at = monitor.react()
            for fd, _ in events.poll(max(0.0, min(due_at, tick_at) - time.monotonic())):
                if fd == self._wakeups:
                    os.read(fd, 4096)
                elif fd == self._control.fileno():
                    self._control.answer(monitor.status)
        notify("STOPPING=1")
        monitor.close()
        self._control.close()

    def _wake(self) -> None:
        with suppress(BlockingIOError):
            os.write(self._waker, b"\0")

    def _stop(self, *_: object) -> None:
        self._stopping = True

    def _require_same_pins(self) -> None:
        """Maps that nothing fills any more would read as a quiet node."""
        if _usable_attachment() != (self._tracer.attachment if self._tracer else None):
            raise MemqosError("The BPF programs were attached, replaced or detached.", "Run again.")


def _discover(config: Config) -> Discovery:
    """A service waits for the kubelet. By hand, its absence is an error."""
    waiting = False
    while True:
        try:
            return Discovery(config)
        except NoKubeletError as error:
            if "NOTIFY_SOCKET" not in os.environ:
                raise
            if not waiting:
                log.warning("%s Waiting for one.", error)
            waiting = True
            notify("READY=1\nWATCHDOG=1\nSTATUS=Waiting for a kubelet")
            time.sleep(2)


def _usable_attachment() -> Attachment | None:
    attachment = current_attachment()
    return attachment if attachment and attachment.build == build_id() else None


def _open_tracer(config_path: Path | None) -> Tracer | None:
    # As a service it may not load: memqos-bpf.service does, and has logged why if it could not.
    if _usable_attachment() is None and "MEMQOS_LOADED_BY_UNIT" not in os.environ:
        options = ["--config", str(config_path)] if config_path else []
        subprocess.run([sys.executable, "-Pm", "memqos", "attach", *options], stdout=sys.stderr)
    if attachment := _usable_attachment():
        try:
            return Tracer(attachment)
        except OSError as error:
            raise MemqosError(
                f"The pinned BPF maps cannot be used: {error}.",
                "The daemon needs CAP_BPF. If it has that, run `systemctl restart memqos-bpf`.",
            ) from error
    log.error(
        "Running without BPF. The audit goes on, and reclaim and OOM kills are counted from cgroup "
        "files, but there are no verdicts, causes, victims, throttled time or writers. "
        "`memqos doctor` says why."
    )
    return None


def serve(config_path: Path | None) -> None:
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    log.setLevel(logging.INFO)
    try:
        Daemon(config_path).run()
    except MemqosError as error:
        log.error("Error: %s\n%s", error.problem, error.remedy)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    serve(Path(sys.argv[1]) if sys.argv[1:] else None)
