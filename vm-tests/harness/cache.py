"""Build products kept between runs, named after their inputs, and the tools that make them."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("MEMQOS_VM_CACHE", "~/.cache/memqos-vm")).expanduser().resolve()


class HarnessError(Exception):
    """The harness could not do what was asked."""


class Unavailable(HarnessError):
    """Something optional cannot be had on this machine."""


def progress(message: str) -> None:
    print(f"harness: {message}", file=sys.stderr, flush=True)


def host(*argv: str | Path, stdin: str = "", cwd: Path | None = None, root: bool = False) -> str:
    """Run a program on this machine and return its output."""
    sudo = ["sudo", "--preserve-env=http_proxy,https_proxy"] if root and os.geteuid() else []
    command = [*sudo, *map(str, argv)]
    # Debian keeps mke2fs, debugfs and depmod off an ordinary user's PATH.
    env = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin"}
    try:
        done = subprocess.run(
            command, input=stdin, cwd=cwd, env=env, capture_output=True, text=True
        )
    except FileNotFoundError:
        raise HarnessError(f"{command[0]} is not installed. Run `make setup`.") from None
    if done.returncode:
        output = (done.stdout + done.stderr)[-4000:]
        raise HarnessError(f"{' '.join(command)} exited with {done.returncode}:\n{output}")
    return done.stdout


def digest(*inputs: object) -> str:
    """Hash values, and the content of the files that paths name."""
    state = hashlib.sha256()
    for item in inputs:
        if not isinstance(item, Path):
            state.update(repr(item).encode())
            continue
        for path in sorted([item, *item.rglob("*")]):
            if path.is_file() and "__pycache__" not in path.parts:
                state.update(f"{path.relative_to(item.parent)}\0".encode() + path.read_bytes())
    return state.hexdigest()[:12]


def cached(name: str, key: str, build: Callable[[Path], None]) -> Path:
    """Return the directory that `build` fills, which happens once among concurrent callers."""
    entry = CACHE / f"{name}-{key}"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not entry.exists():
            progress(f"preparing {name}")
            partial = CACHE / f"{name}.partial"
            if partial.exists():
                shutil.rmtree(partial)
            partial.mkdir()
            build(partial)
            partial.rename(entry)
    return entry
