"""Packages of any Debian suite, unpacked without being installed."""

from collections.abc import Iterable
from pathlib import Path

from . import image
from .cache import host


class Archive:
    """`work` is a scratch directory."""

    def __init__(self, work: Path, suite: str) -> None:
        self._work = work
        self._apt = _private_apt(work, image.base(), suite)
        host("apt-get", *self._apt, "update", "--error-on=any")

    def names(self, prefix: str) -> set[str]:
        return set(host("apt-cache", *self._apt, "pkgnames", prefix).split())

    def unpack(self, packages: Iterable[str], tree: Path) -> None:
        host("apt-get", *self._apt, "download", *packages, cwd=self._work)
        for package in self._work.glob("*.deb"):
            host("dpkg-deb", "-x", package, tree)
            package.unlink()


def _private_apt(work: Path, debian: Path, suite: str) -> list[str]:
    """Options that make apt use one suite, and leave the system's own state alone."""
    (work / "lists/partial").mkdir(parents=True)
    (work / "status").touch()
    keyring = debian / "usr/share/keyrings/debian-archive-keyring.gpg"
    mirror = (debian / "mirror").read_text()
    (work / "sources.list").write_text(
        f"deb [arch=amd64 signed-by={keyring}] {mirror} {suite} main\n"
    )
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "/dev/null",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": work / "status",
        "Dir::Cache": work,
        "Acquire::Languages": "none",
        "Acquire::GzipIndexes": "false",
        "APT::Sandbox::User": "root",  # apt's own user cannot reach a home directory
    }
    return [f"-o{key}={value}" for key, value in settings.items()]
