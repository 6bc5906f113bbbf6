"""The project's wheel and its dependencies, unpacked and byte-compiled on this machine.

Under emulation pip would take minutes to do the same in the guest.
"""

import sys
import tomllib
from pathlib import Path

from . import image
from .cache import PROJECT, cached, digest, host

VENV = "/opt/memqos"
SITE = "lib/python3.13/site-packages"
NOT_IN_THE_WHEEL = {"bench", "build", "dist", "docs", "scripts", "tests", "vm-tests", "Makefile"}


def build() -> Path:
    """The wheel of the checkout as it is now."""
    sources = [p for p in PROJECT.glob("[!._]*") if p.name not in NOT_IN_THE_WHEEL]

    def make(out: Path) -> None:
        host(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", out, cwd=PROJECT)

    return next(cached("wheel", digest(*sorted(sources)), make).glob("*.whl"))


def _install(tree: Path, *arguments: str | Path) -> None:
    """Lay packages out under `tree` as pip would in the guest's virtual environment."""
    site = tree / SITE
    platforms = (f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_28", "_2_34"))
    host(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", site),
        *("--python-version=3.13", "--only-binary=:all:", *platforms, *arguments),
    )
    (tree / "bin").mkdir()
    for script in site.glob("bin/*"):
        body = script.read_text().partition("\n")[2]
        script.write_text(f"#!{VENV}/bin/python\n{body}")
        script.rename(tree / "bin" / script.name)
    image.guest_program("python3", "-m", "compileall", "-q", "-s", tree, "-p", VENV, site)


def environment_disk() -> Path:
    """A virtual environment with the dependencies. It sees the distribution's bcc."""
    required = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]

    def make(out: Path) -> None:
        tree = out / "tree"
        _install(tree, *required)
        (tree / "pyvenv.cfg").write_text("home = /usr/bin\ninclude-system-site-packages = true\n")
        for name in "python", "python3":
            (tree / "bin" / name).symlink_to("/usr/bin/python3")
        image.pack(tree)

    return cached("dependencies", digest(required, image.base().name), make) / "disk.img"


def installed_files() -> Path:
    """An archive of what installing the wheel adds to the environment."""
    wheel = build()

    def make(out: Path) -> None:
        _install(out / "tree", "--no-deps", wheel)
        host("tar", "-C", out / "tree", "--remove-files", "-cf", out / "files.tar", "bin", "lib")

    return cached("installed", digest(wheel, image.base().name), make) / "files.tar"
