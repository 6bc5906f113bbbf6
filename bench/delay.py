"""What memqos adds to a workload, and how soon it records an event, at 110 pods."""

from statistics import quantiles

from harness import MIB, Guest, workloads
from scene import KERNEL, Scene, say, spread

EVENTS = 100


def run(runs: int, counted: bool) -> None:
    """`counted`: the guest's clock counts instructions, one to the nanosecond."""
    print(f"\n110 pods, by {'instruction count' if counted else 'wall time'}", flush=True)
    with Guest(KERNEL, 2048, icount=0 if counted else None) as guest:
        scene = Scene(guest)
        scene.grow_to(110)
        _slowdown(scene, runs)
        scene.start_memqos()
        _latency(scene)


def _slowdown(scene: Scene, runs: int) -> None:
    node, reader = scene.node, scene.node.add_pod("reader")
    read = workloads.fill_cache(384, "bench") + f"; rm {workloads.DIRECTORY}/bench"
    node.kubepods.write("memory.max", node.kubepods.value("memory.current") + 96 * MIB)
    work = {
        "reclaim at its own limit": ("cpu_time", read, scene.worker["app"].cgroup),
        "reclaim at the kubepods limit": ("cpu_time", read, reader["app"].cgroup),
        "context switches": ("ping_pong", 50_000),
    }
    scene.memqos.reset()
    changes: dict[str, list[float]] = {name: [] for name in work}
    shares: dict[str, list[float]] = {name: [] for name in work}
    for number in range(runs + 1):
        alone = {name: scene.measure(*call) for name, call in work.items()}
        if number == 0:
            continue  # The first round takes what cache the other pods had.
        scene.memqos.start()
        # Once it has published the floors, the daemon's own CPU is the other table's business.
        scene.guest.wait_until(lambda: scene.memqos.metrics().samples("memqos_floor_bytes"), 300)
        scene.guest.run("systemctl stop memqos")
        for name, call in work.items():
            changes[name].append(scene.measure(*call) / alone[name] - 1)
            shares[name].append(scene.measure("bpf_share", *call))
        scene.memqos.stop()
    for name, values in changes.items():
        say(f"slowdown %, {name}", spread(values, 100), f"BPF time {spread(shares[name], 100)}")
    node.remove_pod(reader)
    node.kubepods.write("memory.max", node.rules.allocatable)


def _latency(scene: Scene) -> None:
    app = scene.worker["app"]
    app.write("memory.max", 8 * MIB)
    kill = f"echo 1000 >/proc/self/oom_score_adj; exec {workloads.touch_anonymous(16)}"
    tamper, restore = (f"echo {size} >{app.cgroup}/memory.low" for size in (0, 16 * MIB))
    for name, kind, scripts in (
        ("an OOM kill", "oom_kill", (kill, "true")),
        ("a write", "broken_promise", (tamper, restore)),
    ):
        times = scene.measure("latencies", kind, *scripts, app.cgroup, EVENTS)
        percentiles = quantiles(times, n=100, method="inclusive")
        say(
            f"from {name} to its record, ms",
            spread(times, 1000, 1),
            f"p99 {percentiles[98] * 1000:.1f}",
        )
