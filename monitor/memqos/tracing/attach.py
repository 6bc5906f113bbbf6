"""The one path from either loader to programs that are attached and pinned."""

import fcntl
import logging
import os
import resource
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from memqos.config import Config
from memqos.errors import MemqosError
from memqos.tracing import bcc_loader, libbpf_loader
from memqos.tracing.btf import Btf
from memqos.tracing.hooks import Hook, Probes, choose_hooks, with_spares
from memqos.tracing.kernel_layout import describe_kernel
from memqos.tracing.kprobes import attach_kprobe
from memqos.tracing.libbpf import checked, library
from memqos.tracing.maps import PIN_ROOT, SHAPES, Map, pin
from memqos.tracing.pins import CURRENT, Attachment, current_attachment, require_root
from memqos.tracing.sources import ARCH, PREBUILT_OBJECT, build_id

log = logging.getLogger(__name__)

Loader = Callable[[Btf, dict[str, int], list[Hook], Probes], dict[Hook, int]]
_LOADERS: dict[str, Loader] = {"libbpf": libbpf_loader.load, "bcc": bcc_loader.load}


class Method(NamedTuple):
    """How the configuration says to load. Kinds of probe are tried in order."""

    loader: str
    kinds: tuple[Probes, ...]

    @classmethod
    def of(cls, config: Config) -> "Method":
        usual = "libbpf" if PREBUILT_OBJECT.exists() else "bcc"
        return cls(
            usual if config.loader == "auto" else config.loader,
            ("fentry", "kprobe") if config.probes == "auto" else (config.probes,),
        )

    def made(self, pinned: Attachment) -> bool:
        is_this_build = (pinned.build, pinned.loader) == (build_id(), self.loader)
        return is_this_build and pinned.probes in self.kinds


def attach(config: Config) -> Attachment:
    """Attach this build, and only then remove any other, so that an upgrade misses nothing."""
    require_root("load BPF programs")
    btf, method = Btf(), Method.of(config)
    require_bpffs()
    with _loading(), _exclusive():
        pinned = current_attachment()
        if pinned and method.made(pinned):
            return pinned
        maps = {name: Map.provide(name) for name in SHAPES}
        _load(btf, method, maps, partial(_pin_links, method.loader))
        attached = current_attachment()
        assert attached
        return attached


def try_loading(btf: Btf, method: Method) -> Probes:
    """Put the programs through the verifier, on maps of their own. All goes with this process."""
    with _loading():
        maps = {name: Map.create(name, shape) for name, shape in SHAPES.items()}
        return _load(btf, method, maps, lambda *_: None)


@contextmanager
def _loading() -> Iterator[None]:
    if ARCH is None:
        raise MemqosError("BPF tracing is built only for x86-64 and arm64.")
    # Before v5.11, maps count against this limit and not against the cgroup.
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    try:
        yield
    except OSError as error:
        # The verifier, too, says "permission denied".
        raise MemqosError(
            f"BPF tracing could not start: {error.strerror or error}.",
            "It needs Linux 5.10 or later that is not locked down in confidentiality mode, and "
            "CAP_BPF and CAP_PERFMON. Kprobes may need CAP_SYS_ADMIN as well.",
        ) from error
    except KeyError as error:
        raise MemqosError(
            f"This kernel's types lack {error}, which the BPF programs read.",
            "It needs Linux 5.10 or later with CONFIG_MEMCG. A new kernel may need a new memqos.",
        ) from error


def _load(
    btf: Btf, method: Method, maps: dict[str, Map], use: Callable[[dict[Hook, int], Probes], None]
) -> Probes:
    """A kernel may take fentry programs and refuse only to attach them, which `use` does."""
    maps["layout"].write_only_value(bytes(describe_kernel(btf)))
    descriptors = {name: each.fd for name, each in maps.items()}
    hooks = choose_hooks(btf.parameters)
    for probes in method.kinds:
        try:
            load = _LOADERS[method.loader]
            use(load(btf, descriptors, with_spares(hooks, probes), probes), probes)
            break
        except OSError as error:
            if probes == method.kinds[-1]:
                raise
            log.warning("fentry is unavailable (%s); using kprobes", error)
    return probes


def _pin_links(loader: str, programs: dict[Hook, int], probes: Probes) -> None:
    folder = PIN_ROOT / f"{build_id()}-{loader}-{probes}-{os.urandom(4).hex()}"
    folder.mkdir()
    try:
        for hook, program in programs.items():
            link = _link(hook, program, probes)
            pin(link, folder / (hook.handler + "_spare" * hook.is_spare))
            os.close(link)
    except OSError:
        shutil.rmtree(folder)
        raise
    _make_current(folder)


def _link(hook: Hook, program: int, probes: Probes) -> int:
    if probes == "kprobe" and hook.moment != "tracepoint":
        return attach_kprobe(hook, program)
    tracepoint = hook.target.encode() if hook.moment == "tracepoint" else None
    opened = library().bpf_raw_tracepoint_open(tracepoint, program)
    return checked(opened, f"attach to {hook.target}")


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


def require_bpffs() -> None:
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
