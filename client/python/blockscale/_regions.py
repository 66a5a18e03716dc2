"""Memory that the server reaches directly. The API's AttachRequest has the protocol."""

import contextlib
import ctypes
import fcntl
import mmap
import os
import select
import socket
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from ._servers import Route
from ._wire import encode
from .errors import FailedPreconditionError, UnavailableError

if TYPE_CHECKING:
    from ._session import Session

_PATIENCE_SECONDS = 10

# Pythons that are built for old systems, as conda's are, have neither these nor os.memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_SEAL_SHRINK = 1033, 2
_LIBC = ctypes.CDLL(None, use_errno=True)

# A forked child would otherwise keep its parent's regions alive on the server.
_sockets = weakref.WeakSet[socket.socket]()


def _close_inherited() -> None:
    for inherited in _sockets:
        inherited.close()


os.register_at_fork(after_in_child=_close_inherited)


def instance_of(name: str) -> str:
    """The server process that made a handle or region."""
    return name[: name.rfind("/") + 1]


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


class Attachment:
    """The server keeps the region for as long as this lasts."""

    def __init__(self, session: "Session", memfd: int | None, gpu_memory: Any = None) -> None:
        server = session.info()
        if not server.region_socket:
            raise FailedPreconditionError("the server takes no shared memory")
        self.kernels_reach = gpu_memory is not None or server.device in ("cpu", "reference")
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._close = weakref.finalize(self, self._socket.close)
        _sockets.add(self._socket)
        try:
            self.name = self._offer(server.region_socket, memfd)
            request = encode("AttachRequest", region=self.name, gpu_memory=gpu_memory)
            session.call("Attach", request, Route(server.instance))
        except BaseException:
            self._close()
            raise
        self.instance = server.instance

    def _offer(self, path: str, memfd: int | None) -> str:
        self._socket.settimeout(_PATIENCE_SECONDS)
        try:
            self._socket.connect("\0" + path[1:] if path.startswith("@") else path)
        except OSError as error:
            raise FailedPreconditionError(
                "cannot share memory with a server that is not on this host and in its network "
                f"namespace, at {path!r}: {error}"
            ) from None
        with contextlib.suppress(OSError):
            if memfd is None:
                self._socket.send(b"\0")
            else:
                socket.send_fds(self._socket, [b"\0"], [memfd])
            if name := self._socket.recv(512):
                return name.decode()
        raise UnavailableError("the server did not take the shared memory")

    def has_ended(self, wait_seconds: float = 0) -> bool:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        return bool(poll.poll(1000 * wait_seconds))

    def end(self) -> None:
        """Waits until the server has let go of the memory, which it shows by closing its end."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
            self.has_ended(_PATIENCE_SECONDS)
        self._close()


class HostRegion(mmap.mmap):
    """Arrays over it keep it mapped and attached."""

    attachment: Attachment
    address: int

    @classmethod
    def create(cls, session: "Session", size: int) -> "HostRegion":
        size = max(size, 1)
        memfd = _LIBC.memfd_create(b"blockscale", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
        if memfd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        try:
            if size > os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE:
                raise MemoryError(f"{size} shared bytes are more than this host has")
            os.posix_fallocate(memfd, 0, size)
            fcntl.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_SHRINK)
            region = cls(memfd, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE)
            region.attachment = Attachment(session, memfd)
        finally:
            os.close(memfd)
        region.address = address_of(region.bytes())
        return region

    def bytes(self) -> NDArray[np.uint8]:
        return np.frombuffer(self, np.uint8)


class Regions:
    """The regions that hold a client's arrays, and the slots that other bands pass through."""

    def __init__(self, session: "Session") -> None:
        self._session = session
        self._lock = threading.Lock()
        self._allocated: list[tuple[int, int, weakref.ref[HostRegion]]] = []
        self._idle_slots: list[HostRegion] = []
        self._slots = weakref.WeakSet[HostRegion]()
        self._slots_coming = 0

    def allocate(self, size: int) -> NDArray[np.uint8]:
        region = HostRegion.create(self._session, size)
        with self._lock:
            living = [entry for entry in self._allocated if entry[2]() is not None]
            self._allocated = [*living, (region.address, len(region), weakref.ref(region))]
        return region.bytes()[:size]

    def holding(self, view: NDArray[Any], instance: str) -> HostRegion | None:
        """If the server, or that of `instance`, can take the view by its address."""
        if not self._allocated or not view.flags.c_contiguous or not view.dtype.isnative:
            return None
        address = address_of(view)
        for start, size, reference in self._allocated:
            if start <= address <= start + size - view.nbytes and (region := reference()):
                reached = instance in ("", region.attachment.instance)
                return region if reached and not region.attachment.has_ended() else None
        return None

    def _free_slot(self, size: int) -> HostRegion | None:
        with self._lock:
            while self._idle_slots:
                if not self._idle_slots[-1].attachment.has_ended():
                    return self._idle_slots.pop()
                self._idle_slots.pop()
            if len(self._slots) + self._slots_coming >= 2 * self._session.bands_in_flight:
                return None
            self._slots_coming += 1
        try:
            slot = HostRegion.create(self._session, size)
            self._slots.add(slot)
            return slot
        finally:
            with self._lock:
                self._slots_coming -= 1

    def take_slot(self, size: int, instance: str) -> HostRegion | None:
        """None if all are in use, or with another server than `instance`."""
        slot = self._free_slot(size)
        if slot is None or instance in ("", slot.attachment.instance):
            return slot
        self.return_slot(slot)
        return None

    def return_slot(self, slot: HostRegion) -> None:
        """REQUIRES: the server has answered the last call that used it."""
        with self._lock:
            self._idle_slots.append(slot)

    def drop_slots(self) -> None:
        with self._lock:
            self._idle_slots.clear()
