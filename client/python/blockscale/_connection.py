"""One RPC from start to end: its route, its token, its retries and its figures."""

import dataclasses
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import grpc
import numpy as np

from ._security import Tls, Token
from ._servers import Link, Route, Servers
from ._tasks import Item, Result, Scope, current_scope, run_all
from ._wire import SERVICE, Encoded, Reply
from .descriptions import Options, Usage
from .errors import (
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnavailableError,
    error_for,
)

# How long a call keeps trying while no server answers, as during a restart.
_OUTAGE_SECONDS = 3
# gRPC's own codes for a server that stopped or died.
_LOST = ("UNAVAILABLE", "CANCELLED", "INTERNAL", "UNKNOWN")
_MOST_SERVERS = 16
_FOREVER_SECONDS = 1e8
# An RPC costs Python about as much as copying 2 MiB does, so its bands are large. Those in messages
# stay under gRPC's usual limit of 4 MiB.
_BAND = 7 << 19
_SLOT_BAND = 8 << 20
_HEAP_BYTES = 24 << 20
_SUMMED = [
    field.name for field in dataclasses.fields(Usage) if field.name.endswith(("_bytes", "_seconds"))
]


@dataclasses.dataclass(frozen=True)
class _Failure:
    code: str
    message: str
    instance: str
    pushback_ms: str  # Empty unless the server was merely busy.
    token: str

    @property
    def lost(self) -> bool:
        return not self.instance and not self.pushback_ms and self.code in _LOST


