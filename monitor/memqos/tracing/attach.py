"""The one path from either loader to programs that are attached and pinned."""

import fcntl
import logging
import os
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from memqos.config import Config
from memqos.errors import MemqosError
from memqos.tracing import bcc_loader, libbpf_loader
from memqos.tracing.btf import Btf
from memqos.tracing.hooks import Hook, Probes, choose_hooks
from memqos.tracing.kernel_layout import describe_kernel
from memqos.tracing.kprobes import attach_kprobe
from memqos.tracing.libbpf import checked, library
from memqos.tracing.maps import PIN_ROOT, SHAPES, Map, pin
from memqos.tracing.pins import CURRENT, Attachment, current_attachment, require_root
from memqos.tracing.sources import ARCH, PREBUILT_OBJECT, build_id

log = logging.getLogger(__name__)

Loader = Callable[[Btf, dict[str, int], list[Hook], Probes], dict[Hook, int]]
_LOADERS: dict[str, Loader] = {"libbpf": libbpf_loader.load, "bcc": bcc_loader.load}


def attach(config: Config) -> Attachment:
    """Attach this build, and only then remove any other, so that an upgrade misses nothing."""
    require_root("load BPF programs")
    btf = Btf()
    if ARCH is None:
        raise MemqosError("BPF tracing is built only for x86-64 and arm64.")
    _require_bpffs()
    # Before v5.11, maps count against this limit and not against the cgroup.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)

    loader = config.loader
    if loader == "auto":
        loader = "libbpf" if PREBUILT_OBJECT.exists() else "bcc"
    kinds: list[Probes] = ["fentry", "kprobe"] if config.probes == "auto" else [config.probes]
    try:
        with _exclusive():
            return _attach(btf, loader, kinds)
    except PermissionError as error:
        raise MemqosError(
            f"The kernel refused: {error.strerror}.",
            "memqos needs CAP_BPF and CAP_PERFMON in the host's user namespace, and a kernel "
            "that is not locked down in confidentiality mode.",
        ) from error
    except OSError as error:
        raise MemqosError(
            f"BPF tracing could not start: {error.strerror or error}.",
            "It needs Linux 5.10 or later, with fentry or kprobes. `memqos doctor` shows more.",
        ) from error
    except KeyError as error:
        raise MemqosError(
            f"This kernel's types lack {error}, which the BPF programs read.",
            "It needs Linux 5.10 or later with CONFIG_MEMCG. A new kernel may need a new memqos.",
        ) from error


def _attach(btf: Btf, loader: str, kinds: list[Probes]) -> Attachment:
    pinned = current_attachment()
    if pinned and (pinned.build, pinned.loader) == (build_id(), loader) and pinned.probes in kinds:
        return pinned

    maps = {name: Map.provide(name) for name in SHAPES}
    maps["layout"].write_only_value(bytes(describe_kernel(btf)))
    descriptors = {name: found.fd for name, found in maps.items()}
    hooks = choose_hooks(lambda function: btf.function_id(function) is not None)
    for probes in kinds:
        folder = PIN_ROOT / f"{build_id()}-{loader}-{probes}-{os.urandom(4).hex()}"
        try:
            _pin_links(folder, _LOADERS[loader](btf, descriptors, hooks, probes), probes)
            break
        except OSError as error:
            shutil.rmtree(folder, ignore_errors=True)
            if probes == kinds[-1]:
                raise
            log.warning("fentry is unavailable (%s); using kprobes", error)

    _make_current(folder)
    attached = current_attachment()
    assert attached
    return attached


def _pin_links(folder: Path, programs: dict[Hook, int], probes: Probes) -> None:
    folder.mkdir()
    for hook, program in programs.items():
        if probes == "kprobe" and hook.moment != "tracepoint":
            link = attach_kprobe(hook, program)
        else:
            tracepoint = hook.target.encode() if hook.moment == "tracepoint" else None
            opened = library().bpf_raw_tracepoint_open(tracepoint, program)
            link = checked(opened, f"attach to {hook.target}")
        pin(link, folder / hook.handler)
        os.close(link)
        os.close(program)


def _make_current(folder: Path) -> None:
    staged = folder / "current"
    staged.symlink_to(folder.name)
    staged.replace(CURRENT)
    for entry in PIN_ROOT.iterdir():
        if entry in (folder, CURRENT) or entry.name in SHAPES:
            continue
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _require_bpffs() -> None:
    mounts = psutil.disk_partitions(all=True)
    if not any(m.fstype == "bpf" and m.mountpoint == str(PIN_ROOT.parent) for m in mounts):
        raise MemqosError(
            f"The BPF file system is not mounted at {PIN_ROOT.parent}.",
            f"Mount it: mount -t bpf bpf {PIN_ROOT.parent}",
        )


@contextmanager
def _exclusive() -> Iterator[None]:
    PIN_ROOT.mkdir(mode=0o700, exist_ok=True)
    directory = os.open(PIN_ROOT, os.O_RDONLY)
    try:
        fcntl.flock(directory, fcntl.LOCK_EX)
        yield
    finally:
        os.close(directory)
