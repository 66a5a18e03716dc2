"""What Quantize and Amax read: a whole tensor, or the rows that cover a shard of one."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _arrays
from ._maxima import block_of
from ._memory import as_shape
from ._operands import ITEM_BYTES, Operand, alignment_of, cut, round_up, tile, whole_of
from ._session import Band, Session
from ._transfer import Transfer
from .errors import InvalidArgumentError
from .recipe import Recipe, write_recipe
from .tensors import Shard


class Source:
    """The rows in `window` of a tensor of `shape`. Bands are given as those of the window."""

    def __init__(self, session: Session, operand: Operand, recipe: Recipe) -> None:
        self.operand = operand
        self.shape, self.dtype, self.window = operand.shape, operand.dtype, operand.whole
        self._session = session
        self._plan = session.layout(recipe, self.shape)
        self.recipe = self._plan.recipe

    def bands(self, output_bytes: int, maxima_bytes: int, limit: float) -> list[Band]:
        _, _, rows, columns = self.window
        most = max(rows * columns * ITEM_BYTES[self.dtype] + maxima_bytes, output_bytes)
        return tile(Band(0, 0, rows, columns), alignment_of(self._plan), most, limit)

    def in_whole(self, band: Band) -> Band:
        return band._replace(row=self.window.row + band.row)

    def _reader(self, bands: list[Band]) -> Callable[[int], Operand]:
        return cut(self._session, self.operand, bands).__getitem__

    def requests(self, bands: list[Band]) -> Callable[[int, Transfer], dict[str, Any]]:
        """Makes the fields that Quantize and Amax share, for the band of an index."""
        read = self._reader(bands)
        recipe = write_recipe(self.recipe)

        def request(index: int, transfer: Transfer) -> dict[str, Any]:
            band = read(index)
            row, column, _, _ = self.in_whole(bands[index])
            place = {"whole_shape": self.shape, "row": row, "column": column}
            return {
                "input": transfer.send(band),
                "recipe": recipe,
                "band": place if band.is_band else None,
            }

        return request


class ShardSource(Source):
    """It goes as bands with zeros outside the range, so no message follows the whole's size."""

    def __init__(self, session: Session, elements: Operand, recipe: Recipe, shard: Shard) -> None:
        dtype = elements.dtype
        if shard.model_dtype is not None:
            dtype = _arrays.plain_name("model_dtype", shard.model_dtype)
        super().__init__(session, Operand(as_shape(shard.whole_shape), dtype), recipe)
        start = operator.index(shard.start)
        self.elements = range(start, start + math.prod(elements.shape))
        self._given = elements.dtype
        self._flat = elements.host().reshape(-1) if self.elements else np.empty(0)
        self.window = self._covering_rows()

    def _covering_rows(self) -> Band:
        _, _, rows, columns = whole_of(self.shape)
        start, stop = self.elements.start, self.elements.stop
        if start < 0 or stop > rows * columns:
            raise InvalidArgumentError(
                f"shard: {stop - start} elements from {start} do not lie within shape "
                f"{list(self.shape)}"
            )
        if start == stop:
            return Band(0, 0, 0 if columns else rows, columns)
        for position in {start, stop} - {rows * columns}:
            self._check_cut(position, columns)
        multiple = self._plan.band_rows
        first = start // columns // multiple * multiple
        end = min(round_up(-(-stop // columns), multiple), rows)
        return Band(first, 0, end - first, columns)

    def _check_cut(self, position: int, columns: int) -> None:
        """RHT and four-over-six need a block's values, which its maximum cannot stand in for."""
        recipe = self.recipe
        if not recipe.rht and recipe.four_over_six in (None, "off"):
            return
        lines, length = block_of(recipe)
        rows = length if "columnwise" in recipe.directions else lines
        if position % columns % length if rows == 1 else position % (rows * columns):
            raise InvalidArgumentError(
                f"shard: {'rht' if recipe.rht else 'four-over-six'} cannot split a block, and "
                f"element {position} is not at a multiple of 16 "
                + ("within its row" if rows == 1 else "rows")
            )

    def _reader(self, bands: list[Band]) -> Callable[[int], Operand]:
        return lambda index: self._embed(self.in_whole(bands[index]))

    def _embed(self, band: Band) -> Operand:
        matrix = np.zeros((band.rows, band.columns), f"<u{ITEM_BYTES[self.dtype]}")
        pitch = self.window.columns
        runs = matrix.reshape(1, -1) if band.columns == pitch else matrix
        for row, run in enumerate(runs, band.row):
            origin = row * pitch + band.column - self.elements.start
            first, end = max(origin, 0), min(origin + len(run), len(self._flat))
            if first < end:
                run[first - origin : end - origin] = self._rounded(self._flat[first:end])
        parts: dict[str, Any] = {"data": matrix} if matrix.size else {}
        return Operand(matrix.shape, self.dtype, None, parts, is_band=True)

    def _rounded(self, bits: Any) -> Any:
        if self._given == self.dtype:
            return bits
        given, wanted = (
            _arrays.numpy_type(_arrays.PLAIN_TYPES[name]) for name in (self._given, self.dtype)
        )
        with np.errstate(over="ignore", invalid="ignore"):
            values = bits.astype(bits.dtype.newbyteorder("<")).view(given).astype(np.float32)
            # The server's casts give one NaN, whatever its sign was.
            values[np.isnan(values)] = np.nan
            return _arrays.bits_of(values.astype(wanted))
