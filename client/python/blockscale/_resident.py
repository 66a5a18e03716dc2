"""Resident tensors, which travel in ranges of bytes."""

import contextlib
from collections.abc import Iterator
from typing import Any

from ._operands import GpuBytes, Operand, View, band_limit, copied_bytes, pinned_instance
from ._regions import instance_of
from ._servers import Route
from ._session import Session
from ._tasks import within
from ._transfer import Request, Transfer, encode_tensor
from ._wire import Encoded, Reply, encode, enum_names, enum_number
from .errors import AbortedError, Error
from .recipe import read_recipe
from .tensors import DTypeName

# The server would count a longer slice against its budget for calls.
_LONGEST_SLICE = 16 << 20
_CLEAN_UP_SECONDS = 2

Range = tuple[str, int, View]


def _split(view: View, longest: int) -> Iterator[View]:
    """Pieces whose packed bytes follow each other."""
    if isinstance(view, GpuBytes):
        for start in range(0, view.nbytes, longest):
            length = min(longest, view.nbytes - start)
            yield GpuBytes(view.attachment, view.offset + start, length)
        return
    matrix = view.reshape(1, -1) if view.flags.c_contiguous else view
    count = max(longest // view.itemsize, 1)
    rows = max(count // matrix.shape[1], 1)
    for row in range(0, matrix.shape[0], rows):
        for column in range(0, matrix.shape[1], count):
            yield matrix[row : row + rows, column : column + count]


def _ranges_of(session: Session, operand: Operand, instance: str) -> tuple[list[Range], int]:
    longest = int(min(band_limit(session, [operand], instance=instance), _LONGEST_SLICE))
    ranges = []
    for part, view in operand.parts.items():
        offset = 0
        for piece in _split(view, longest):
            ranges.append((part, offset, piece))
            offset += piece.nbytes
    return ranges, longest


def _send_range(transfer: Transfer, part: str, offset: int, view: View) -> Encoded:
    sent = transfer.send_bytes(view)
    where = {"data" if isinstance(sent, Encoded) else "slice": sent}
    return encode("UploadRequest.Range", part=enum_number("Part", part), offset=offset, **where)


def release(session: Session, handle: str, timeout: float = 0) -> None:
    request = encode("ReleaseRequest", handle=handle)
    session.call("Release", request, Route(instance_of(handle)), timeout)


def discard(session: Session, handle: str) -> None:
    """Works in a cancelled call too. If it fails, the tensor expires."""
    with within(None), contextlib.suppress(Error):
        release(session, handle, _CLEAN_UP_SECONDS)


def upload(session: Session, operand: Operand, instance: str = "") -> Operand:
    ranges, longest = _ranges_of(session, operand, instance)
    at_once = operand.nbytes <= longest
    with Transfer(session, instance, home=True) as transfer:
        handle = transfer.call(
            "Upload",
            **{"quantized" if operand.recipe else "tensor": encode_tensor(operand)},
            ranges=[_send_range(transfer, *each) for each in ranges if at_once],
            seal=at_once,
        ).header.handle

    def send(each: Range | None) -> None:
        with Transfer(session, instance_of(handle)) as transfer:
            sent = [_send_range(transfer, *each)] if each else []
            transfer.call("Upload", handle=handle, ranges=sent, seal=each is None)

    if not at_once:
        try:
            session.run_all(send, ranges)
            send(None)
        except BaseException:
            discard(session, handle)
            raise
    return Operand(operand.shape, operand.dtype, operand.recipe, handle=handle)


def _read_tensor(tensor: Reply, handle: str, dtype: DTypeName) -> Operand:
    """`dtype` is for a quantized tensor, whose source type the server does not keep."""
    message = tensor.header
    if hasattr(message, "recipe"):
        return Operand(tuple(message.shape), dtype, read_recipe(message.recipe), handle=handle)
    name: Any = enum_names("DType")[message.dtype]
    return Operand(tuple(message.shape), name, handle=handle)


def look_up(session: Session, handle: str, dtype: DTypeName = "bf16") -> Operand:
    reply = session.call(
        "Download", encode("DownloadRequest", handle=handle), Route(instance_of(handle))
    )
    tensor = reply["quantized" if "quantized" in reply.children else "tensor"]
    return _read_tensor(tensor, handle, dtype)


def download(session: Session, handle: str, target: Operand) -> None:
    """REQUIRES: the target's parts are contiguous."""
    instance = instance_of(handle)

    def fetch(each: Range) -> int:
        part, offset, view = each
        with Transfer(session, instance) as transfer:
            landing = transfer.expect(Operand((), target.dtype, None, {"data": view}))
            reply = transfer.call(
                "Download",
                handle=handle,
                part=enum_number("Part", part),
                offset=offset,
                length=view.nbytes,
                output_slice=next(iter(landing.slices), None),
            )
            landing.store(reply)
        return int(reply.header.generation)

    ranges, _ = _ranges_of(session, target, instance)
    if len(set(session.run_all(fetch, ranges))) > 1:
        raise AbortedError("the tensor was replaced while it was being downloaded")


class Temporaries:
    """Tensors that are resident within a context, all with one server process."""

    def __init__(self, session: Session, operands: list[Operand]) -> None:
        self._session = session
        self._handles: list[str] = []
        self.instance = pinned_instance(operands)

    def __enter__(self) -> "Temporaries":
        return self

    def __exit__(self, *exception: object) -> None:
        for handle in self._handles:
            discard(self._session, handle)

    def adopt(self, resident: Operand) -> Operand:
        self._handles.append(resident.handle)
        self.instance = self.instance or instance_of(resident.handle)
        return resident

    def upload(self, operand: Operand) -> Operand:
        if operand.handle:
            return operand
        return self.adopt(upload(self._session, operand, self.instance))

    def fit(self, operands: dict[str, Operand], limit: float) -> dict[str, Operand]:
        """Uploads the largest, until the rest fit a message."""
        fitted = dict(operands)
        while True:
            sizes = {
                name: copied_bytes(self._session, operand, self.instance)
                for name, operand in fitted.items()
            }
            if sum(sizes.values()) <= limit:
                return fitted
            largest = max(sizes, key=sizes.__getitem__)
            fitted[largest] = self.upload(fitted[largest])

    def call(self, method: str, request: Request, dtype: DTypeName, into: str = "") -> Operand:
        """For a resident output, which is not temporary unless it is adopted."""
        with Transfer(self._session, self.instance or instance_of(into), home=True) as transfer:
            resident = encode("Resident", into=into)
            output = transfer.call(method, **request(transfer), resident=resident)["output"]
        return _read_tensor(output, output.header.handle, dtype)
