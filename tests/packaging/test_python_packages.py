import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[2]


def build(source, target, folder, path=os.environ["PATH"]):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", folder]
    subprocess.run(command, cwd=source, env={"PATH": path}, check=True)
    (built,) = folder.iterdir()
    return built


def unpack(wheel):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "site")
    return wheel.parent / "site"


def names(folder, pattern):
    return {path.relative_to(folder) for path in folder.glob(pattern)}


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    with tarfile.open(build(PROJECT, "sdist", folder)) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("*/"))


@pytest.fixture(scope="module")
def site_without_clang(sdist, tmp_path_factory):
    return unpack(build(sdist, "wheel", tmp_path_factory.mktemp("wheel"), path="/nonexistent"))


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_the_sdist_builds_an_object_for_each_architecture(sdist, tmp_path):
    objects = unpack(build(sdist, "wheel", tmp_path)).glob("memqos/bpf/*.o")
    assert {path.name: path.read_bytes()[:4] for path in objects} == {
        "memqos.x86.bpf.o": b"\x7fELF",
        "memqos.arm64.bpf.o": b"\x7fELF",
    }


def test_without_clang_the_wheel_has_the_source_for_bcc(site_without_clang):
    assert names(site_without_clang / "memqos/bpf", "*") == names(PROJECT / "bpf", "*.[ch]")


def test_the_wheel_has_every_module_and_both_licences(site_without_clang):
    assert names(site_without_clang, "**/*.py") == names(PROJECT / "monitor", "**/*.py")
    licences = site_without_clang.glob("*.dist-info/licenses/*")
    assert {path.name for path in licences} == {"LICENSE", "LICENSE.bpf"}


def test_the_wheel_installs_units_that_run_its_own_python(site_without_clang, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "memqos", "install-units", "--no-reload", "--directory", tmp_path],
        cwd=site_without_clang,  # That puts it ahead of the checkout.
        check=True,
    )
    assert names(tmp_path, "*") == names(PROJECT / "systemd", "*")
    lines = [line for unit in tmp_path.iterdir() for line in unit.read_text().splitlines()]
    commands = [line.partition("=")[2] for line in lines if line.startswith("Exec")]
    assert commands
    assert all(command.startswith(f'"{sys.executable}" ') for command in commands)
