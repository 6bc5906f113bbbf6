"""The writer, the journal and undo, on a tree of plain files."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from msgspec import structs

from memqos.cgroups.files import Mount
from memqos.cgroups.tree import scan
from memqos.config import Config
from memqos.enforce import enforcer as enforcer_module
from memqos.enforce import journal as journal_module
from memqos.enforce.enforcer import Enforcer
from memqos.enforce.journal import Journal
from memqos.enforce.undo import undo
from memqos.enforce.writer import Writer
from memqos.errors import MemqosError
from memqos.policy.audit import audit
from memqos.policy.corrections import Correction, Plan, Reason, plan_corrections
from states import KUBEPODS, MIB, container_path, node, pod_path, sized
from strategies import disturbed_nodes

OWN_TIERS = Config(mode="enforce", reservation="tiered")


class Bench:
    def __init__(self, folder, state, config=OWN_TIERS):
        self.state, self.config, self.folder = state, config, folder
        self.mount = Mount(str(folder / "cgroup"))
        for path, cgroup in state.cgroups.items():
            for file, value in cgroup.values.items():
                self.write(path, file, value)
        self.journal = Journal(str(folder / "state"))
        self.enforcer = Enforcer(self.mount, self.journal)

    def write(self, path, file, value):
        Path(self.mount.path + path).mkdir(parents=True, exist_ok=True)
        Path(self.mount.path + path, file).write_text(f"{value}\n")

    def values(self):
        return {path: each.values for path, each in scan(self.mount, KUBEPODS).items()}

    def plan(self):
        state = self.state
        state.cgroups = scan(self.mount, KUBEPODS)
        state.corrected = self.journal.values(state.cgroups)
        plan = plan_corrections(audit(state, self.config), state, self.config)
        return Plan(tuple(structs.replace(each, patience=0) for each in plan.corrections))

    def correct(self, plan=None):
        return [each.result for each in self.enforcer.carry_out(plan or self.plan(), self.state)]

    def undo(self):
        reopened = Journal(str(self.folder / "state"))
        reopened.reload()
        return list(undo(self.mount, reopened))


@pytest.fixture
def pod():
    return sized("db", 64, 64)


@pytest.fixture
def bench(tmp_path, pod):
    return Bench(tmp_path, node(pod, config={}))


@settings(derandomize=True, max_examples=60, deadline=None)
@given(disturbed_nodes())
def test_undo_inverts_a_plan_but_never_lowers_memory_high(case):
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), *case)
        before = bench.values()
        assert set(bench.correct()) <= {"applied"}
        corrected = bench.values()
        bench.undo()
        assert bench.values() == {
            path: values | {"memory.high": corrected[path]["memory.high"]}
            for path, values in before.items()
        }
        assert bench.undo() == []


def test_undo_lists_what_someone_else_has_changed(bench, pod):
    bench.correct()
    bench.write(pod_path(pod), "memory.min", 5 * MIB)
    results = {each.correction.cgroup: each.result for each in bench.undo()}
    assert results == {
        KUBEPODS: "applied",
        pod_path(pod): "skipped",
        container_path(pod): "applied",
    }
    assert bench.values()[pod_path(pod)]["memory.min"] == 5 * MIB


def test_a_recreated_cgroup_is_not_hit(bench, pod):
    plan, folder = bench.plan(), Path(bench.mount.path + container_path(pod))
    shutil.copytree(folder.rename(bench.folder / "old"), folder)
    assert bench.correct(plan) == ["applied", "applied", "skipped"]
    assert bench.values()[container_path(pod)]["memory.min"] == 0


def test_nothing_is_raised_under_an_ancestor_that_could_not_be(bench, pod):
    plan = bench.plan()
    bench.write(KUBEPODS, "memory.min", MIB)
    assert bench.correct(plan) == ["skipped"]
    assert bench.values()[pod_path(pod)]["memory.min"] == 0


def test_a_sum_that_waits_on_the_kubelet_delays_neither_a_guard_nor_a_repair(tmp_path, pod):
    state = node(pod, other := sized("other", 32, 32))
    state.pods.append(sized("pending", 16, 16))
    config = Config(mode="enforce", guard_kubelet_values=True)
    bench = Bench(tmp_path, state, config)
    bench.write(pod_path(other), "memory.min", 0)
    state.cgroups = scan(bench.mount, KUBEPODS)
    plan = plan_corrections(audit(state, config), state, config)
    assert (plan.corrections[0].cgroup, bool(plan.corrections[0].patience)) == (KUBEPODS, True)

    assert bench.correct(plan) == ["applied"] * 3
    assert bench.values()[container_path(pod)]["memory.min"] == 62 * MIB


def test_nothing_is_written_without_a_journal(bench):
    before = bench.values()
    (bench.folder / "state").write_text("not a folder")
    assert bench.correct() == ["failed"]
    assert bench.values() == before


@pytest.mark.parametrize(
    ("path", "file", "old", "new"),
    [
        (KUBEPODS, "memory.max", "max", MIB),
        (KUBEPODS, "memory.high", "max", MIB),
        ("/system.slice", "memory.min", 0, MIB),
        ("/kubepods/../system.slice", "memory.min", 0, MIB),
        ("/kubepods-other", "memory.min", 0, MIB),
    ],
)
def test_the_writer_refuses_what_is_out_of_bounds(bench, path, file, old, new):
    with pytest.raises(ValueError, match="refusing"):
        Writer(bench.mount, bench.journal).apply(
            Correction(1, path, file, old, new, Reason.DRIFT), KUBEPODS
        )


def test_it_stops_after_three_reversals(bench, pod):
    bench.correct()
    results = []
    for _ in range(5):
        bench.write(pod_path(pod), "memory.min", 0)
        results += bench.correct()
    assert results == ["applied", "applied", "abandoned"]


def test_a_correction_waits_out_its_patience_without_a_break(bench, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(enforcer_module.time, "monotonic", lambda: now[0])
    bench.enforcer = Enforcer(bench.mount, bench.journal)
    patient = Plan((structs.replace(bench.plan().corrections[0], patience=130),))
    for plan, seconds, results in (
        (patient, 100, []),
        (Plan(), 100, []),
        (patient, 129, []),
        (patient, 2, []),
        (patient, 0, ["applied"]),
    ):
        assert [each.result for each in bench.enforcer.carry_out(plan, bench.state)] == results
        now[0] += seconds


def test_the_rate_is_limited(bench, monkeypatch):
    monkeypatch.setattr(enforcer_module, "BURST", 2)
    monkeypatch.setattr(enforcer_module, "PER_SECOND", 0)
    assert bench.correct() == ["applied", "applied"]
    assert bench.enforcer.rate_limited


def test_only_one_process_may_write(bench):
    other = Journal(str(bench.folder / "state"))
    with bench.journal.locked(wait=False) as first, other.locked(wait=False) as second:
        assert (first, second) == (True, False)


def test_compaction_keeps_the_original_values(bench, pod, monkeypatch):
    before = bench.values()
    bench.correct()
    cgroup = scan(bench.mount, KUBEPODS)[KUBEPODS]
    writer = Writer(bench.mount, bench.journal)
    for size in range(64, 100):
        step = Correction(
            cgroup.id, KUBEPODS, "memory.min", size * MIB, (size + 1) * MIB, Reason.ANCESTOR
        )
        assert writer.apply(step, KUBEPODS).took_effect
    monkeypatch.setattr(journal_module, "COMPACT_AT", 1000)
    bench.journal.compact(scan(bench.mount, KUBEPODS))
    assert len((bench.folder / "state/journal.jsonl").read_text().splitlines()) == 1 + 3
    bench.undo()
    assert bench.values() == before


def test_entries_of_another_boot_are_never_undone(bench, monkeypatch):
    bench.correct()
    monkeypatch.setattr(journal_module, "boot_id", lambda: "another")
    assert bench.undo() == []


def test_a_journal_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "journal.jsonl").write_text('{"memqos":"journal","format":2}\n')
    with pytest.raises(MemqosError, match="format 2"):
        Journal(str(tmp_path)).reload()


def test_a_journal_of_format_1_opens(monkeypatch):
    monkeypatch.setattr(journal_module, "boot_id", lambda: "boot")
    journal = Journal(str(Path(__file__).parents[1] / "data/state-1"))
    journal.reload()
    (entry,) = journal.entries.values()
    assert (entry.cgroup, entry.new, entry.original, entry.original_property) == (
        "/kubepods.slice",
        8192,
        0,
        0,
    )
