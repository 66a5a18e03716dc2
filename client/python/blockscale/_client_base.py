"""A client's life: connecting, closing, and connecting afresh in a forked child."""

import os
import threading
import weakref
from typing import TYPE_CHECKING

from ._private_server import PrivateServer
from ._session import Session
from .descriptions import Options
from .errors import UnavailableError

if TYPE_CHECKING:
    from typing import Self

_clients = weakref.WeakSet["ClientBase"]()
# A child must neither use nor close its parent's connections and slots.
_inherited: list[Session] = []


def _forget_sessions() -> None:
    for client in _clients:
        client._lock = threading.Lock()
        if client._current is not None:
            _inherited.append(client._current)
        client._current = None


os.register_at_fork(after_in_child=_forget_sessions)


def _end(owner: int, session: Session) -> None:
    if os.getpid() == owner:
        session.close()
        session.regions.drop_slots()


class ClientBase:
    def __init__(self, address: str, options: Options) -> None:
        self.address = address
        self._options = options
        self._lock = threading.Lock()
        self._current: Session | None = None
        self._server: PrivateServer | None = None
        self._closed = False
        _clients.add(self)
        self._connect()

    def _connect(self) -> Session:
        with self._lock:
            if self._closed:
                raise UnavailableError("the client is closed")
            if self._current is None:
                self._current = Session(self.address, self._options)
                self._end = weakref.finalize(self, _end, os.getpid(), self._current)
            return self._current

    def close(self) -> None:
        """Ends running calls, and a private server. Arrays in shared memory stay usable."""
        with self._lock:
            self._closed = True
            self._current = None
        self._end()
        if self._server is not None:
            self._server.stop()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("a client cannot be pickled; give the other process its `address`")
