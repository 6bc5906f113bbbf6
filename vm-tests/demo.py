"""`make demo`: one node's story, told by memqos's own output in a guest.

Each step checks that the output shows what the narration claims.
"""

import json
import sys
import textwrap
import time

from harness import MIB, Guest, HarnessError, Memqos, QuickNode, Resources, wait_until, workloads

KERNEL = "6.18"
LIMIT = "400Mi"  # What the node's pods share.
_CACHE_MIB = 96


class StoryError(HarnessError):
    """A step did not show what it claims."""


class _Story:
    def __init__(self, guest, node, memqos, say):
        self.guest, self.node, self.memqos, self.say = guest, node, memqos, say
        self.began = time.monotonic()
        self.pods = {}

    def heading(self, title):
        self.say(f"\n=== {title} [{time.monotonic() - self.began:.0f} s]\n")

    def narrate(self, text):
        self.say(textwrap.fill(text, 98, initial_indent="# ", subsequent_indent="# "))

    def show(self, arguments, *claims, status=0):
        self.say(f"\n$ memqos {arguments}")
        result = self.memqos.cli(arguments, check=False)
        for line in (result.stdout + result.stderr).splitlines():
            self.say(textwrap.fill(line, 100, subsequent_indent="  "))
        self.say("")
        _require(result.returncode == status, f"`memqos {arguments}` to exit with {status}")
        for claim in claims:
            _require(claim in " ".join(result.stdout.split()), f"the output to say {claim!r}")

    def add(self, name, resources=None):
        self.pods[name] = pod = self.node.add_pod(name, resources and {"app": resources})
        if resources:
            wait_until(
                lambda: self.memqos.metrics().sum("memqos_floor_bytes", **pod["app"].selector),
                what=f"the daemon to know {name}'s floor",
            )
        return pod

    def lost(self, pod, verdict):
        name = "memqos_unexpected_reclaim_bytes_total"
        return self.memqos.metrics().sum(name, verdict=verdict, **pod["app"].selector)

    def await_loss(self, pod, verdict):
        wait_until(lambda: self.lost(pod, verdict) > _CACHE_MIB * MIB / 4, what=f"{verdict} bytes")

    def cache(self, pod):
        return pod["app"].stat()["file"] // MIB

    def warm(self, pod):
        pod["app"].run(workloads.fill_cache(_CACHE_MIB))

    def squeeze(self):
        """Returns how much cache db had before and after."""
        before = self.cache(self.pods["db"])
        self.pods["batch"]["app"].run(workloads.fill_cache(600, passes=2))
        after = self.cache(self.pods["db"])
        self.narrate(f"db's page cache went from {before} MiB to {after} MiB.")
        return before, after

    def healthy_node(self):
        self.heading("1. A healthy node")
        db = self.add("db", Resources(limit="128Mi"))
        web = self.add("web", Resources("32Mi", "96Mi"))
        self.add("batch")
        self.warm(db)
        web["app"].spawn(workloads.hold_anonymous(20))
        self.narrate(f"Three pods share {LIMIT}. The BestEffort one reads a 600 MiB file.")
        before, after = self.squeeze()
        _require(after >= before - 2 >= _CACHE_MIB - 4, "memory.min to keep db's cache")
        self.show("top", f"{db.namespace}/db", "0 errors")

    def broken_promise(self):
        self.heading("2. A broken promise")
        db = self.pods["db"]
        self.narrate("A script zeroes memory.min of db's pod, and batch reads another file.")
        self.guest.run(
            f"printf '#!/bin/sh\\necho 0 > $1/memory.min\\n' > /usr/local/bin/tune-node\n"
            f"chmod +x /usr/local/bin/tune-node; tune-node {db.cgroup}"
        )
        before, after = self.squeeze()
        _require(after < before / 2, "db to lose its cache")
        self.await_loss(db, "misconfigured")
        self.show(f"events --pod {db.namespace}/db", "broken_promise", "unexpected_reclaim")

        self.heading("3. The cause")
        claims = ("Broken:", "<- broken", "Written by tune-node", "misconfigured", "memqos apply")
        self.show(f"explain {db.namespace}/db", *claims)

    def correction(self):
        self.heading("4. The correction")
        db = self.pods["db"]
        self.show("apply", "memory.min: 0 -> 128 MiB")
        _require(db.value("memory.min") == 128 * MIB, "memory.min to be back")
        self.narrate("db reads its data again, and batch presses as before.")
        db["app"].run(workloads.fill_cache(_CACHE_MIB - self.cache(db)))
        before, after = self.squeeze()
        _require(after >= before - 2 >= _CACHE_MIB - 4, "the correction to keep db's cache")
        self.show("check", "0 errors")

    def kernel_breach(self):
        self.heading("5. The kernel breaks memory.min")
        # The fault is a stale value, so it needs a cgroup that no reclaim has looked at yet.
        self.pods["batch"]["app"].run(f"echo 300M > {self.pods['batch'].cgroup}/memory.reclaim; :")
        cache = self.add("cache", Resources(limit="128Mi"))
        self.warm(cache)
        before = self.cache(cache)
        self.narrate("A new Guaranteed pod, with every file right. Then, as a tuning agent might:")
        command = "echo 600M > /sys/fs/cgroup/memory.reclaim"
        self.say(f"\n$ {command}\n")
        self.guest.run(command, check=False)  # It fails if it finds less than was asked.
        after = self.cache(cache)
        self.narrate(f"The new pod's page cache went from {before} MiB to {after} MiB.")
        _require(after < before / 2, "this kernel to reclaim from under memory.min")
        self.await_loss(cache, "kernel_breach")
        self.show(f"explain {cache.namespace}/cache", "kernel_breach", "MGLRU", "memory.reclaim")
        result = self.memqos.cli(f"explain {cache.namespace}/cache -o json")
        links = json.loads(result.stdout)["chain"]
        _require(not any(link["broken"] for link in links), "every file to be right")


def _require(holds, what):
    if not holds:
        raise StoryError(f"The demo expected {what}.")


def tell(guest, node, memqos, say=print):
    """Play the story, and return its pods by name: db, web, batch and cache. They stay running.

    It needs a guest on KERNEL with MGLRU on, an empty quick node with `limit=LIMIT`, and the
    daemon running in observe mode. db loses memory as `misconfigured`, cache as `kernel_breach`.
    """
    story = _Story(guest, node, memqos, say)
    story.healthy_node()
    story.broken_promise()
    story.correction()
    story.kernel_breach()
    story.heading("The end")
    return story.pods


def main():
    with Guest(KERNEL) as guest:
        print("Laying out a Kubernetes 1.37 node's cgroups, with TieredReservation.", flush=True)
        node = QuickNode(guest, limit=LIMIT)
        node.namespace = "shop"
        print("Installing memqos and starting its service.", flush=True)
        memqos = Memqos(guest, node).install()
        memqos.start()
        tell(guest, node, memqos, lambda text: print(text, flush=True))


if __name__ == "__main__":
    try:
        main()
    except HarnessError as error:
        sys.exit("\n".join([str(error), *getattr(error, "__notes__", [])]))
