"""A Debian guest under QEMU."""

import contextlib
import fcntl
import os
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from . import channel, image, kernels, qemu
from .cache import CACHE, HarnessError, digest, progress

T = TypeVar("T")
CMDLINE = (
    "root=/dev/nvme0n1 rw console=ttyS0 loglevel=3 panic=-1 psi=1 systemd.show_status=0 "
    f"systemd.setenv=HARNESS_PORTS={channel.PORTS} "
    # These only save time under emulation.
    # With fixed addresses, QEMU reuses its translation of a program from one run to the next.
    "norandmaps "
    "mitigations=off init_on_alloc=0 audit=0 apparmor=0 no_timer_check cryptomgr.notests"
)


class Result(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


class CommandError(HarnessError):
    """A command in the guest failed or ran out of time."""


def wait_until(predicate: Callable[[], T], timeout: float = 60, what: str = "a condition") -> T:
    """Return the predicate's first true value. An OSError from it counts as "not yet"."""
    deadline, pause = time.monotonic() + timeout, 0.05
    while True:
        try:
            last: object = (value := predicate())
            if value:
                return value
        except OSError as error:
            last = error
        if time.monotonic() > deadline:
            raise HarnessError(f"Waited {timeout:.0f} s for {what}; last saw {last!r}.")
        time.sleep(pause)
        pause = min(pause * 1.5, 1)


class Guest:
    """Boots on `start()` or on entering a `with` block. Nothing it writes to disk is kept.

    `swap` is in MiB. `icount` makes each instruction take 2**icount ns of the guest's time.
    A guest with a `name` outlives this process, and `Guest.attach(name)` finds it again.
    """

    wait_until = staticmethod(wait_until)

    def __init__(
        self,
        kernel: str = "6.1",
        memory_mib: int = 1024,
        cpus: int = 1,
        cmdline: str = "",
        swap: int = 0,
        icount: int | None = None,
        name: str | None = None,
    ) -> None:
        self.kernel, self.memory_mib, self.cpus = kernel, memory_mib, cpus
        self.cmdline, self.swap, self.icount, self.name = cmdline, swap, icount, name
        self.directory = CACHE / "guests" / (name or "unstarted")
        self._process: subprocess.Popen[bytes] | None = None

    @classmethod
    def attach(cls, name: str) -> Self:
        guest = cls(name=name)
        if not guest.alive():
            raise HarnessError(f"No guest {name!r} is running. Try `python -m harness up {name}`.")
        guest.kernel = (guest.directory / "kernel").read_text()
        guest.resume()
        return guest

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        if self.alive():
            raise HarnessError(f"The guest {self.name!r} is already running.")
        kernel = kernels.fetch(self.kernel)
        disk = image.root_disk(kernel)
        kvm = self.icount is None and qemu.kvm_works(kernel / "vmlinuz")
        if self.name:
            shutil.rmtree(self.directory, ignore_errors=True)
            self.directory.mkdir(parents=True, mode=0o700)
        else:
            self.directory = Path(tempfile.mkdtemp(prefix="memqos-guest-"))
        (self.directory / "kernel").write_text(self.kernel)
        command = [
            *([] if self.name else ["setpriv", "--pdeathsig", "KILL"]),
            *qemu.MACHINE,
            *(qemu.KVM if kvm else qemu.EMULATION),
            *([] if self.icount is None else ["-icount", f"shift={self.icount}"]),
            *("-m", str(self.memory_mib), "-smp", str(self.cpus), "-rtc", "clock=vm"),
            *("-kernel", str(kernel / "vmlinuz"), "-append", f"{CMDLINE} {self.cmdline}"),
            *("-drive", f"if=none,id=root,format=raw,snapshot=on,file={disk}"),
            *("-device", "nvme,drive=root,serial=root", "-device", "virtio-scsi-pci"),
            *("-serial", "file:console", "-qmp", "unix:qmp,server=on,wait=off", "-pidfile", "pid"),
            *channel.create_ports(self.directory),
        ]
        progress(f"booting Linux {self.kernel} {'under KVM' if kvm else 'under emulation'}")
        with (self.directory / "qemu.log").open("w") as log:
            self._process = subprocess.Popen(
                command,
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            self._call(300, "exists", "/")
            if self.swap:
                self.run(f"fallocate -l {self.swap}M /swap && mkswap /swap && swapon /swap")
        except BaseException as error:
            error.add_note(self.console())
            self.stop()
            raise
        return self

    def alive(self) -> bool:
        if self._process:
            return self._process.poll() is None
        # QEMU holds a lock on its pid file, so a reused pid is never taken for it.
        try:
            with (self.directory / "pid").open("r+") as file:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    def stop(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        elif self.alive():
            os.kill(int((self.directory / "pid").read_text()), signal.SIGKILL)
        shutil.rmtree(self.directory, ignore_errors=True)

    def pause(self) -> None:
        """Freeze the guest and its clocks."""
        qemu.monitor(self.directory, "stop")

    def resume(self) -> None:
        qemu.monitor(self.directory, "cont")

    @contextlib.contextmanager
    def in_use(self) -> Iterator[Self]:
        """Run a kept guest. A real node is never idle, so its last user pauses it."""
        with (self.directory / "users").open("w") as users:
            fcntl.flock(users, fcntl.LOCK_SH)
            self.resume()
            try:
                yield self
            finally:
                with contextlib.suppress(BlockingIOError, HarnessError):
                    fcntl.flock(users, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if self.alive() and self.exists("/run/real-node"):
                        self.pause()

    def _call(self, timeout: float, operation: str, *args: object) -> Any:
        return channel.call(self.directory, self.alive, timeout, operation, *args)

    def run(
        self,
        shell: str,
        check: bool = True,
        timeout: float = 120,
        cgroup: str | None = None,
        oom_score_adj: int = 0,
    ) -> Result:
        """Run a /bin/sh script as root, in the cgroup with this full path if one is given."""
        status, *output = self._call(timeout + 30, "run", shell, timeout, cgroup, oom_score_adj)
        stdout, stderr = (stream.decode(errors="replace") for stream in output)
        if status is None or (check and status):
            outcome = f"took over {timeout:.0f} s" if status is None else f"exited with {status}"
            raise CommandError(f"`{shell}` {outcome}:\n{stdout[-4000:]}{stderr[-4000:]}")
        return Result(status, stdout, stderr)

    def spawn(self, shell: str, cgroup: str | None = None, oom_score_adj: int = 0) -> int:
        """Start a script in the background. Its pid is also its process group's."""
        return int(self._call(60, "spawn", shell, cgroup, oom_score_adj))

    def read_bytes(self, path: str) -> bytes:
        return bytes(self._call(120, "read", path))

    def read(self, path: str) -> str:
        return self.read_bytes(path).decode(errors="replace")

    def write(self, path: str, data: str | bytes | int, mode: int | None = None) -> None:
        """Write a file, and make its directory. Failure raises the guest's OSError."""
        self._call(
            120, "write", path, data if isinstance(data, bytes) else str(data).encode(), mode
        )

    def exists(self, path: str) -> bool:
        return bool(self._call(60, "exists", path))

    def http(
        self,
        method: str,
        url: str,
        body: bytes | None = None,
        headers: dict[str, str] | None = None,
        timeout: float = 60,
    ) -> tuple[int, str]:
        """Make a request from inside the guest, and return the status and the body."""
        parts = urlsplit(url)
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        request = (method, parts.scheme == "https", parts.netloc, target, body, headers or {})
        status, content = self._call(timeout + 30, "request", *request, timeout)
        return status, content.decode(errors="replace")

    def http_get(self, url: str, timeout: float = 60) -> str:
        """The body of a page. Any status but 200 is an OSError, as a refused connection is."""
        status, body = self.http("GET", url, timeout=timeout)
        if status != 200:
            raise OSError(f"{url} answered {status}: {body[:2000]}")
        return body

    def python(self, source: str, timeout: float = 120, **variables: object) -> Any:
        """Run source inside the agent, and return what it assigns to `result`.

        It sees the variables, and a dictionary `state` that lasts from call to call.
        """
        return self._call(timeout, "python", textwrap.dedent(source), variables)

    def call(self, module: Path, function: str, *args: object, timeout: float = 120) -> Any:
        """Call a function of one of this machine's Python files inside the agent."""
        return self.python(
            """
            if code not in state:
                exec(code, state.setdefault(code, {}))
            result = state[code][function](*args)
            """,
            timeout,
            code=module.read_text(),
            function=function,
            args=args,
        )

    def write_units(self, units: dict[str, str]) -> None:
        """Add systemd units or drop-ins, and reload only if that changes something."""
        paths = {f"/etc/systemd/system/{name}": text for name, text in units.items()}
        if any(not self.exists(path) or self.read(path) != text for path, text in paths.items()):
            for path, text in paths.items():
                self.write(path, text)
            self.run("systemctl daemon-reload")

    def mount(self, disk: Path, target: str) -> None:
        """Plug in a disk image and mount it, unless it has been mounted there before."""
        serial = "d" + digest(str(disk), target)
        if self.exists(f"/run/harness/{serial}"):
            return
        drive = f"if=none,id={serial},format=raw,snapshot=on,file={disk}"
        qemu.monitor(self.directory, f"drive_add 0 {drive}")
        plug = f"device_add scsi-hd,drive={serial},device_id={serial}"
        if refusal := qemu.monitor(self.directory, plug):
            raise HarnessError(f"QEMU did not plug in {disk}: {refusal}")
        device = f"/dev/disk/by-id/scsi-0QEMU_QEMU_HARDDISK_{serial}"
        wait_until(lambda: self.exists(device), what=f"{disk} to appear")
        self.run(f"mount --mkdir -o noatime {device} {target}")
        self.write(f"/run/harness/{serial}", target)

    def console(self, lines: int = 100) -> str:
        """The end of the serial console, and anything that QEMU itself said."""
        logs = (self.directory / name for name in ("console", "qemu.log"))
        text = "".join(log.read_text(errors="replace") for log in logs if log.exists())
        return "\n".join(text.splitlines()[-lines:])

    def journal(self, lines: int = 200) -> str:
        with contextlib.suppress(HarnessError):
            return self.run(f"journalctl -q -o short-monotonic -n {lines}", timeout=30).stdout
        return "The guest did not answer."
