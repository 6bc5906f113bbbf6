"""Code that is sent to the guest when a node needs it."""

from pathlib import Path

from ..cache import cached, digest, host

CGROUP_DRIVER = Path(__file__).with_name("cgroup_driver.py")


def idle() -> bytes:
    """idle.c, linked statically so that it starts quickly and runs in any image."""
    source = Path(__file__).with_name("idle.c")

    def build(out: Path) -> None:
        host("clang", "-static", "-Os", "-s", "-o", out / "idle", source)

    return (cached("idle", digest(source), build) / "idle").read_bytes()
