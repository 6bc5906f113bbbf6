"""What scenarios ask of memqos, through the interfaces that its users have."""

import json
from pathlib import Path

from harness import MIB, wait_until, workloads

PAGE = 4096
ROOT = "/sys/fs/cgroup"
RECLAIMED = "memqos_reclaimed_bytes_total"
JUDGED = "memqos_judged_reclaim_bytes_total"
UNEXPECTED = "memqos_unexpected_reclaim_bytes_total"
OOM_KILLS = "memqos_oom_kills_total"
THROTTLED = "memqos_throttled_seconds_total"
CORRECTIONS = "memqos_corrections_total"
MGLRU = "/sys/kernel/mm/lru_gen/enabled"
_VECTORS_FILE = Path(__file__).parents[1] / "tests/data/kubelet-vectors.json"
VECTORS = {case["id"]: case for case in json.loads(_VECTORS_FILE.read_text())["cases"]}


def relative(group):
    """A cgroup's path as memqos gives it."""
    return group.cgroup.removeprefix(ROOT)


def incidents(memqos, kind, **subject):
    files = (f"/var/lib/memqos/{name}.jsonl" for name in ("incidents.1", "incidents"))
    data = b"".join(memqos.guest.read_bytes(path) for path in files if memqos.guest.exists(path))
    records = (json.loads(line) for line in data.split(b"\n") if line.endswith(b"}"))
    return [each for each in records if ({"kind": kind} | subject).items() <= each.items()]


def await_incident(memqos, kind, timeout=60, **subject):
    return wait_until(lambda: incidents(memqos, kind, **subject), timeout, f"a {kind} incident")[-1]


def check(memqos):
    """The findings of `memqos check`, whose exit status must agree with them."""
    result = memqos.cli("check -o json", check=False)
    assert result.returncode in (0, 1), result.stderr
    findings = json.loads(result.stdout)["findings"]
    assert result.returncode == bool(errors(findings))
    return findings


def errors(findings):
    return [each for each in findings if each["severity"] == "error"]


def select(findings, kind, **fields):
    return [each for each in findings if ({"kind": kind} | fields).items() <= each.items()]


def await_finding(memqos, kind, present=True, timeout=60, **labels):
    wait_until(
        lambda: bool(memqos.metrics().samples("memqos_finding", kind=kind, **labels)) == present,
        timeout,
        f"the finding {kind} to {'appear' if present else 'clear'}",
    )


def await_value(group, file, value, timeout=30):
    wait_until(lambda: group.value(file) == value, timeout, f"{file} of {group} to be {value}")


def await_known(memqos, *pods):
    """Wait until the kernel has been told each container's floor, and verdicts can be given."""

    def known():
        metrics = memqos.metrics()
        containers = (container for pod in pods for container in pod.containers.values())
        return all(metrics.samples("memqos_floor_bytes", **each.selector) for each in containers)

    wait_until(known, 120, "memqos to know the pods")


def await_settled_kubelet(node, seconds=5):
    """Pages that go in a kubelet's first seconds are left unjudged."""
    script = "import time; result = time.monotonic() - int(started) / 1e6"
    started = node.guest.run("systemctl show -P ExecMainStartTimestampMonotonic kubelet").stdout
    wait_until(lambda: node.guest.python(script, started=started) > seconds, 60, "the kubelet")


def stolen(group):
    """The kernel's own count of the bytes that reclaim took."""
    return group.stat()["pgsteal"] * PAGE


def await_counted(memqos, *containers):
    """Wait until each one's traced reclaim is within 0.5% of pgsteal, and return the scrape."""

    def difference():
        metrics = memqos.metrics()
        pairs = [(metrics.sum(RECLAIMED, **each.selector), stolen(each)) for each in containers]
        difference.last = pairs
        return all(abs(traced - own) <= 0.005 * own for traced, own in pairs) and metrics

    try:
        return wait_until(difference, 30, "traced reclaim to agree with pgsteal")
    except Exception as error:
        error.add_note(f"Traced and pgsteal: {getattr(difference, 'last', None)}")
        raise


def verdicts(metrics, group):
    return {
        each.labels["verdict"]: each.value for each in metrics.samples(JUDGED, **group.selector)
    }


def cache_mib(group):
    return group.stat()["file"] / MIB


def uses_mglru(guest):
    return guest.exists(MGLRU) and bool(int(guest.read(MGLRU), 16) & 1)


def hold_cache(pod, mib):
    """Keep the file open: before v5.16 the inode shrinker drops a closed one's cache, unseen."""
    pod["app"].run(workloads.fill_cache(mib, pod.uid))
    pod.sandbox.spawn(f"exec {workloads.IDLE} <{workloads.DIRECTORY}/{pod.uid}")


def press_node(guest, group=None, passes=2):
    """Read more than the machine holds. Twice, as pages read once go before anyone else's."""
    script = workloads.fill_cache(guest.memory_mib, passes=passes)
    (group or guest).run(script, timeout=300)


def press_until_it_loses(guest, container, mib):
    """MGLRU may feed on the reader alone, so follow up with more and more anonymous memory."""
    press_node(guest)
    for size in range(guest.memory_mib // 2, guest.memory_mib, 24):
        if stolen(container) > mib * MIB:
            return
        squeeze(guest, size)


def squeeze(container, mib):
    """Take so much anonymous memory for a moment that others' cache has to go."""
    container.run(workloads.touch_anonymous(mib), timeout=300)


def start_with(memqos, **keys):
    memqos.reset()
    memqos.configure(**keys)
    memqos.start()


def settings_tree(node):
    """Every memory setting at and under kubepods."""
    files = ["min", "low", "high", "max", "oom.group", "swap.max", "swap.high"]
    names = " -o ".join(f"-name memory.{name}" for name in files)
    script = f"find {node.kubepods.cgroup} \\( {names} \\) -exec grep -H . {{}} +"
    return dict(line.rsplit(":", 1) for line in node.guest.run(script).stdout.splitlines())


def unit_properties(*groups):
    names = "MemoryMin,MemoryLow,MemoryHigh,MemoryMax,MemorySwapMax"
    units = " ".join(group.unit for group in groups)
    return groups[0].guest.run(f"systemctl show -p {names} {units}").stdout
