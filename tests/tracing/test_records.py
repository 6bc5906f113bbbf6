"""The Python side against the compiled programs. Nothing is loaded."""

import ctypes
import re
import subprocess
import sys

import pytest

from memqos.tracing import hooks, maps, records
from memqos.tracing.bcc_loader import place_fields
from memqos.tracing.btf import Btf
from memqos.tracing.sources import BPF_DIR

STRUCTS = {
    re.sub(r"(?<!^)([A-Z])", r"_\1", name).lower(): value
    for name, value in vars(records).items()
    if isinstance(value, type) and ctypes.Structure in value.__bases__
}
ENUMS = {
    "role": records.Role,
    "promise": records.Promise,
    "tally_kind": records.TallyKind,
    "cause": records.Cause,
    "side": records.Side,
    "circumstance": records.Circumstance,
    "change_kind": records.ChangeKind,
}


def hooks_for(differences):
    """Of a kernel that has every function, apart from those that are given as None."""
    signatures = {
        "evict_folios": ("nr_to_scan", "lruvec", "sc", "swappiness"),
        "isolate_lru_folios": ("nr_to_scan", "lruvec", "dst", "nr_scanned", "sc", "lru"),
    }
    return hooks.choose_hooks(lambda name: (signatures | differences).get(name, ()))


@pytest.fixture(scope="module")
def btf(tmp_path_factory):
    """Of an object in which every shared type is in use."""
    folder = tmp_path_factory.mktemp("types")
    structs = [*STRUCTS, "task_state", "pending_kill", "page_counter"]
    uses = [f"struct {name} a_{name};" for name in structs]
    uses += [f"enum {name} an_{name};" for name in ENUMS]
    source = '#include "oom.h"\n' + "\n".join(uses)
    flags = ["-g", "-O2", "--target=bpfel", f"-I{BPF_DIR}", "-xc", "-c", "-", "-o", folder / "o"]
    subprocess.run(["clang", *flags], input=source, text=True, check=True)
    return Btf(folder / "o")


@pytest.mark.parametrize("name", STRUCTS)
def test_structs_match(btf, name):
    struct = STRUCTS[name]
    offsets = {field: getattr(struct, field).offset for field, _ in struct._fields_}
    assert offsets == {field: member.offset for field, member in btf.members(name).items()}
    assert ctypes.sizeof(struct) == btf.struct_size(name)


@pytest.mark.parametrize("name", ENUMS)
def test_enums_match(btf, name):
    declared = btf.enum(name)
    assert len(declared) == len(ENUMS[name])
    for member, (label, value) in zip(ENUMS[name], declared.items(), strict=True):
        assert label.endswith(member.name)
        assert value == member


def test_maps_match(btf):
    assert btf.struct_size("task_state") == maps.TASK_STATE_SIZE
    assert btf.struct_size("pending_kill") == maps.PENDING_KILL_SIZE
    declared = re.findall(
        r"^DECLARE_MAP\((\w+)\)", (BPF_DIR / "common.h").read_text(), re.MULTILINE
    )
    assert declared == list(maps.SHAPES)


def test_both_architectures_build_with_every_program(tmp_path):
    built = subprocess.run([sys.executable, BPF_DIR / "build.py", tmp_path], capture_output=True)
    assert (built.returncode, built.stderr) == (0, b"")
    older = {"evict_folios": ("lruvec", "sc"), "isolate_lru_folios": None, "reclaim_high": None}
    wanted = hooks_for({}) + hooks_for(older)
    objects = [tmp_path / f"memqos.{architecture}.bpf.o" for architecture in ("x86", "arm64")]
    assert objects[0].read_bytes() != objects[1].read_bytes()
    for path in objects:
        for probes in "fentry", "kprobe":
            assert all(Btf(path).function_id(hook.program(probes)) for hook in wanted)


def test_bcc_gets_each_field_at_the_kernels_offset(btf):
    placed = place_fields("struct page_counter {\n\tunsigned long low;\n};", btf)
    assert "struct { char before_low[32]; unsigned long low; };" in placed


@pytest.mark.parametrize(
    ("absent", "blind"),
    [
        ((), set()),
        (("evict_folios", "lru_gen_init_lruvec"), set()),
        (("evict_folios",), {"reclaim"}),
        (("isolate_lru_folios",), set()),
        (("isolate_lru_folios", "shrink_lruvec"), {"reclaim"}),
        (("reclaim_high", "__mem_cgroup_handle_over_high"), set()),
        (("__oom_kill_process",), {"oom_kills"}),
    ],
)
def test_a_function_that_was_inlined_makes_a_signal_missing(absent, blind):
    handlers = {hook.handler for hook in hooks_for(dict.fromkeys(absent))}
    assert hooks.SIGNALS.keys() - hooks.visible_signals(handlers) == blind
