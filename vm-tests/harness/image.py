"""The guest's disks: a Debian root file system, and read-mostly extras."""

import os
import shutil
from pathlib import Path

from .cache import HarnessError, cached, digest, host

GUEST_FILES = Path(__file__).parent / "guest_files"
SUITE = "trixie"
# No kernel headers and no clang: the bcc loader must work without them.
PACKAGES = (
    "systemd,systemd-sysv,dbus,udev,kmod,python3,python3-venv,python3-bpfcc,libbpf1,bpftool,"
    "strace,busybox,util-linux,procps,iproute2,curl,openssl,containerd,runc,crun,etcd-server,"
    "prometheus"
)
CUSTOMIZE = """
cd "$1/etc"
rm -rf systemd/system/*.wants
echo node > hostname
printf '127.0.0.1 localhost node\\n' > hosts
: > resolv.conf
echo 0123456789abcdef0123456789abcdef > machine-id
"""
MASKED_UNITS = (
    "getty.target",
    "ldconfig.service",
    "systemd-binfmt.service",
    "systemd-firstboot.service",
    "systemd-hwdb-update.service",
    "systemd-journal-catalog-update.service",
    "systemd-logind.service",
    "systemd-random-seed.service",
    "systemd-sysusers.service",
    "systemd-tmpfiles-clean.timer",
    "systemd-udev-trigger.service",
    "systemd-update-done.service",
    "systemd-modules-load.service",
    "systemd-udev-load-credentials.service",
    "modprobe@.service",
    "tmp.mount",  # a file in /tmp should be page cache, not shmem
)


def _configured_mirror() -> list[str]:
    """The user's or the system's Debian mirror. With neither, mmdebstrap picks its default."""
    if mirror := os.environ.get("MEMQOS_DEBIAN_MIRROR"):
        return [mirror]
    listing = host("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian")
    return [uri for uri in listing.split() if uri.startswith("http")][:1]


def base() -> Path:
    """A directory with root.img, a copy of its usr/, and the mirror that it came from."""

    def build(out: Path) -> None:
        tree = out / "tree"
        try:
            host(
                *("mmdebstrap", "--variant=apt", "--architectures=amd64", f"--include={PACKAGES}"),
                "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
                *(f"--customize-hook={CUSTOMIZE}", SUITE, tree, *_configured_mirror()),
                root=True,
            )
            (out / "root.img").touch()
            _format(out / "root.img", tree, "16G", root=True)
            (out / "mirror").write_text((tree / "etc/apt/sources.list").read_text().split()[1])
            host("mv", tree / "usr", out, root=True)
            host("chown", "-hR", str(os.getuid()), out, root=True)
        finally:
            host("rm", "-rf", "--one-file-system", tree, root=True)

    return cached("debian", digest(SUITE, PACKAGES, CUSTOMIZE), build)


def _format(image: Path, tree: Path, size: str, root: bool = False) -> None:
    # With the inode tables initialised now, no kernel thread does it during a scenario.
    options = ("-t", "ext4", "-O", "^has_journal", "-E", "lazy_itable_init=0", "-N", "131072")
    host("mke2fs", "-q", "-F", "-b", "4096", *options, "-d", tree, image, size, root=root)


def pack(tree: Path) -> None:
    """Turn a directory into disk.img beside it, for `Guest.mount`."""
    _format(tree.parent / "disk.img", tree, "2G")
    shutil.rmtree(tree)


def root_disk(kernel: Path) -> Path:
    """The base image with this kernel's modules and the agent added."""
    debian = base()

    def build(out: Path) -> None:
        host("cp", "--sparse=always", "--reflink=auto", debian / "root.img", out)
        units = "/etc/systemd/system"
        script = [
            *_copy_commands(kernel / "lib/modules", Path("/usr/lib/modules")),
            *_copy_commands(GUEST_FILES, Path("/usr/lib/harness")),
            f"mkdir {units}/multi-user.target.wants",
            f"write {GUEST_FILES}/agent.slice {units}/agent.slice",
            f"write {GUEST_FILES}/agent.service {units}/agent.service",
            f"symlink {units}/multi-user.target.wants/agent.service ../agent.service",
            *(f"symlink {units}/{unit} /dev/null" for unit in MASKED_UNITS),
        ]
        host("debugfs", "-w", "-f", "-", out / "root.img", stdin="\n".join(script))
        # debugfs exits with 0 whatever happens.
        if not host("debugfs", "-R", f"cat {units}/agent.service", out / "root.img"):
            raise HarnessError("debugfs did not add the agent to the image.")

    key = digest(debian.name, kernel.name, GUEST_FILES, MASKED_UNITS)
    return cached("root", key, build) / "root.img"


def _copy_commands(source: Path, target: Path) -> list[str]:
    commands = [] if (base() / target.relative_to("/")).exists() else [f"mkdir {target}"]
    for path in sorted(source.rglob("*")):
        inside = target / path.relative_to(source)
        if path.is_dir():
            commands.append(f"mkdir {inside}")
        elif path.is_file():
            commands.append(f'write "{path}" {inside}')
    return commands


def guest_program(name: str, *args: str | Path) -> str:
    """Run one of the guest's programs natively, such as its Python to byte-compile for it."""
    usr = base() / "usr"
    libraries = usr / "lib/x86_64-linux-gnu"
    loader = (libraries / "ld-linux-x86-64.so.2", "--library-path", libraries)
    return host("env", "-i", f"PYTHONHOME={usr}", *loader, usr / "bin" / name, *args)
