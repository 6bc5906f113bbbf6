"""The current context of a kubeconfig, or what stands in for it in a pod."""

import os
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from memqos.documents import read_mapping
from memqos.errors import MemqosError

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"

_Part = TypeVar("_Part")


class Cluster(Struct, rename="kebab"):
    server: str
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool = False
    tls_server_name: str | None = None
    proxy_url: str | None = None
    extensions: list[dict[str, Any]] | None = None


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    api_version: str
    command: str
    args: list[str] | None = None
    env: list[Variable] | None = None


class User(Struct, rename="kebab"):
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    plugin: Plugin | None = field(default=None, name="exec")


class Context(Struct):
    cluster: Cluster
    user: User
    file: Path  # Relative paths start from its folder.

    def resolve(self, path: str) -> Path:
        return self.file.parent / path


def read_kubeconfig(path: str) -> Context:
    document = read_mapping(path)

    def named(kind: str, name: object, part: type[_Part]) -> _Part:
        entries = {each["name"]: each.get(kind) for each in document.get(f"{kind}s") or ()}
        return msgspec.convert(entries[name] or {}, part)

    context = named("context", document["current-context"], dict[str, Any])
    user = named("user", context["user"], User) if context.get("user") else User()
    return Context(named("cluster", context["cluster"], Cluster), user, Path(path).absolute())


def read_service_account() -> Context:
    token = Path(SERVICE_ACCOUNT, "token")
    host, port = (os.environ.get(f"KUBERNETES_SERVICE_{name}") for name in ("HOST", "PORT"))
    if not (host and port and os.access(token, os.F_OK)):
        raise MemqosError(
            "There is no kubeconfig, and no service account is mounted.",
            "Name a kubeconfig or a file of pods, or run memqos in a pod.",
        )
    address = f"[{host}]" if ":" in host else host
    return Context(Cluster(f"https://{address}:{port}", "ca.crt"), User(token_file="token"), token)
