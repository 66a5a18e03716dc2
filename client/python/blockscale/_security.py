"""TLS settings and tokens, from files that may be replaced while the client runs."""

import contextlib
import ipaddress
import os
import re
import ssl
from pathlib import Path

import grpc

from .descriptions import Options
from .errors import InvalidArgumentError

_BOM = b"\xef\xbb\xbf"


def _read(option: str, path: str) -> bytes:
    try:
        return Path(path).read_bytes().removeprefix(_BOM)
    except OSError as error:
        raise InvalidArgumentError(f"{option}: cannot read {path!r}: {error.strerror}") from None


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_ctime_ns, status.st_size


def _checked_token(source: str, text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text.strip()):
        raise InvalidArgumentError(f"{source} must hold one token, of printable ASCII alone")
    return text.strip()


class Token:
    def __init__(self, options: Options) -> None:
        path, text = options.get("token_file"), options.get("token")
        if path is not None and text is not None:
            raise InvalidArgumentError("give token or token_file, not both")
        self._path = None if path is None else os.path.abspath(path)
        self._value = ""
        if self._path is not None:
            self._load(self._path)
        elif text is not None:
            self._value = text and _checked_token("token", text)
        elif text := os.environ.get("BLOCKSCALE_TOKEN", "").strip():
            self._value = _checked_token("BLOCKSCALE_TOKEN", text)

    def _load(self, path: str) -> None:
        stamp = _stamp(path)
        self._value = _checked_token("token_file", _read("token_file", path).decode("latin-1"))
        self._stamp = stamp

    def current(self) -> str:
        """Empty if there is none. While the file is missing or half written, the last one."""
        if self._path is not None and _stamp(self._path) != self._stamp:
            with contextlib.suppress(InvalidArgumentError):
                self._load(self._path)
        return self._value


def is_private(target: str) -> bool:
    """Whether plaintext to this gRPC target stays on the host."""
    scheme, _, rest = target.partition(":")
    if scheme == "unix":
        return True
    return ipaddress.ip_address(rest.rpartition(":")[0].strip("[]")).is_loopback


class Tls:
    def __init__(self, options: Options) -> None:
        paths = {
            "tls_ca": options.get("tls_ca"),
            "tls_key": options.get("tls_key"),
            "tls_cert": options.get("tls_cert"),
        }
        self._paths = {
            name: os.path.abspath(path) for name, path in paths.items() if path is not None
        }
        self.server_name = options.get("tls_server_name")
        self.enabled = bool(options.get("tls") or self._paths or self.server_name)
        if ("tls_key" in self._paths) != ("tls_cert" in self._paths):
            raise InvalidArgumentError("tls_cert and tls_key go together")
        # gRPC would take the roots that it was built with, and not the system's.
        if self.enabled and (roots := ssl.get_default_verify_paths().cafile):
            self._paths.setdefault("tls_ca", roots)

    def stamp(self) -> object:
        """Changes when a file does."""
        return [_stamp(path) for path in self._paths.values()]

    def credentials(self) -> grpc.ChannelCredentials:
        files = {name: _read(name, path) for name, path in self._paths.items()}
        for name, contents in files.items():
            label = "PRIVATE KEY" if name == "tls_key" else "CERTIFICATE"
            if f"{label}-----".encode() not in contents:
                raise InvalidArgumentError(f"{name}: {self._paths[name]!r} holds no PEM {label}")
        return grpc.ssl_channel_credentials(
            files.get("tls_ca"), files.get("tls_key"), files.get("tls_cert")
        )
