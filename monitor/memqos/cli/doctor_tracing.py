"""The doctor's checks of BPF. They read the pins, and neither change them nor attach anything."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from memqos.cli.doctor_node import Check, Outcome, failure
from memqos.config import Config
from memqos.errors import MemqosError
from memqos.tracing.attach import Method, require_bpffs, try_loading
from memqos.tracing.btf import Btf
from memqos.tracing.hooks import SIGNALS, choose_hooks, visible_signals
from memqos.tracing.maps import PIN_ROOT
from memqos.tracing.pins import Attachment, current_attachment
from memqos.tracing.sources import ARCH, build_id

LOCKDOWN = Path("/sys/kernel/security/lockdown")
_CAP_SYS_ADMIN = 21
_CAPABILITIES = {"CAP_PERFMON": 38, "CAP_BPF": 39}


def examine_tracing(config: Config) -> Iterator[Check]:
    needs = [
        judge_privileges(os.geteuid(), Path("/proc/self/status").read_text()),
        judge_lockdown(LOCKDOWN.read_text() if os.access(LOCKDOWN, os.R_OK) else ""),
        _examine_bpffs(),
    ]
    yield from needs
    try:
        btf = Btf()
    except MemqosError as error:
        yield failure("kernel", error)
        return
    hooks = choose_hooks(btf.parameters)
    yield judge_signals(visible_signals({hook.handler for hook in hooks}))
    if any(check.outcome is Outcome.FAILED for check in needs):
        yield Check("loader", Outcome.SKIPPED, "It needs what failed above.")
        return

    try:
        pinned = current_attachment()
    except (OSError, ValueError):
        remedy = "Remove them and load again: systemctl restart memqos-bpf"
        yield Check("pins", Outcome.FAILED, f"The pins in {PIN_ROOT} are damaged.", remedy)
        return
    yield _examine_loader(btf, Method.of(config), pinned)
    yield judge_pins(pinned, build_id())


def judge_privileges(uid: int, process_status: str) -> Check:
    if uid:
        return Check("privileges", Outcome.FAILED, "You are not root.", "Run it with sudo.")
    held = int(re.findall(r"^CapEff:\s*(\w+)", process_status, re.MULTILINE)[0], 16)
    lacking = [name for name, bit in _CAPABILITIES.items() if not held >> bit & 1]
    if lacking and not held >> _CAP_SYS_ADMIN & 1:
        remedy = "In a container, add them to securityContext.capabilities."
        return Check("privileges", Outcome.FAILED, f"Root lacks {' and '.join(lacking)}.", remedy)
    return Check("privileges", Outcome.OK, "Root, with the capabilities that BPF needs.")


def judge_lockdown(modes: str) -> Check:
    if "[confidentiality]" in modes:
        return Check(
            "lockdown",
            Outcome.FAILED,
            "The kernel is locked down in confidentiality mode, which forbids tracing it.",
            "Boot with lockdown=integrity.",
        )
    if "[integrity]" in modes:
        return Check("lockdown", Outcome.OK, "Integrity mode, which allows tracing.")
    return Check("lockdown", Outcome.OK, "Off." if modes else "The kernel reports none.")


def judge_signals(visible: frozenset[str]) -> Check:
    kernel = f"Linux {os.uname().release} has BTF"
    if ARCH is None:
        return Check("kernel", Outcome.FAILED, "BPF tracing is built only for x86-64 and arm64.")
    if not (unseen := [name for name in SIGNALS if name not in visible]):
        return Check("kernel", Outcome.OK, f"{kernel} and every function that is traced.")
    return Check(
        "kernel",
        Outcome.FAILED if "reclaim" in unseen else Outcome.WARNING,
        f"{kernel}, but lacks functions to trace {', '.join(unseen)}.",
        "Upgrade memqos, or use another build of the kernel.",
    )


def judge_pins(pinned: Attachment | None, build: str) -> Check:
    if pinned is None:
        remedy = "Start it: systemctl restart memqos-bpf"
        return Check("pins", Outcome.FAILED, "Nothing is pinned, so nothing is traced.", remedy)
    if pinned.build != build:
        return Check(
            "pins",
            Outcome.FAILED,
            f"Build {pinned.build} is pinned, but {build} is installed and cannot read it.",
            "Swap in the new one: systemctl reload memqos-bpf && systemctl restart memqos",
        )
    return Check("pins", Outcome.OK, f"Build {build} traces {', '.join(sorted(pinned.signals))}.")


def _examine_bpffs() -> Check:
    try:
        require_bpffs()
    except MemqosError as error:
        return failure("bpffs", error)
    return Check("bpffs", Outcome.OK, f"Mounted at {PIN_ROOT.parent}.")


def _examine_loader(btf: Btf, method: Method, pinned: Attachment | None) -> Check:
    if pinned and method.made(pinned):
        found = f"has loaded the programs, as {pinned.probes}"
    else:
        try:
            found = f"can load the programs, as {try_loading(btf, method)}"
        except MemqosError as error:
            return failure("loader", error)
    return Check("loader", Outcome.OK, f"{method.loader} {found}.")
