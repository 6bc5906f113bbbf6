"""QEMU's command line and its monitor."""

import json
import os
import socket
import subprocess
from pathlib import Path

from .cache import HarnessError, cached, digest

BINARY = "qemu-system-x86_64"
# No outside network, and a panic ends the process.
MACHINE = [BINARY, "-M", "q35", "-nodefaults", "-display", "none", "-nic", "none", "-no-reboot"]
KVM = ["-accel", "kvm", "-cpu", "host"]
# With a thread for each vCPU, a guest can panic at code that its kernel is patching.
EMULATION = ["-accel", "tcg,thread=single", "-cpu", "Nehalem"]


def kvm_works(vmlinuz: Path) -> bool:
    """/dev/kvm can open while guests under it hang, so see a kernel get as far as its root."""
    if not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False

    def probe(out: Path) -> None:
        log = out / "console"
        log.touch()
        boot = ["-kernel", str(vmlinuz), "-append", "console=ttyS0 panic=-1"]
        command = [*MACHINE, *KVM, "-m", "512", *boot, "-serial", f"file:{log}"]
        subprocess.run(["timeout", "-s", "KILL", "8", *command], capture_output=True)

    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    return (
        b"Unable to mount root" in (cached("kvm", digest(boot_id), probe) / "console").read_bytes()
    )


def monitor(directory: Path, command: str) -> str:
    """Run one command of QEMU's human monitor."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(60)
        connection.connect(str(directory / "qmp"))
        stream = connection.makefile("rw")
        for request in (
            {"execute": "qmp_capabilities"},
            {"execute": "human-monitor-command", "arguments": {"command-line": command}},
        ):
            print(json.dumps(request), file=stream, flush=True)
            reply = next(m for m in map(json.loads, stream) if "return" in m or "error" in m)
            if "error" in reply:
                raise HarnessError(f"QEMU refused {command!r}: {reply['error']}")
        return str(reply["return"]).strip()
