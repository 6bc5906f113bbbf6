"""CPU, scrape time and memory, beside the peers'; and how long commands and start-up take."""

import time
from statistics import median

import peers
from harness import MIB, Guest
from harness.memqos import ADDRESS
from scene import KERNEL, Scene, say, spread

URLS = {"memqos": f"http://{ADDRESS}/metrics", "cadvisor": peers.CADVISOR_URL, "oomd": None}
WINDOW_SECONDS = 30
# Past this many pods the peers alone fill the one CPU, so each runs by itself, and only idle.
MOST_SHARED = 110


def run(sizes: list[int], runs: int, loads: list[str]) -> None:
    with Guest(KERNEL, 4096) as guest:
        scene = Scene(guest)
        peers.install(guest)
        idle_cpu = {}
        for size in sorted(sizes):
            print(f"\n{size} pods", flush=True)
            scene.grow_to(size)
            _start_up(scene)
            idle_cpu[size] = _compare(scene, runs, loads)
            _commands(scene, runs)
        if {110, 1100} <= idle_cpu.keys():
            say("idle CPU at 1,100 pods over that at 110", f"{idle_cpu[1100] / idle_cpu[110]:.1f}")
        scene.memqos.stop()
        peers.start(guest, "oomkill")
        say("peak RSS of bcc oomkill, MiB", f"{scene.measure('peak_rss', 'oomkill') / MIB:.1f}")


def _start_up(scene: Scene) -> None:
    for loader in "bcc", "libbpf":
        scene.memqos.stop()
        began = time.monotonic()
        scene.start_memqos(loader=loader)
        seconds, peak = time.monotonic() - began, scene.measure("peak_rss", "memqos") / MIB
        say(
            f"start-up with {loader}, to every pod known", f"{seconds:.1f} s", f"{peak:.1f} MiB RSS"
        )


def _compare(scene: Scene, runs: int, loads: list[str]) -> float:
    guest, size = scene.guest, len(scene.node.pods)
    # memqos goes last, so that it too is past its first look at every pod.
    groups = [list(URLS)] if size <= MOST_SHARED else [[name] for name in reversed(URLS)]
    cpu: dict[tuple[str, str], list[float]] = {}
    scrapes: dict[str, list[float]] = {}
    for group in groups:
        others = [name for name in group if name != "memqos"]
        for name in others:
            peers.start(guest, name, scene.node.pods[-1]["app"].id)
        for load in loads if "memqos" in group else ["idle"]:
            with scene.working(load):
                urls = {name: URLS[name] for name in group}
                windows = [scene.measure("watch", urls, WINDOW_SECONDS) for _ in range(runs)]
            for name in group:
                shares = [w["cpu"][name] + w["bpf"] * (name == "memqos") for w in windows]
                cpu[name, load] = shares
                if load == "idle" and URLS[name]:
                    scrapes[name] = [each for w in windows for each in w["scrapes"][name]]
            if "memqos" in group:
                cpu["of which BPF", load] = [w["bpf"] for w in windows]
        for name in group:
            say(f"peak RSS of {name}, MiB", f"{scene.measure('peak_rss', name) / MIB:.1f}")
        if others:
            guest.run(f"systemctl stop {' '.join(others)}")

    for (name, load), shares in sorted(cpu.items(), key=lambda each: loads.index(each[0][1])):
        ratio = median(cpu["memqos", load]) / median(shares) if name in ("cadvisor", "oomd") else 0
        say(
            f"CPU %, {load}: {name}",
            spread(shares, 100),
            f"memqos takes {ratio:.2f} of it" * bool(ratio),
        )
    for name, times in scrapes.items():
        say(f"scrape of {name}, s", spread(times, digits=3))
    say(
        "scrape time, memqos over cadvisor",
        f"{median(scrapes['memqos']) / median(scrapes['cadvisor']):.2f}",
    )
    say("BPF maps, MiB", f"{scene.measure('map_bytes') / MIB:.2f}")
    return median(cpu["memqos", "idle"])


def _commands(scene: Scene, runs: int) -> None:
    worker = f"{scene.worker.namespace}/worker"
    for command in (
        "check",
        f"explain {worker}",
        "top",
        "events",
        "snapshot /run/snapshot.json",
        "doctor",
        "apply --dry-run",
    ):
        times = [scene.measure("timed", f"memqos {command}") for _ in range(runs)]
        say(f"memqos {command.split()[0]}, s", spread(times))
