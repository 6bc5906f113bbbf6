"""The commands that need no daemon, on this machine, against a tree of plain files."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cli_node import FileNode
from scene import say, spread

SHAPES = ((2, 2), (1, 64), (1, 0), (0, 0))  # Request and limit, in MiB.


def run(sizes: list[int], runs: int) -> None:
    for size in sizes:
        print(f"\n{size} pods, natively", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            node = FileNode(Path(folder), capacity=65536)
            for number in range(size):
                node.add_pod(f"pod-{number}", *SHAPES[number % len(SHAPES)])
            node.publish()
            pods = f"plan -f {folder}/pods.json"
            for command in "check", "check -o json", pods, "explain shop/pod-1", "top", "snapshot":
                times = [_time([*command.split(), "--config", node.config]) for _ in range(runs)]
                say(f"memqos {command.replace(pods, 'plan')}, s", spread(times))


def _time(arguments: list) -> float:
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "memqos", *arguments],
        capture_output=True,
        check=True,
        cwd=arguments[-1].parent,
    )
    return time.monotonic() - began
