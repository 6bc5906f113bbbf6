"""The flags of the kubelet inside k3s, which erases its own command line to hide its token."""

from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from memqos.documents import read_mapping

CONFIG = "/etc/rancher/k3s/config.yaml"
NODE_ARGS_ANNOTATION = "k3s.io/node-args"
_DATA_DIR = "/var/lib/rancher/k3s"
# k3s writes these drop-ins after it has started, and before its kubelet reads them.
_GENERATED = ("00-k3s-defaults.conf", "10-cli-config.conf", "20-cli-config-dir")
# Before 1.32 there are no drop-ins, and k3s passes its defaults as flags.
_OLD_DEFAULTS = {
    "eviction-hard": "imagefs.available<5%,nodefs.available<5%",
    "fail-swap-on": "false",
}


def is_k3s(name: str, command: Sequence[str]) -> bool:
    words = " ".join(command).split()
    return name.startswith("k3s") and words[1:2] in (["server"], ["agent"])


def is_generated(path: str) -> bool:
    return path.endswith("/etc/kubelet.conf.d") or any(
        part in _GENERATED for part in path.split("/")
    )


def config_files() -> list[str]:
    paths = [Path(CONFIG), *sorted(Path(f"{CONFIG}.d").glob("*.y*ml"))]
    return [str(path) for path in paths if path.is_file()]


def kubelet_arguments() -> list[str]:
    """The flags that follow from k3s's configuration files."""
    settings: dict[str, Any] = {}
    extra: list[str] = []
    for path in config_files():
        document = read_mapping(path)
        settings |= document
        for key in ("kubelet-arg", "kubelet-arg+"):
            if value := document.get(key):
                given = [str(each) for each in (value if isinstance(value, list) else [value])]
                extra = extra + given if key.endswith("+") else given

    agent = Path(settings.get("data-dir") or _DATA_DIR, "agent")
    folder = agent / "etc/kubelet.conf.d"
    own = {"kubeconfig": str(agent / "kubelet.kubeconfig")}
    own |= {"config-dir": str(folder)} if folder.is_dir() else _OLD_DEFAULTS
    given_names = {flag.lstrip("-").partition("=")[0] for flag in extra}
    defaults = [f"{name}={value}" for name, value in own.items() if name not in given_names]
    return ["--" + flag.lstrip("-") for flag in (*defaults, *extra)]


def annotated_arguments(node_args: Sequence[str]) -> list[str]:
    """The kubelet's flags among k3s's own, which it records in an annotation of its Node."""
    return [
        "--" + value.lstrip("-") for flag, value in pairwise(node_args) if flag == "--kubelet-arg"
    ]
