"""Quantize, Amax, Dequantize and relayout, in bands that need nothing but their own bytes."""

import math
import threading
from typing import Any

import numpy as np

from ._maxima import Grids, scan_amax, sees_whole_global_scale
from ._operands import Operand, alignment_of, band_limit, cut, tile, whole_of
from ._session import Session
from ._sources import ShardSource, Source
from ._transfer import Request, Transfer, call_into
from ._wire import encode, enum_number
from .errors import InvalidArgumentError
from .tensors import Maxima, Statistics


def _limit(session: Session, source: Source, grids: Grids, others: list[Operand]) -> float:
    """Maxima always travel in the message, and so do a shard's rows."""
    in_messages = session.message_bytes
    if isinstance(source, ShardSource) or grids.bytes_in(source.window) > in_messages:
        return in_messages
    return band_limit(session, [source.operand, *others])


def amax(session: Session, source: Source, *, blocks: bool) -> Grids:
    """Of the whole tensor, with zeros outside the source's window."""
    grids = Grids.zeros(source.recipe, whole_of(source.shape), blocks=blocks)
    if source.window.rows * source.window.columns == 0:
        return grids
    bands = source.bands(0, grids.bytes_in(source.window), _limit(session, source, grids, []))
    request = source.requests(bands)
    lock = threading.Lock()

    def run(index: int) -> None:
        with Transfer(session) as transfer:
            reply = transfer.call("Amax", **request(index, transfer), blocks=blocks)
        with lock:
            grids.raise_to(source.in_whole(bands[index]), reply["maxima"])

    session.run_all(run, range(len(bands)))
    return grids


def shard_grids(source: ShardSource, reduced: Maxima) -> Grids:
    recipe, whole = source.recipe, whole_of(source.shape)
    given = Grids(recipe, whole, reduced)
    scaled_globally = recipe.global_scale in ("tensor", "row")
    lacks_global = scaled_globally and not given.has_global
    if whole.rows * whole.columns and (lacks_global or not given.has_blocks):
        raise InvalidArgumentError(
            f"a shard needs the {'amax' if lacks_global else 'block_amax'} that shard_amax gives, "
            "reduced over all shards"
        )
    # Under four-over-six each block has one owner, and the others must leave its scale at zero.
    takes_blocks = recipe.four_over_six in (None, "off")
    given.grids = {
        name: grid
        for name, grid in given.grids.items()
        if (takes_blocks if name.endswith("block_amax") else scaled_globally)
    }
    return given


def _find_global_maxima(session: Session, source: Source, bands: list[Any]) -> dict[str, Any]:
    if source.recipe.global_scale == "tensor" and not source.recipe.rht:
        largest = scan_amax(session, cut(session, source.operand, bands), source.dtype)
        if math.isfinite(largest):
            return {"amax": np.full((1, 1), largest, "<f4")}
    return amax(session, source, blocks=False).grids


def quantize(
    session: Session, source: Source, grids: Grids, target: Operand, *, statistics: bool = False
) -> Statistics | None:
    """`target` is of the source's window."""
    limit = _limit(session, source, grids, [target])
    bands = source.bands(target.nbytes, grids.bytes_in(source.window), limit)
    if (
        len(bands) > 1
        and not (grids.has_global or grids.as_global_scale)
        and not sees_whole_global_scale(source.recipe, source.window, bands[0])
    ):
        grids.grids |= _find_global_maxima(session, source, bands)
    request = source.requests(bands)
    outputs = cut(session, target, bands)

    def run(index: int) -> Any:
        rest = {"maxima": grids.of_band(source.in_whole(bands[index])), "statistics": statistics}
        reply = call_into(session, "Quantize", lambda t: request(index, t) | rest, outputs[index])
        return reply.header.statistics if statistics else None

    errors = session.run_all(run, range(len(bands)))
    if not statistics:
        return None
    return Statistics(
        sum(band.signal_energy for band in errors),
        sum(band.error_energy for band in errors),
        max(band.largest_error for band in errors),
        sum(band.saturated for band in errors),
        sum(band.underflowed for band in errors),
    )


def dequantize_request(source: Operand, target: Operand) -> Request:
    dtype = enum_number("DType", target.dtype)
    return lambda transfer: {"input": transfer.send(source), "dtype": dtype}


def _relayout_request(source: Operand, target: Operand) -> Request:
    assert target.recipe is not None
    layout = enum_number("ScaleLayout", str(target.recipe.scale_layout))
    return lambda transfer: {
        "pieces": [encode("ConvertRequest.Piece", tensor=transfer.send(source))],
        "scale_layout": layout,
    }


def convert(session: Session, source: Operand, target: Operand) -> None:
    """Dequantizes, or moves the scales to the layout of a quantized target."""
    plans = [session.layout(each.recipe, each.shape) for each in (source, target) if each.recipe]
    rows, columns = map(max, zip(*map(alignment_of, plans), strict=True))
    limit = band_limit(session, [source, target])
    bands = tile(source.whole, (rows, columns), max(source.nbytes, target.nbytes), limit)
    method, request = (
        ("Convert", _relayout_request) if target.recipe else ("Dequantize", dequantize_request)
    )

    def run(pair: tuple[Operand, Operand]) -> None:
        call_into(session, method, request(*pair), pair[1])

    pairs = zip(cut(session, source, bands), cut(session, target, bands), strict=True)
    session.run_all(run, list(pairs))
