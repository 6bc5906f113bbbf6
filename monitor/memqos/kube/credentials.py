"""Where the API server is, and the credential of the moment.

The Kubernetes clients do not fit here. The official one alone outweighs the daemon's memory budget,
and lightkube loads a certificate once and knows no v1 exec plugin.
"""

import base64
import os
import re
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

import msgspec

from memqos.documents import read_bytes
from memqos.errors import MemqosError
from memqos.kube.kubeconfig import Context, Plugin, read_kubeconfig, read_service_account
from memqos.units import printable

EXEC_TIMEOUT = 30.0
NODE_USER = "system:node:"
_EXEC_VERSIONS = ("client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1")
_RENEW_EARLY = 30.0
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.+?)-----END", re.DOTALL)


class Endpoint(msgspec.Struct, frozen=True):
    """What a connection is made from. When this changes, connections must be made again."""

    server: str
    server_name: str | None
    proxy: str | None
    insecure: bool
    authority: bytes
    certificate: bytes
    key: bytes

    def __repr__(self) -> str:
        return f"Endpoint({self.server})"

    def tls_context(self) -> ssl.SSLContext:
        try:
            pems = _PEM_CERTIFICATE.findall(self.authority)
            if self.authority and not pems:
                raise ValueError("the certificate authority is not in PEM form")
            context = ssl.create_default_context(
                cadata=b"".join(map(base64.b64decode, pems)) or None
            )
            # Python 3.13's strict checks refuse older cluster CAs that Go accepts.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            if self.insecure:
                context.check_hostname = False
                context.verify_mode = ssl.CERT_NONE
            if self.certificate:
                with _memory_file(self.certificate + b"\n" + self.key) as path:
                    context.load_cert_chain(path, password="")
        except (OSError, ValueError) as error:
            raise MemqosError(
                f"The certificates for {self.server} cannot be loaded: {error}.",
                "Check the certificate authority, client certificate and key in the kubeconfig.",
            ) from error
        return context

    def node_name(self) -> str | None:
        """The node that the client certificate was issued to."""
        pem = _PEM_CERTIFICATE.search(self.certificate)
        der = base64.b64decode(pem[1]) if pem else b""
        # The ssl module cannot decode a certificate. In DER a string follows its length.
        start = der.find(NODE_USER.encode())
        if start < 1:
            return None
        return der[start + len(NODE_USER) : start + der[start - 1]].decode(errors="replace")


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None

    def is_fresh(self) -> bool:
        expiry = self.expiration_timestamp
        return not expiry or expiry.timestamp() - datetime.now(UTC).timestamp() > _RENEW_EARLY


class _ExecCredential(msgspec.Struct):
    status: _Issued


class Credentials:
    """Reads the files for each request, since requests are rare and any of the files may rotate."""

    def __init__(self, kubeconfig: str | None) -> None:
        self._kubeconfig = kubeconfig
        self._issued: tuple[Plugin, _Issued] | None = None

    def current(self) -> tuple[Endpoint, str]:
        """The endpoint and the bearer token, which may be empty."""
        try:
            return self._current()
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise MemqosError(
                f"{self._kubeconfig} is not a usable kubeconfig: {printable(repr(error))}.",
                "It needs a current-context, and the cluster and user that the context names.",
            ) from error

    def rejected(self) -> None:
        """The server refused the credential, so ask its plugin for another."""
        self._issued = None

    def _current(self) -> tuple[Endpoint, str]:
        context = read_kubeconfig(self._kubeconfig) if self._kubeconfig else read_service_account()
        cluster, user = context.cluster, context.user
        if not cluster.server:
            raise ValueError("the cluster has no server")

        def content(data: str | None, path: str | None) -> bytes:
            if data:
                return base64.b64decode(data)
            return read_bytes(context.resolve(path)) if path else b""

        authority = content(cluster.certificate_authority_data, cluster.certificate_authority)
        certificate = content(user.client_certificate_data, user.client_certificate)
        key = content(user.client_key_data, user.client_key)
        token = content(None, user.token_file).decode() or user.token or ""
        if (plugin := user.plugin) and not token and not certificate:
            if not (self._issued and self._issued[0] == plugin and self._issued[1].is_fresh()):
                self._issued = plugin, _run_plugin(plugin, context, authority)
            issued = self._issued[1]
            token = issued.token
            certificate, key = (
                issued.client_certificate_data.encode(),
                issued.client_key_data.encode(),
            )
        if not re.fullmatch(r"[!-~]*", token.strip()):
            raise ValueError("the token holds characters that no token has")
        endpoint = Endpoint(
            server=cluster.server,
            server_name=cluster.tls_server_name,
            proxy=cluster.proxy_url or None,
            insecure=cluster.insecure_skip_tls_verify,
            authority=authority,
            certificate=certificate,
            key=key,
        )
        return endpoint, token.strip()


def _run_plugin(plugin: Plugin, context: Context, authority: bytes) -> _Issued:
    cluster = context.cluster
    name = f"The credential plugin {printable(plugin.command)} of {context.file}"
    if plugin.api_version not in _EXEC_VERSIONS:
        raise MemqosError(
            f"{name} uses {printable(plugin.api_version)}.", f"Change it to {_EXEC_VERSIONS[0]}."
        )
    about: dict[str, Any] = {
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "proxy-url": cluster.proxy_url,
    }
    about = {key: value for key, value in about.items() if value}
    about["certificate-authority-data"] = authority
    for extension in cluster.extensions or ():
        if extension["name"] == "client.authentication.k8s.io/exec":
            about["config"] = extension["extension"]
    request = {
        "apiVersion": plugin.api_version,
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": about},
    }
    command = str(context.resolve(plugin.command)) if "/" in plugin.command else plugin.command
    remedy = "Run it by hand as root; memqos's sandbox must let it read its files and connect."
    try:
        status = context.file.stat()
        if status.st_uid not in (0, os.geteuid()) or status.st_mode & 0o002:
            raise MemqosError(
                f"{name} was not run, because another user can change that file.",
                "Make root its owner, and let no one else write to it.",
            )
        done = subprocess.run(
            [command, *(plugin.args or ())],
            env={key: value for key, value in os.environ.items() if key != "NOTIFY_SOCKET"}
            | {each.name: each.value for each in plugin.env or ()}
            | {"KUBERNETES_EXEC_INFO": msgspec.json.encode(request).decode()},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=EXEC_TIMEOUT,
            check=True,
        )
        issued = msgspec.json.decode(done.stdout, type=_ExecCredential).status
    except subprocess.CalledProcessError as error:
        said = printable(error.stderr.decode(errors="replace").strip()[-300:])
        raise MemqosError(f"{name} exited with {error.returncode}: {said}.", remedy) from None
    except subprocess.TimeoutExpired:
        raise MemqosError(f"{name} took more than {EXEC_TIMEOUT:g} s.", remedy) from None
    except (OSError, msgspec.DecodeError) as error:
        raise MemqosError(f"{name} gave no credential: {error}.", remedy) from None
    if not issued.token and not issued.client_certificate_data:
        raise MemqosError(f"{name} gave neither a token nor a certificate.", remedy)
    return issued


@contextmanager
def _memory_file(data: bytes) -> Iterator[str]:
    """A path for the ssl module, which loads keys only from files, that never touches a disk."""
    with os.fdopen(os.memfd_create("credential"), "wb") as file:
        file.write(data)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"
