"""The servers behind an address, and the choice of a connection for each RPC."""

import contextlib
import dataclasses
import math
import random
import socket
import threading
import time
from collections.abc import Container
from typing import Any

import grpc

from ._security import Tls, Token, is_private
from ._wire import SERVICE
from .errors import InvalidArgumentError, UnavailableError, error_for

# Each of grpc.health.v1's messages has one field: the service's name, and SERVING.
_HEALTH = "/grpc.health.v1.Health/Check"
_HEALTH_QUESTION = bytes([0x0A, len(SERVICE)]) + SERVICE.encode()
_SERVING = b"\x08\x01"

_CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    ("grpc.max_receive_message_length", -1),
    # Tensors go to the address given, whatever proxy the environment names for the web.
    ("grpc.enable_http_proxy", 0),
    # Behind a balancer, a new connection might not reach the process that has our handles.
    ("grpc.client_idle_timeout_ms", 2**31 - 1),
    ("grpc.use_local_subchannel_pool", 1),
    # Retries are ours, and go to other servers.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # The time allowed to connect.
]
_TCP_OPTIONS = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]


@dataclasses.dataclass
class Route:
    instance: str = ""  # The server process that the call must reach.
    home: bool = False  # Otherwise, whether it makes something that later calls will name.
    small: bool = True


@dataclasses.dataclass(eq=False)
class Link:
    """One connection."""

    target: str
    name: str
    channel: grpc.Channel
    tls_stamp: object
    takes_small: bool
    takes_large: bool
    instance: str = ""
    in_flight: int = 0
    failed: bool = False
    probe: Any = None
    stubs: dict[str, Any] = dataclasses.field(default_factory=dict)

    def stub(self, path: str) -> Any:
        """Takes and gives raw bytes."""
        if path not in self.stubs:
            self.stubs[path] = self.channel.unary_unary(path)
        return self.stubs[path]


def _names_in(address: str) -> list[str]:
    names: list[str] = []
    for piece in address.split(","):
        name = piece.strip().removeprefix("dns:///")
        host, _, port = name.rpartition(":")
        has_port = host and "/" not in host and port.isdecimal() and 0 < int(port) < 65536
        if has_port or name.startswith("unix:"):
            names.append(name)
        elif names and names[-1].startswith("unix:"):
            names[-1] += f",{piece}"  # A path may hold a comma.
        else:
            raise InvalidArgumentError(
                f"a server's address is HOST:PORT or unix:PATH, not {name!r}"
            )
    return names


def _host_of(name: str) -> str:
    return "localhost" if name.startswith("unix:") else name.rpartition(":")[0].strip("[]")


def _targets_of(name: str) -> list[str]:
    """gRPC's targets for each address of a name, in random order so that clients' homes differ."""
    if name.startswith("unix:"):
        return [name]
    port = name.rpartition(":")[2]
    targets = [
        f"ipv6:[{address[0]}]:{port}" if family == socket.AF_INET6 else f"ipv4:{address[0]}:{port}"
        for family, *_, address in socket.getaddrinfo(_host_of(name), None, type=socket.SOCK_STREAM)
    ]
    # The program may have seeded the module's own generator, and may count on its sequence.
    random.SystemRandom().shuffle(targets)
    return targets


