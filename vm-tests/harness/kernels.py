"""Debian's cloud kernels, by short name."""

import re
from pathlib import Path

from .archive import Archive
from .cache import HarnessError, Unavailable, cached, digest, host

# Short name: the suite, and a pattern for the release. The newest match is taken.
KERNELS = {
    "5.10": ("bullseye", r"5\.10\.0-\d+"),
    "6.1": ("bookworm", r"6\.1\.0-\d+"),
    "6.12": ("trixie", r"6\.12\.\d+\+deb13"),
    # This very release is known to reclaim from under memory.min.
    "6.18": ("trixie-backports", r"6\.18\.15\+deb13"),
    "newest": ("trixie-backports", r"[\d.]+\+deb13"),
}


def fetch(name: str) -> Path:
    """A directory with vmlinuz and lib/modules."""
    if name not in KERNELS:
        raise HarnessError(f"There is no kernel {name!r}. Choose from {', '.join(KERNELS)}.")
    suite, pattern = KERNELS[name]

    def build(out: Path) -> None:
        work = out / "apt"
        archive = Archive(work, suite)
        available = archive.names("linux-")
        wanted = re.compile(rf"linux-image-({pattern}-cloud-amd64)")
        releases = [match[1] for package in available if (match := wanted.fullmatch(package))]
        if not releases:
            raise Unavailable(f"The mirror's {suite} has no kernel {name}.")
        release = max(releases, key=lambda text: [int(n) for n in re.findall(r"\d+", text)])
        # Newer kernels come in parts, and linux-image only depends on the parts.
        parts = {f"linux-{part}-{release}" for part in ("base", "binary", "modules")}
        split = f"linux-binary-{release}" in available
        packages = parts & available if split else {f"linux-image-{release}"}
        archive.unpack(packages, work / "files")
        next(work.glob("files/**/vmlinuz*")).resolve().rename(out / "vmlinuz")
        (out / "lib/modules").mkdir(parents=True)
        next(work.glob(f"files/**/lib/modules/{release}")).rename(out / "lib/modules" / release)
        host("depmod", "-b", out, release)
        host("rm", "-rf", work)

    return cached(f"kernel-{name}", digest(suite, pattern), build)
