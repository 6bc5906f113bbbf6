"""A kubelet's configuration as it assembles it: the file, then drop-ins, then flags."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from memqos.documents import load_documents, read_documents
from memqos.errors import MemqosError
from memqos.units import printable, quoted

_KIND = "KubeletConfiguration"
_SECRETS = ("staticPodURL", "staticPodURLHeader")


def _text(values: list[str]) -> str:
    return values[-1]


def _integer(values: list[str]) -> int:
    return int(values[-1])


def _boolean(values: list[str]) -> bool:
    word = values[-1].lower()
    if word not in ("1", "t", "true", "0", "f", "false"):
        raise ValueError(word)
    return word in ("1", "t", "true")


def _items(values: list[str]) -> list[str]:
    return [item.strip() for value in values for item in value.split(",") if item.strip()]


def _pairs(values: list[str], separator: str = "=") -> dict[str, str]:
    pairs = (item.split(separator, 1) for item in _items(values))
    return {key.strip(): value.strip() for key, value in pairs}


def _thresholds(values: list[str]) -> dict[str, str]:
    return _pairs(values, "<")


def _gates(values: list[str]) -> dict[str, bool]:
    return {gate: _boolean([value]) for gate, value in _pairs(values).items()}


# Each reader is given every value of its flag, as lists and maps add up when a flag is repeated.
_FIELDS: dict[str, tuple[str, Callable[[list[str]], Any]]] = {
    "cgroup-driver": ("cgroupDriver", _text),
    "cgroup-root": ("cgroupRoot", _text),
    "cgroups-per-qos": ("cgroupsPerQOS", _boolean),
    "container-runtime-endpoint": ("containerRuntimeEndpoint", _text),
    "enforce-node-allocatable": ("enforceNodeAllocatable", _items),
    "eviction-hard": ("evictionHard", _thresholds),
    "eviction-soft": ("evictionSoft", _thresholds),
    "fail-swap-on": ("failSwapOn", _boolean),
    "feature-gates": ("featureGates", _gates),
    "kube-reserved": ("kubeReserved", _pairs),
    "kube-reserved-cgroup": ("kubeReservedCgroup", _text),
    "kubelet-cgroups": ("kubeletCgroups", _text),
    "max-pods": ("maxPods", _integer),
    "memory-manager-policy": ("memoryManagerPolicy", _text),
    "qos-reserved": ("qosReserved", _pairs),
    "reserved-cpus": ("reservedSystemCPUs", _text),
    "system-cgroups": ("systemCgroups", _text),
    "system-reserved": ("systemReserved", _pairs),
    "system-reserved-cgroup": ("systemReservedCgroup", _text),
}
_OTHER_FLAGS = ("config", "config-dir", "hostname-override", "kubeconfig", "root-dir")


def parse_flags(arguments: Iterable[str]) -> dict[str, list[str]]:
    """The values of the flags that memqos reads. Others are left out, as some hold secrets."""
    flags: dict[str, list[str]] = {}
    words = iter(arguments)
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        name = name.replace("_", "-")
        if not word.startswith("--") or (name not in _FIELDS and name not in _OTHER_FLAGS):
            continue
        if not equals:
            is_switch = name in _FIELDS and _FIELDS[name][1] is _boolean
            value = "true" if is_switch else next(words, "")
        flags.setdefault(name, []).append(value)
    return flags


def read_config_file(path: str | Path) -> dict[str, Any]:
    """A KubeletConfiguration: alone, among kubeadm's documents, in a ConfigMap or from /configz."""
    return assemble([path], [])


def drop_ins(folder: str) -> list[str]:
    """The files of --config-dir, in the order of Go's filepath.WalkDir."""
    return [str(path) for path in sorted(Path(folder).rglob("*.conf")) if not path.is_dir()]


def assemble(files: Iterable[str | Path], arguments: Sequence[str]) -> dict[str, Any]:
    """What the files and flags set. The kubelet's defaults are left out, and so are secrets."""
    config: dict[str, Any] = {}
    for path in files:
        config = merge_patch(config, _read_patch(path))
    for flag, values in parse_flags(arguments).items():
        if flag not in _FIELDS:
            continue
        field, read = _FIELDS[flag]
        try:
            value = read(values)
        except ValueError:
            raise MemqosError(
                f"The kubelet's --{flag} cannot be {quoted(','.join(values))}.",
                "Correct the flag; `kubelet --help` gives its form.",
            ) from None
        # Gates override one by one. Any other map flag replaces the file's whole map.
        config[field] = merge_patch(config.get(field), value) if read is _gates else value
    return {key: value for key, value in config.items() if key not in _SECRETS}


def merge_patch(target: Any, patch: Any) -> Any:
    """RFC 7386: maps merge, null deletes, and anything else replaces."""
    if not isinstance(patch, dict):
        return patch
    merged = dict(target) if isinstance(target, dict) else {}
    for key, value in patch.items():
        if value is None:
            merged.pop(key, None)
        else:
            merged[key] = merge_patch(merged.get(key), value)
    return merged


def _read_patch(path: str | Path) -> dict[str, Any]:
    documents = [inner for outer in read_documents(path) for inner in _unwrap(outer, str(path))]
    found = [
        each for each in documents if isinstance(each, dict) and each.get("kind", _KIND) == _KIND
    ]
    if documents and len(found) != 1:
        raise MemqosError(
            f"{printable(str(path))} holds {len(found) or 'no'} documents of kind {_KIND}.",
            "Give a file with exactly one, such as the kubelet's --config.",
        )
    return found[0] if found else {}


def _unwrap(document: Any, source: str) -> list[Any]:
    match document:
        case {"kubeletconfig": inner}:
            return [inner]
        case {"kind": "ConfigMap", "data": {"kubelet": str(text)}}:
            return load_documents(text.encode(), source)
    return [document]
