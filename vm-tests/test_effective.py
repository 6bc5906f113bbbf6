"""The effective-protection arithmetic against the values that the kernel itself stores."""

import random

import pytest

from harness import MIB, workloads
from harness.cgroups import Cgroup
from memqos.policy.effective import Level, effective_protection
from observe import PAGE, ROOT

# No file shows emin and elow. The program reads them where reclaim has just computed them.
ORACLE = r"""
import json, sys
from memqos.tracing.btf import Btf

btf = Btf()
counter, cgroup = btf.members("page_counter"), btf.members("cgroup")
memory = btf.members("mem_cgroup")["memory"].offset
node = btf.members("kernfs_node")
print(json.dumps(
    f"id=+{node['id'].offset}(+{cgroup['kn'].offset}(+0($arg2))):u64 "
    + " ".join(
        f"{name}=+{memory + counter[name].offset}($arg2):u64"
        for name in ("usage", "emin", "elow", "children_min_usage", "children_low_usage")
    )
))
"""
TRACING = "/sys/kernel/tracing"


def kernel_view(guest, fields, top):
    """By cgroup id, the counters after a walk from `top` that has nothing to take.

    Each call's probe shows what the previous walk stored, so the last of several is settled.
    """
    guest.run(
        f"""set -e; cd {TRACING}
        echo 'p:oracle mem_cgroup_calculate_protection {fields}' >kprobe_events
        echo >trace; echo 1 >events/kprobes/oracle/enable
        for _ in 1 2 3; do echo 4096 >{top.cgroup}/memory.reclaim || true; done
        echo 0 >events/kprobes/oracle/enable"""
    )
    lines = [line for line in guest.read(f"{TRACING}/trace").splitlines() if " id=" in line]
    guest.run(f"echo >{TRACING}/kprobe_events")
    rows = [dict(word.split("=") for word in line[line.index(" id=") :].split()) for line in lines]
    return {
        int(row["id"]): {name: int(value) * PAGE for name, value in row.items()} for row in rows
    }


def steady_view(guest, fields, top):
    """Usage moves when a CPU hands back its stock of charges, so wait for two views to agree."""
    views = [kernel_view(guest, fields, top)]

    def has_settled():
        views.append(kernel_view(guest, fields, top))
        return views[-1] == views[-2]

    guest.wait_until(has_settled)
    return views[-1]


@pytest.mark.kernel("6.1", "6.12", "6.18", "newest")
@pytest.mark.parametrize("recursive", [True, False])
def test_random_trees(guest, memqos, recursive):
    guest.write("/run/oracle.py", ORACLE)
    fields = guest.run("/opt/memqos/bin/python /run/oracle.py").stdout.strip().strip('"')
    top = Cgroup(guest, f"{ROOT}/oracle")
    paths = ["a", "a/a", "a/b", "a/a/a", "a/a/b", "a/b/a", "a/b/b"]
    groups = {path: Cgroup(guest, f"{top.cgroup}/{path}") for path in paths}
    inodes = {}
    for group in top, *groups.values():
        inodes[group] = int(guest.run(f"mkdir {group.cgroup}; stat -c %i {group.cgroup}").stdout)
        group.write("memory.swap.max", 0)
        if group.cgroup.count("/") < 7:
            group.write("cgroup.subtree_control", "+memory")
    remount = f"mount -o remount,nsdelegate%s --options-mode ignore {ROOT}"
    guest.run(remount % (",memory_recursiveprot" * recursive))
    assert ("memory_recursiveprot" in guest.read("/proc/mounts")) == recursive
    chance, cases = random.Random(2570), set()
    try:
        for mib, path in zip((6, 11, 17, 23), paths[3:], strict=True):
            groups[path].spawn(workloads.hold_anonymous(mib))
            guest.wait_until(lambda p=path, m=mib: groups[p].stat()["anon"] >= m * MIB)
        for _ in range(8):
            settings = {
                (path, file): chance.choice((0, *chance.sample(range(80 >> path.count("/")), 4)))
                * MIB
                for path in paths
                for file in ("min", "low")
            }
            for (path, file), value in settings.items():
                groups[path].write(f"memory.{file}", value)
            stored = steady_view(guest, fields, top)

            for leaf in paths[3:]:
                chain = [leaf[:length] for length in (1, 3, 5)]
                rows = [stored[inodes[groups[path]]] for path in chain]
                for file in "min", "low":
                    levels = [
                        Level(row["usage"], settings[path, file], row[f"children_{file}_usage"])
                        for path, row in zip(chain, rows, strict=True)
                    ]
                    computed = effective_protection(levels, recursive, PAGE)
                    assert computed == [row[f"e{file}"] for row in rows], levels
                    claim = min(levels[-1].usage, levels[-1].setting)
                    cases.add((computed[-1] > claim) - (computed[-1] < claim))
        assert cases == ({-1, 0, 1} if recursive else {-1, 0})
    finally:
        guest.run(remount % ",memory_recursiveprot")
        for group in reversed([top, *groups.values()]):
            group.kill()
            guest.wait_until(lambda g=group: not guest.run(f"rmdir {g.cgroup}", False).returncode)