class Servers:
    def __init__(self, address: str, connections: int, tls: Tls, token: Token) -> None:
        self._names = _names_in(address)
        self._connections = connections
        self._tls = tls
        self._token = token
        self._lock = threading.Lock()
        self._links: list[Link] = []
        self._retired: list[Link] = []
        self._home: Link | None = None
        self._turn = 0
        self._resolved = -math.inf

    def close(self) -> None:
        with self._lock:
            links, self._links, self._retired, self._names = self._links + self._retired, [], [], []
        for link in links:
            link.channel.close()

    def _open(self, target: str, name: str) -> grpc.Channel:
        options = _CHANNEL_OPTIONS.copy()
        if not target.startswith("unix:"):
            options += _TCP_OPTIONS
        if self._tls.enabled:
            server_name = self._tls.server_name or _host_of(name)
            options.append(("grpc.ssl_target_name_override", server_name))
            return grpc.secure_channel(target, self._tls.credentials(), options)
        if not is_private(target) and self._token.current():
            raise InvalidArgumentError(
                f"a token is not sent to {name!r} in plaintext; pass tls=True or tls_ca"
            )
        authority = "localhost" if name.startswith("unix:") else name
        return grpc.insecure_channel(target, [*options, ("grpc.default_authority", authority)])

    def resolve(self) -> None:
        found: dict[str, str] = {}
        failure = ""
        for name in self._names:
            try:
                found |= dict.fromkeys(_targets_of(name), name)
            except (OSError, UnicodeError) as error:
                failure = str(error)
        if not found:
            raise UnavailableError(f"cannot look up its name: {failure}")
        stamp = self._tls.stamp()
        with self._lock:
            self._resolved = time.monotonic()
            # A server that has left its name may still hold our tensors, so it stays while it
            # works. A failed one may have refused a certificate that has been replaced since.
            failed = [link for link in self._links if link.failed]
            gone = {
                link.target
                for link in failed
                if link.target not in found or link.tls_stamp != stamp
            }
            links = [link for link in self._links if link.target not in gone]
            known = {link.target for link in links}
            for target, name in found.items() if self._names else ():
                for i in range(0 if target in known else self._connections + 1):
                    large = i > 0 or self._connections == 0
                    links.append(Link(target, name, self._open(target, name), stamp, i == 0, large))
            self._retired += [link for link in self._links if link.target in gone]
            self._links = links
            idle = [link for link in self._retired if link.in_flight == 0]
            self._retired = [link for link in self._retired if link.in_flight != 0]
        for link in idle:
            link.channel.close()

    def check_health(self, timeout: float) -> None:
        """Raises unless some server is serving."""
        code, message = "UNAVAILABLE", "the client is closed"
        for link in [link for link in self._links if link.takes_small]:
            try:
                if link.stub(_HEALTH)(_HEALTH_QUESTION, timeout) == _SERVING:
                    return
                code, message = "UNAVAILABLE", "it is shutting down"
            except grpc.RpcError as error:
                code, message = error.code().name, error.details() or ""
                if code in ("UNIMPLEMENTED", "NOT_FOUND"):
                    code, message = "UNAVAILABLE", "what listens there is not a blockscale server"
            with self._lock:
                self._mark(link.target, failed=True)
        raise error_for(code, message)

    def _mark(self, target: str, *, failed: bool) -> None:
        for link in self._links:
            if link.target == target:
                link.failed, link.instance = failed, ""

    def _probe(self, link: Link) -> None:
        """A call to a host that has vanished would wait, so failed ones are tried on the side."""
        if link.probe is not None:
            if not link.probe.done():
                return
            probe, link.probe = link.probe, None
            if probe.code() == grpc.StatusCode.OK and probe.result() == _SERVING:
                self._mark(link.target, failed=False)
                return
        link.probe = link.stub(_HEALTH).future(_HEALTH_QUESTION, timeout=10, wait_for_ready=True)

    def _is_stale(self) -> bool:
        with self._lock:
            age = time.monotonic() - self._resolved
            stale = age > 10 or (age > 1 and any(link.failed for link in self._links))
            if stale:
                self._resolved = time.monotonic()
            return stale

    def choose(self, route: Route) -> Link:
        """The caller reports back with `finished`."""
        if self._is_stale():
            # The connections that we have may still serve.
            with contextlib.suppress(UnavailableError, InvalidArgumentError):
                self.resolve()
        with self._lock:
            if not self._links:
                raise UnavailableError("the client is closed")
            for link in self._links:
                if link.failed and link.takes_small:
                    self._probe(link)
            chosen = self._at_home() if route.home and not route.instance else self._cheapest(route)
            chosen.in_flight += 1
            return chosen

    def _at_home(self) -> Link:
        if self._home is None or self._home.failed:
            self._home = min(self._links, key=lambda link: (link.failed, not link.takes_large))
        return self._home

    def _cheapest(self, route: Route) -> Link:
        wanted = route.instance
        known = next((link.target for link in self._links if link.instance == wanted), None)

        def cost(link: Link) -> tuple[int, ...]:
            return (
                bool(wanted and link.instance and link.instance != wanted),
                link.failed,
                bool(wanted and known and not link.instance and link.target != known),
                not (link.takes_small if route.small else link.takes_large),
                link.in_flight,
            )

        # Ties go to the link after the last one chosen.
        first = self._turn + 1
        chosen = min(self._links[first:] + self._links[:first], key=cost)
        self._turn = self._links.index(chosen)
        return chosen

    def finished(self, link: Link, *, lost: bool, instance: str) -> None:
        with self._lock:
            link.in_flight -= 1
            if lost or (instance and link.instance and instance != link.instance):
                self._mark(link.target, failed=lost)
            if instance:
                link.instance, link.failed = instance, False

    def may_reach(self, instance: str) -> bool:
        return any(not link.failed and link.instance in ("", instance) for link in self._links)

    def working(self, besides: Container[str] = ()) -> int:
        links = (link for link in self._links if link.target not in besides)
        return sum(link.takes_small and not link.failed for link in links)
