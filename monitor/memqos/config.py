"""/etc/memqos/config.yaml: every key, its type and its default."""

import difflib
import re
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from memqos.documents import read_mapping
from memqos.errors import MemqosError
from memqos.units import quoted

DEFAULT_PATH = Path("/etc/memqos/config.yaml")

AbsolutePath = Annotated[str, Meta(pattern="^/[^\0]*$", description="an absolute path")]
Address = Annotated[
    str,
    Meta(
        pattern=r"^(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9.-]*):(6553[0-5]|655[0-2]\d|65[0-4]\d\d"
        r"|6[0-4]\d{3}|[1-5]\d{4}|[1-9]\d{0,3})\Z",
        description="ADDRESS:PORT, such as 127.0.0.1:22570",
    ),
]
Version = Annotated[
    str, Meta(pattern=r"^v?1\.\d+", description='a version in quotes, such as "1.34"')
]
Bytes = Annotated[int, Meta(ge=1, le=2**62, description="a whole number of bytes")]
Seconds = Annotated[int, Meta(ge=0, le=86400, description="whole seconds, from 0 to 86400")]


class Tls(Struct, frozen=True, forbid_unknown_fields=True):
    certificate: AbsolutePath
    key: AbsolutePath
    client_ca: AbsolutePath = ""  # Not nullable: a key left empty must not turn the check off.


class TierRule(Struct, frozen=True, forbid_unknown_fields=True):
    """Raises the protection of the pods that it selects."""

    namespace: str
    tier: Literal["soft", "hard"]
    labels: dict[str, str] = {}


class Config(Struct, frozen=True, forbid_unknown_fields=True):
    mode: Literal["observe", "enforce"] = "observe"
    reservation: Literal["kubelet", "tiered"] = "kubelet"
    tiers: tuple[TierRule, ...] = ()
    guard_kubelet_values: bool = False
    relieve_throttling_after_seconds: Seconds = 0

    listen: Address = "127.0.0.1:22570"
    tls: Tls | None = None
    pod_events: bool = False

    loader: Literal["auto", "bcc", "libbpf"] = "auto"
    probes: Literal["auto", "fentry", "kprobe"] = "auto"

    kubeconfig: AbsolutePath | None = None
    in_cluster: bool = False
    node_name: str | None = None
    pods_file: AbsolutePath | None = None
    kubelet_config: AbsolutePath | None = None
    kubelet_version: Version | None = None
    node_memory_bytes: Bytes | None = None

    cgroup_mount: AbsolutePath = "/sys/fs/cgroup"
    state_dir: AbsolutePath = "/var/lib/memqos"
    socket: AbsolutePath = "/run/memqos/control.sock"


def load_config(path: Path | None = None) -> Config:
    """The default file is optional; one that was asked for by name is not."""
    if path is None and not DEFAULT_PATH.exists():
        return Config()
    source = path or DEFAULT_PATH
    # A key with nothing after it is what remains when its value is commented out.
    document = {key: value for key, value in read_mapping(source).items() if value is not None}
    try:
        return msgspec.convert(document, Config)
    except msgspec.ValidationError as error:
        raise _explain(source, document, str(error)) from None


def allowed_values(annotation: Any) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated:
        return str(arguments[1].description)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is tuple:
        return f"a list, each item {allowed_values(arguments[0])}"
    if origin is dict:
        return "a mapping of text to text"
    if origin:
        return allowed_values(arguments[0])
    if issubclass(annotation, Struct):
        return "a mapping with " + ", ".join(annotation.__struct_fields__)
    return "true or false" if annotation is bool else "text"


def _explain(source: Path, document: Mapping[str, Any], error: str) -> MemqosError:
    """Follow the place in msgspec's message down both the document and the types."""
    message, _, place = error.partition(" - at `$")
    annotation: Any = Config
    value: Any = document
    for key, index in re.findall(r"\.(\w+)|\[(\d+)\]", place):
        if key:
            annotation, value = _fields(annotation)[key], value[key]
        else:
            annotation, value = typing.get_args(annotation)[0], value[int(index)]
    name = place.strip(".`").removesuffix("[...]")

    if message.startswith("Object contains unknown field"):
        known = _fields(annotation)
        key = next(key for key in value if key not in known)
        guess = "".join(
            f"Did you mean {each}? " for each in difflib.get_close_matches(key, known, 1)
        )
        return MemqosError(
            f"{source}: unknown key {quoted(key)}{name and f' in {name}'}.",
            f"{guess}The keys are: {', '.join(known)}.",
        )
    if missing := re.match(r"Object missing required field `(\w+)`", message):
        allowed = allowed_values(_fields(annotation)[missing[1]])
        return MemqosError(
            f"{source}: {name} lacks the key {missing[1]}.", f"It must be {allowed}."
        )
    shown = quoted(value) if isinstance(value, str) else quoted(value)[1:-1]
    return MemqosError(
        f"{source}: {name} cannot be {shown}.", f"It must be {allowed_values(annotation)}."
    )


def _fields(annotation: Any) -> dict[str, Any]:
    struct = (typing.get_args(annotation) or (annotation,))[0]
    return typing.get_type_hints(struct, include_extras=True)
