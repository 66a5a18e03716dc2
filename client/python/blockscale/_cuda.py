"""CUDA IPC: the server's kernels read and write PyTorch's GPU tensors where they are.

The handle comes from the driver. PyTorch's own export, `_share_cuda_`, is private, and each use
adds an event and a counter that last as long as the tensor.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from . import _arrays
from ._memory import Memory, arrays_in
from ._operands import SLICE_ALIGNMENT, GpuBytes
from ._regions import Attachment, instance_of
from ._session import Session
from ._tasks import Result
from .errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)
from .tensors import Resident

_IPC_HANDLE_BYTES = 64
_REFUSALS = (
    FailedPreconditionError,
    InvalidArgumentError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnimplementedError,
)


class _NotShareable(Exception):
    """Raised before the operation has been sent."""


@functools.cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _export(address: int) -> tuple[bytes, int]:
    """The handle of the allocation that holds an address, and the offset in it.

    PyTorch's allocator cuts many tensors from one. Its expandable segments have no such handle.
    """
    base, size = ctypes.c_uint64(), ctypes.c_size_t()
    handle = ctypes.create_string_buffer(_IPC_HANDLE_BYTES)
    if _driver().cuMemGetAddressRange_v2(
        ctypes.byref(base), ctypes.byref(size), ctypes.c_uint64(address)
    ) or _driver().cuIpcGetMemHandle(handle, base):
        raise _NotShareable
    return handle.raw, address - base.value


def _on_nvidia_gpu(array: Any) -> bool:
    return _arrays.is_tensor(array) and array.is_cuda and not _arrays.loaded_torch().version.hip


class GpuMemory(Memory):
    """Attaches each tensor for one call, since PyTorch may free its allocation afterwards."""

    def __init__(self, session: Session, instance: str) -> None:
        super().__init__(session)
        self._instance = instance
        self._event: Any = None
        self._attached: list[tuple[Attachment, Any]] = []
        self._copies: list[tuple[Any, Any]] = []

    def _attach(self, tensor: Any) -> GpuBytes:
        if not _on_nvidia_gpu(tensor):
            raise _NotShareable
        cuda = _arrays.loaded_torch().cuda
        with cuda.device(tensor.device):
            # The server waits for what is queued now: the work that makes an input, and that which
            # last used an output's memory. Recording also makes the context this thread's.
            self._event = self._event or cuda.Event(interprocess=True)
            self._event.record(cuda.current_stream())
            event = self._event.ipc_handle()
            handle, offset = _export(tensor.data_ptr())
        memory = {
            "handle": handle.hex(),
            "offset": offset,
            "length": tensor.nbytes,
            "event": event.hex(),
        }
        try:
            attachment = Attachment(self._session, None, memory)
        except _REFUSALS:
            raise _NotShareable from None
        self._attached.append((attachment, tensor))
        if self._instance not in ("", attachment.instance):
            raise _NotShareable
        return GpuBytes(attachment, 0, tensor.nbytes)

    @staticmethod
    def _is_packed(tensor: Any) -> bool:
        return bool(tensor.is_contiguous()) and tensor.data_ptr() % SLICE_ALIGNMENT == 0

    def _readable(self, array: Any, *, matrix: bool) -> GpuBytes:
        tensor = _arrays.integer_tensor(array)
        if not self._is_packed(tensor):
            tensor = tensor.new_empty(tensor.shape).copy_(tensor)
        return self._attach(tensor)

    def _writable(self, array: Any, *, matrix: bool, fresh: bool) -> GpuBytes:
        if not _arrays.is_tensor(array):
            raise _NotShareable
        tensor = _arrays.integer_tensor(array)
        start = tensor.data_ptr()
        overlaps = any(
            other.data_ptr() < start + tensor.nbytes and start < other.data_ptr() + other.nbytes
            for _, other in self._attached
        )
        if overlaps or not self._is_packed(tensor):
            self._copies.append((tensor, tensor := tensor.new_empty(tensor.shape)))
        return self._attach(tensor)

    def finish(self) -> None:
        for target, staged in self._copies:
            target.copy_(staged)

    def detach(self) -> None:
        while self._attached:
            attachment, _tensor = self._attached.pop()
            attachment.end()


def with_memory(
    session: Session, values: Sequence[Any], work: Callable[[Memory], Result]
) -> Result:
    """Runs `work` on `values` where they lie if all are on one GPU, or else through the host."""
    arrays = [array for value in values for array in arrays_in(value)]
    if (
        session.server.gpu_ipc
        and all(map(_on_nvidia_gpu, arrays))
        and len({array.device for array in arrays}) == 1
        # Less is copied sooner than it is attached.
        and sum(array.nbytes for array in arrays) > session.band_bytes
    ):
        handles = (value.handle for value in values if isinstance(value, Resident))
        gpu = GpuMemory(session, instance_of(next(handles, "")))
        try:
            result = work(gpu)
            gpu.finish()
            return result
        except _NotShareable:
            pass
        finally:
            gpu.detach()
    memory = Memory(session)
    result = work(memory)
    memory.finish()
    return result
