"""Where the API server is, and the credential of the moment.

lightkube reads the kubeconfig. Its own authentication is not used: it loads a certificate once,
and knows neither v1 exec plugins nor those that give a certificate.
"""

import base64
import os
import re
import ssl
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec
from lightkube import ConfigError, KubeConfig, SingleConfig
from lightkube.config.models import User, UserExec

from memqos.documents import read_bytes, read_mapping
from memqos.errors import MemqosError
from memqos.units import printable

SERVICE_ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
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
        self._issued: tuple[UserExec, _Issued] | None = None

    def current(self) -> tuple[Endpoint, str]:
        """The endpoint and the bearer token, which may be empty."""
        try:
            return self._current()
        except (ConfigError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise MemqosError(
                f"{self._kubeconfig} is not a usable kubeconfig: {printable(repr(error))}.",
                "It needs a current-context, and the cluster and user that the context names.",
            ) from error

    def rejected(self) -> None:
        """The server refused the credential, so ask its plugin for another."""
        self._issued = None

    def _current(self) -> tuple[Endpoint, str]:
        config, cluster = self._read_config()
        user = config.user or User()

        def content(data: str | None, path: str | None) -> bytes:
            if data:
                return base64.b64decode(data)
            return read_bytes(Path(config.abs_file(path))) if path else b""

        authority = content(config.cluster.certificate_auth_data, config.cluster.certificate_auth)
        certificate = content(user.client_cert_data, user.client_cert)
        key = content(user.client_key_data, user.client_key)
        token = content(None, user.token_file).decode() or user.token or ""
        if user.exec and not token and not certificate:
            if not (self._issued and self._issued[0] == user.exec and self._issued[1].is_fresh()):
                self._issued = user.exec, _run_plugin(user.exec, config, cluster, authority)
            issued = self._issued[1]
            token = issued.token
            certificate, key = (
                issued.client_certificate_data.encode(),
                issued.client_key_data.encode(),
            )
        if not re.fullmatch(r"[!-~]*", token.strip()):
            raise ValueError("the token holds characters that no token has")
        endpoint = Endpoint(
            server=config.cluster.server,
            server_name=cluster.get("tls-server-name"),
            proxy=cluster.get("proxy-url") or None,
            insecure=config.cluster.insecure,
            authority=authority,
            certificate=certificate,
            key=key,
        )
        return endpoint, token.strip()

    def _read_config(self) -> tuple[SingleConfig, dict[str, Any]]:
        """The current context, and its cluster as written, with the keys that lightkube drops."""
        cluster: dict[str, Any] = {}
        if self._kubeconfig is None:
            try:
                config = KubeConfig.from_service_account(SERVICE_ACCOUNT).get()
            except (ConfigError, KeyError, OSError) as error:
                raise MemqosError(
                    "There is no kubeconfig, and no service account is mounted.",
                    "Name a kubeconfig or a file of pods, or run memqos in a pod.",
                ) from error
        else:
            document = read_mapping(self._kubeconfig)
            document["users"] = document.get("users") or []
            config = KubeConfig.from_dict(document, Path(self._kubeconfig).absolute()).get()
            clusters = {each["name"]: each["cluster"] for each in document["clusters"]}
            cluster = clusters[config.context.cluster] if config else {}
            if not cluster.get("server"):
                raise ValueError("the cluster has no server")
        assert config is not None  # get() raises unless it is given a default.
        return config, cluster


def _run_plugin(
    plugin: UserExec, config: SingleConfig, cluster: dict[str, Any], authority: bytes
) -> _Issued:
    assert config.fname is not None  # A service account has no plugin.
    name = f"The credential plugin {printable(plugin.command)} of {config.fname}"
    if plugin.apiVersion not in _EXEC_VERSIONS:
        raise MemqosError(
            f"{name} uses {printable(plugin.apiVersion)}.", f"Change it to {_EXEC_VERSIONS[0]}."
        )
    about: dict[str, Any] = {
        key: cluster[key] for key in ("server", "tls-server-name", "proxy-url") if key in cluster
    }
    about["certificate-authority-data"] = authority
    for extension in cluster.get("extensions") or ():
        if extension["name"] == "client.authentication.k8s.io/exec":
            about["config"] = extension["extension"]
    request = {
        "apiVersion": plugin.apiVersion,
        "kind": "ExecCredential",
        "spec": {"interactive": False, "cluster": about},
    }
    command = config.abs_file(plugin.command) if "/" in plugin.command else plugin.command
    remedy = "Run it by hand as root; memqos's sandbox must let it read its files and connect."
    try:
        status = config.fname.stat()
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