class Connection:
    def __init__(self, address: str, options: Options) -> None:
        if unknown := sorted(options.keys() - Options.__optional_keys__):
            known = ", ".join(Options.__annotations__)
            raise TypeError(f"{unknown[0]!r} is not an option; the options are {known}")
        self.address = address
        self.shared_memory = options.get("shared_memory", False)
        self.band_bytes = options.get("band_bytes", _SLOT_BAND if self.shared_memory else _BAND)
        timeout = options.get("timeout", 300)
        self.timeout = _FOREVER_SECONDS if timeout is None else min(timeout, _FOREVER_SECONDS)
        self.bands_in_flight = options.get("bands_in_flight", 4)
        self._retry_when_busy = options.get("retry_when_busy", True)
        connections = options.get("connections", 4)
        if self.band_bytes < 1 or self.bands_in_flight < 1 or connections < 0:
            raise InvalidArgumentError(
                "band_bytes and bands_in_flight must be at least 1, and connections at least 0"
            )
        if not self.timeout > 0:
            raise InvalidArgumentError(f"timeout is {self.timeout}; it must be above 0 seconds")
        # Freeing one large block, untouched, raises glibc's thresholds. It then keeps messages'
        # memory, which it would hand back and fault in again for each band.
        np.empty(_HEAP_BYTES, np.uint8)
        self._token = Token(options)
        self._lock = threading.Lock()
        self._usage = Usage()
        self._closed = False
        self.servers = Servers(address, connections, Tls(options), self._token)
        try:
            self.servers.resolve()
            self.servers.check_health(self.timeout)
        except BaseException as error:
            self.close()
            if isinstance(error, UnavailableError | DeadlineExceededError):
                raise self._no_answer(error.code, str(error)) from None
            raise

    def close(self) -> None:
        self._closed = True
        self.servers.close()

    def _no_answer(self, code: str, message: str) -> Error:
        return error_for(code, f"no answer from a server at {self.address!r}: {message}")

    def _attempt(self, link: Link, method: str, request: bytes, timeout: float) -> bytes | _Failure:
        metadata = [("blockscale-bytes", str(len(request)))]
        if token := self._token.current():
            metadata.append(("authorization", f"Bearer {token}"))
        try:
            stub = link.stub(f"/{SERVICE}/{method}")
            if (scope := current_scope.get()) is None:
                reply: bytes = stub(request, timeout, tuple(metadata))
            else:
                scope.pause(0)
                future = stub.future(request, timeout, tuple(metadata))
                scope.wait_for(future)
                reply = future.result()
        except grpc.RpcError as error:
            trailers: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
            instance = trailers.get("blockscale-instance", "")
            pushback = str(trailers.get("grpc-retry-pushback-ms", ""))
            return _Failure(error.code().name, error.details() or "", instance, pushback, token)
        except ValueError:
            if not self._closed:
                raise
            raise UnavailableError("the client is closed") from None
        return reply

    def call(self, method: str, request: Encoded, route: Route, timeout: float = 0) -> Reply:
        message = b"".join(request.chunks)
        deadline = time.monotonic() + (timeout or self.timeout)
        lost_since = None
        lost_at: set[str] = set()
        longest_wait = 0.002
        while True:
            link = self.servers.choose(route)
            lost, instance = False, ""
            try:
                outcome = self._attempt(link, method, message, deadline - time.monotonic())
                if isinstance(outcome, bytes):
                    reply = Reply(f"{method}Response", memoryview(outcome))
                    instance = reply.header.figures.instance
                    self._record(reply.header.figures)
                    return reply
                lost, instance = outcome.lost, outcome.instance
            finally:
                self.servers.finished(link, lost=lost, instance=instance)

            if lost:
                lost_since = lost_since or time.monotonic()
                lost_at.add(link.target)
                waited = time.monotonic() > lost_since + _OUTAGE_SECONDS
                # A pinned call may have run, and it may have read its own output.
                again = not route.instance and not (waited and self.servers.working(lost_at) == 0)
            else:
                self._count(rpcs=1)
                again = self._may_pass_next_time(outcome, route)
                # Another server may have room sooner than this one says.
                if outcome.pushback_ms.isdecimal() and self.servers.working() == 1:
                    longest_wait = max(longest_wait, int(outcome.pushback_ms) / 1000)
            longest_wait = min(2 * longest_wait, 0.2 if lost else 1)
            wait = random.SystemRandom().uniform(0.001, longest_wait)
            if not again or time.monotonic() + 2 * wait >= deadline:
                raise self._error_of(outcome)
            (current_scope.get() or Scope()).pause(wait)
            self._count(retries=1)

    def _may_pass_next_time(self, refusal: _Failure, route: Route) -> bool:
        misrouted = route.instance and refusal.instance not in ("", route.instance)
        return bool(
            (misrouted and self.servers.may_reach(route.instance))
            or (refusal.pushback_ms and self._retry_when_busy)
            or (refusal.code == "UNAUTHENTICATED" and self._token.current() != refusal.token)
        )

    def _error_of(self, failure: _Failure) -> Error:
        if failure.lost:
            return self._no_answer("UNAVAILABLE", failure.message)
        if failure.code == "DEADLINE_EXCEEDED":
            return self._no_answer(failure.code, failure.message)
        return error_for(failure.code, failure.message)

    def surviving_restarts(self, work: Callable[[], Result]) -> Result:
        """For work that makes every resident tensor that it uses, and so can begin again."""
        for _ in range(3):
            try:
                return work()
            except (UnavailableError, FailedPreconditionError, NotFoundError) as error:
                try:
                    self.servers.check_health(self.timeout)
                except Error:
                    raise error from None
                self._count(retries=1)
        return work()

    def run_all(self, task: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        servers = min(max(self.servers.working(), 1), _MOST_SERVERS)
        return run_all(task, items, servers * self.bands_in_flight)

    def _count(self, *, rpcs: int = 0, retries: int = 0) -> None:
        with self._lock:
            self._usage.rpcs += rpcs
            self._usage.retries += retries

    def _record(self, figures: Any) -> None:
        with self._lock:
            self._usage.rpcs += 1
            for name in _SUMMED:
                setattr(self._usage, name, getattr(self._usage, name) + getattr(figures, name))
            if figures.kernel != "none":
                self._usage.last_kernel = figures.kernel

    def usage(self) -> Usage:
        with self._lock:
            return dataclasses.replace(self._usage)
