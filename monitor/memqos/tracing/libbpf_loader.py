"""Loads the prebuilt CO-RE object."""

import os

from memqos.errors import MemqosError
from memqos.tracing.btf import Btf
from memqos.tracing.hooks import Hook, Probes
from memqos.tracing.libbpf import checked, library
from memqos.tracing.sources import PREBUILT_OBJECT


def load(btf: Btf, maps: dict[str, int], hooks: list[Hook], probes: Probes) -> dict[Hook, int]:
    if not PREBUILT_OBJECT.exists():
        raise MemqosError(
            "This package was built without clang, so it has no BPF object for libbpf.",
            "Install clang and reinstall memqos, or install python3-bpfcc and use `loader: auto`.",
        )
    # An object gives one copy of each program.
    originals = [hook for hook in hooks if not hook.is_spare]
    spares = [hook for hook in hooks if hook.is_spare]
    programs = _load_object(maps, originals, probes)
    return programs | _load_object(maps, spares, probes) if spares else programs


def _load_object(maps: dict[str, int], hooks: list[Hook], probes: Probes) -> dict[Hook, int]:
    libbpf = library()
    bpf_object = libbpf.bpf_object__open_file(bytes(PREBUILT_OBJECT), None)
    if not bpf_object:
        raise OSError(f"cannot open {PREBUILT_OBJECT}")
    try:
        for name, fd in maps.items():
            placeholder = libbpf.bpf_object__find_map_by_name(bpf_object, name.encode())
            checked(libbpf.bpf_map__reuse_fd(placeholder, fd), f"use the BPF map {name}")

        wanted = {hook.program(probes).encode(): hook for hook in hooks}
        programs, program = {}, None
        while program := libbpf.bpf_object__next_program(bpf_object, program):
            hook = wanted.get(libbpf.bpf_program__name(program))
            libbpf.bpf_program__set_autoload(program, hook is not None)
            if hook is None:
                continue
            programs[hook] = program
            if probes == "fentry" and hook.moment != "tracepoint":
                aimed = libbpf.bpf_program__set_attach_target(program, 0, hook.target.encode())
                checked(aimed, f"find {hook.target} in the kernel")

        checked(libbpf.bpf_object__load(bpf_object), "load the BPF programs")
        return {hook: os.dup(libbpf.bpf_program__fd(programs[hook])) for hook in hooks}
    finally:
        libbpf.bpf_object__close(bpf_object)
