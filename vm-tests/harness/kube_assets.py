"""What a real node is made of: Kubernetes binaries, certificates and one container image."""

import hashlib
import json
import os
import shutil
from pathlib import Path

from . import image, programs
from .cache import HarnessError, Unavailable, cached, digest, host
from .manifests import IMAGE, NODE_NAME

BINARIES = ("kubelet", "kube-apiserver", "kubectl")
NODE_IP = "192.0.2.10"  # on a dummy interface, from a range kept for documentation
SUBJECTS = {
    "server": "/CN=kubernetes",
    "admin": "/O=system:masters/CN=admin",
    "node": f"/O=system:nodes/CN=system:node:{NODE_NAME}",
}
LIBRARIES = ("libc.so.6", "libresolv.so.2", "ld-linux-x86-64.so.2")


def binaries_disk(version: str) -> Path:
    """From MEMQOS_KUBE_BINARIES, or its subfolder named after the version, or conda-forge."""
    folder = _users_folder(version)

    def build(out: Path) -> None:
        source = folder or _download(version, out / "conda")
        (out / "tree").mkdir()
        for name in BINARIES:
            shutil.copy(source / name, out / "tree")
        shutil.rmtree(out / "conda", ignore_errors=True)
        image.pack(out / "tree")

    key = digest(*(folder / name for name in BINARIES)) if folder else "conda"
    return cached(f"kubernetes-{version}", key, build) / "disk.img"


def _users_folder(version: str) -> Path | None:
    if not (named := os.environ.get("MEMQOS_KUBE_BINARIES")):
        return None
    for folder in Path(named, version), Path(named):
        complete = all((folder / name).is_file() for name in BINARIES)
        if complete and f" v{version}." in host(folder / "kubelet", "--version"):
            return folder
    return None


def _download(version: str, prefix: Path) -> Path:
    remedy = f"Set MEMQOS_KUBE_BINARIES to a folder with {', '.join(BINARIES)} {version}."
    installer = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if not installer:
        raise Unavailable(f"Neither micromamba nor conda is installed. {remedy}")
    channel = os.environ.get("MEMQOS_CONDA_CHANNEL", "conda-forge")
    packages = [f"kubernetes-{part}={version}" for part in ("node", "server", "client")]
    try:
        options = ("--yes", "--no-deps", "--override-channels", "--channel", channel)
        host(installer, "create", *options, "--prefix", prefix, *packages)
    except HarnessError as error:
        raise Unavailable(f"Kubernetes {version} could not be fetched. {remedy}\n{error}") from None
    return prefix / "bin"


def certificates() -> Path:
    """A throwaway authority, and a .crt and .key for each subject."""

    def build(out: Path) -> None:
        def issue(name: str, subject: str, *options: str) -> None:
            host(
                *("openssl", "req", "-x509", "-nodes", "-days", "3650", "-subj", subject),
                *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"),
                *("-keyout", f"{name}.key", "-out", f"{name}.crt", *options),
                cwd=out,
            )

        issue("ca", "/CN=test-ca", "-addext", "keyUsage=critical,keyCertSign")
        for name, subject in SUBJECTS.items():
            issue(
                *(name, subject, "-CA", "ca.crt", "-CAkey", "ca.key"),
                *("-addext", "basicConstraints=critical,CA:FALSE"),
                *("-addext", f"subjectAltName=DNS:localhost,IP:127.0.0.1,IP:{NODE_IP}"),
            )

    return cached("certificates", digest(SUBJECTS, NODE_IP), build)


def container_image() -> Path:
    """busybox, in the format of `docker save`. It idles by default, so it is the sandbox too."""
    usr, pause = image.base() / "usr", programs.idle()

    def build(out: Path) -> None:
        tree = out / "tree"
        for directory in "bin", "lib64", "lib/x86_64-linux-gnu", "tmp":
            (tree / directory).mkdir(parents=True)
        for name in LIBRARIES:
            target = "lib64" if name.startswith("ld-") else "lib/x86_64-linux-gnu"
            shutil.copy(usr / "lib/x86_64-linux-gnu" / name, tree / target)
        shutil.copy(usr / "bin/busybox", tree / "bin")
        for applet in set(image.guest_program("busybox", "--list").split()) - {"busybox"}:
            (tree / "bin" / applet).symlink_to("busybox")
        (tree / "pause").write_bytes(pause)
        (tree / "pause").chmod(0o755)
        host("tar", "-C", tree, "--owner=0", "--group=0", "-cf", out / "layer.tar", ".")
        layer = hashlib.sha256((out / "layer.tar").read_bytes()).hexdigest()
        config = {
            "architecture": "amd64",
            "os": "linux",
            "config": {"Cmd": ["/pause"], "Env": ["PATH=/bin"]},
            "rootfs": {"type": "layers", "diff_ids": [f"sha256:{layer}"]},
        }
        manifest = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
        (out / "config.json").write_text(json.dumps(config))
        (out / "manifest.json").write_text(json.dumps(manifest))
        host("tar", "-cf", "image.tar", "layer.tar", "config.json", "manifest.json", cwd=out)

    return cached("busybox", digest(usr.parent.name, pause, IMAGE), build) / "image.tar"
