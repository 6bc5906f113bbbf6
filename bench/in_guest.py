"""Measurements that run inside the guest, so that they are timed by its clock."""

import json
import os
import subprocess
import threading
import time
import urllib.request
from pathlib import Path

SCRAPE_SECONDS = 15
BPF_STATS = Path("/proc/sys/kernel/bpf_stats_enabled")


def _show(unit, name):
    return subprocess.check_output(["systemctl", "show", "-P", name, unit], text=True).strip()


def _cpu_seconds(cgroup):
    return int(Path(f"/sys/fs/cgroup{cgroup}/cpu.stat").read_text().split()[1]) / 1e6


def _bpf(kind):
    return json.loads(subprocess.check_output(["bpftool", "-j", kind, "show"]))


def _bpf_seconds():
    tracers = (each for each in _bpf("prog") if not each["type"].startswith("cgroup"))
    return sum(each.get("run_time_ns", 0) for each in tracers) / 1e9


def map_bytes():
    pinned = (path for path in Path("/sys/fs/bpf/memqos").iterdir() if not path.is_dir())
    shown = (subprocess.check_output(["bpftool", "-j", "map", "show", "pinned", p]) for p in pinned)
    # Before v6.4 the kernel leaves a ring's pages out of the figure.
    return sum(
        max(each["bytes_memlock"], each["max_entries"] * (each["type"] == "ringbuf"))
        for each in map(json.loads, shown)
    )


def peak_rss(unit):
    status = Path(f"/proc/{_show(unit, 'MainPID')}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def watch(urls, seconds):
    """CPU shares of the units, which are scraped if they have a URL, and the scrapes' times."""
    cgroups = {unit: _show(unit, "ControlGroup") for unit in urls}
    scrapes = {unit: [] for unit, url in urls.items() if url}
    BPF_STATS.write_text("1")
    bpf_before = _bpf_seconds()
    before = {unit: _cpu_seconds(cgroup) for unit, cgroup in cgroups.items()}
    began = time.monotonic()
    for number in range(seconds // SCRAPE_SECONDS):
        for unit in scrapes:
            asked = time.monotonic()
            request = urllib.request.Request(urls[unit], headers={"Accept-Encoding": "gzip"})
            urllib.request.urlopen(request, timeout=300).read()
            scrapes[unit].append(time.monotonic() - asked)
        time.sleep(max(0, began + (number + 1) * SCRAPE_SECONDS - time.monotonic()))
    elapsed = time.monotonic() - began
    shares = {unit: (_cpu_seconds(cgroups[unit]) - before[unit]) / elapsed for unit in urls}
    bpf = (_bpf_seconds() - bpf_before) / elapsed
    BPF_STATS.write_text("0")
    return {"cpu": shares, "bpf": bpf, "scrapes": scrapes}


def _in(cgroup, script):
    return ["busybox", "sh", "-c", f"echo $$ >{cgroup}/cgroup.procs; {script}"]


def timed(script, cgroup="/sys/fs/cgroup/commands"):
    began = time.monotonic()
    done = subprocess.run(_in(cgroup, script), stdout=subprocess.DEVNULL, check=False)
    if done.returncode > 1:
        raise RuntimeError(f"{script} exited with {done.returncode}")
    return time.monotonic() - began


def cpu_time(script, cgroup):
    """Of the script alone, and so of the programs that run in its context."""
    relative = cgroup.removeprefix("/sys/fs/cgroup")
    before = _cpu_seconds(relative)
    timed(script, cgroup)
    return _cpu_seconds(relative) - before


def bpf_share(function, *arguments):
    """The programs' run time, by the kernel's statistics, over that of a piece of work."""
    BPF_STATS.write_text("1")
    before = _bpf_seconds()
    seconds = globals()[function](*arguments)
    spent = _bpf_seconds() - before
    BPF_STATS.write_text("0")
    return spent / (seconds - spent)


def latencies(kind, provoke, restore, cgroup, count):
    """From the kernel's time of each event to the time at which the journal had its record."""
    log = Path("/var/lib/memqos/incidents.jsonl")
    follower = subprocess.Popen(
        ["journalctl", "-f", "-n0", "-o", "json", f"MEMQOS_KIND={kind}"], stdout=subprocess.PIPE
    )
    watchdog = threading.Timer(30 + 5 * count, follower.kill)
    watchdog.start()
    time.sleep(3)  # journalctl gives no sign that it has begun to follow.
    stamps = []
    for _ in range(count):
        subprocess.run(_in(cgroup, provoke), stderr=subprocess.DEVNULL, check=False)
        stamps.append(int(json.loads(follower.stdout.readline())["__REALTIME_TIMESTAMP"]) / 1e6)
        time.sleep(0.4)
        subprocess.run(_in(cgroup, restore), check=True)
        time.sleep(0.4)
    watchdog.cancel()
    follower.kill()
    follower.wait()
    records = [
        each for each in map(json.loads, log.read_text().splitlines()) if each.get("kind") == kind
    ]
    return [stamp - each["time"] for stamp, each in zip(stamps, records[-count:], strict=True)]


def ping_pong(count):
    """Seconds for two processes to hand a byte back and forth."""
    (down_in, down_out), (up_in, up_out) = os.pipe(), os.pipe()
    echo = subprocess.Popen(["busybox", "dd", "bs=1", "status=none"], stdin=down_in, stdout=up_out)
    began = time.monotonic()
    for _ in range(count):
        os.write(down_out, b"x")
        os.read(up_in, 1)
    elapsed = time.monotonic() - began
    for fd in down_in, down_out, up_in, up_out:
        os.close(fd)
    echo.wait()
    return elapsed
