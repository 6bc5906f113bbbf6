"""cAdvisor, oomd and bcc's oomkill, from Debian, as services in the guest."""

import json
import shutil
from pathlib import Path

from harness import Guest, image, wait_until
from harness.archive import Archive
from harness.cache import cached, digest

HOME = "/opt/peers"
CADVISOR_URL = "http://127.0.0.1:18080/metrics"
LIBRARIES = f"Environment=LD_LIBRARY_PATH={HOME}/usr/lib/x86_64-linux-gnu"
OPTIONAL_COLLECTORS = (
    "accelerator,advtcp,cpu_topology,disk,diskIO,hugetlb,memory_numa,network,percpu,process,"
    "referenced_memory,resctrl,sched,tcp,udp"
)
_CONTAINERS = "kubepods/pod*/*,kubepods/burstable/pod*/*,kubepods/besteffort/pod*/*"
_NEVER = {"cgroup": _CONTAINERS, "resource": "memory", "threshold": "99", "duration": "3600"}
OOMD_RULES = {
    "rulesets": [
        {
            "name": "containers",
            "detectors": [
                [
                    "pressure and reclaim",
                    {"name": "memory_reclaim", "args": {"cgroup": _CONTAINERS, "duration": "10"}},
                    {"name": "pressure_above", "args": _NEVER},
                ]
            ],
            "actions": [{"name": "continue", "args": {}}],
        }
    ]
}


def _unit(command: str, *settings: str) -> str:
    lines = ("[Service]", f"ExecStart={command}", LIBRARIES, "KillSignal=SIGKILL", *settings)
    return "\n".join((*lines, "SuccessExitStatus=SIGKILL", ""))


def _disk(release: str) -> Path:
    def build(out: Path) -> None:
        headers = [
            f"linux-headers-{release}",
            f"linux-headers-{release.removesuffix('-cloud-amd64')}-common",
        ]
        for suite, packages in {
            "bullseye": ["cadvisor"],  # the newest suite that has it
            "trixie": ["oomd", "libjsoncpp26", "bpfcc-tools", *headers],
        }.items():
            Archive(out / suite, suite).unpack(packages, out / "tree")
            shutil.rmtree(out / suite)
        image.pack(out / "tree")

    return cached("peers", digest(release), build) / "disk.img"


def install(guest: Guest) -> None:
    release = guest.run("uname -r").stdout.strip()
    guest.mount(_disk(release), HOME)
    guest.run(f"mkdir -p /usr/src; ln -s {HOME}/usr/src/* /usr/src")
    guest.run(f"ln -s /usr/src/linux-headers-{release} /lib/modules/{release}/build")
    guest.run(f"ln -s /usr/src/linux-headers-*-common /lib/modules/{release}/source")
    guest.write("/etc/oomd.json", json.dumps(OOMD_RULES))
    cadvisor = (
        f"{HOME}/usr/bin/cadvisor -listen_ip 127.0.0.1 -port 18080 -housekeeping_interval 10s "
        f"-disable_metrics {OPTIONAL_COLLECTORS} -store_container_labels=false"
    )
    guest.write_units(
        {
            "cadvisor.service": _unit(cadvisor, "LimitNOFILE=65536"),
            "oomd.service": _unit(
                f"{HOME}/usr/bin/oomd --interval 1 --config /etc/oomd.json", "LimitNOFILE=65536"
            ),
            "oomkill.service": _unit(f"/usr/bin/python3 -u {HOME}/usr/sbin/oomkill-bpfcc"),
        }
    )


def start(guest: Guest, name: str, last_cgroup: str = "") -> None:
    """Returns once it watches everything."""
    guest.run(f"systemctl start {name}")

    def log() -> str:
        return guest.run(f"systemctl is-active {name} && journalctl -qu {name} -o cat").stdout

    if name == "cadvisor":
        wait_until(
            lambda: last_cgroup in guest.http("GET", CADVISOR_URL, timeout=300)[1], 900, name
        )
    else:
        word = "Running oomd" if name == "oomd" else "Tracing OOM kills"
        wait_until(lambda: word in log(), 600, name)
