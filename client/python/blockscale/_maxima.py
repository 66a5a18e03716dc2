"""The grids of maxima, which the API's `Maxima` defines, and their share in each band."""

from typing import Any

import numpy as np

from ._operands import Operand
from ._session import Band, Session
from ._transfer import payload
from ._wire import Encoded, Reply, encode
from .errors import InvalidArgumentError
from .recipe import Recipe
from .tensors import DTypeName, Floats, Maxima


def block_of(recipe: Recipe) -> tuple[int, int]:
    lines, length = str(recipe.block).split("x")
    return int(lines), int(length)


def _cell_of(recipe: Recipe, name: str) -> tuple[int, int]:
    """The rows and columns that one value covers; 0 stands for all."""
    rowwise = (1 if recipe.global_scale == "row" else 0), 0
    rows, columns = block_of(recipe) if name.endswith("block_amax") else rowwise
    return (columns, rows) if name.startswith("columnwise") else (rows, columns)


def _cells(recipe: Recipe, name: str, band: Band) -> tuple[slice, slice]:
    def span(first: int, count: int, cell: int) -> slice:
        return slice(first // cell, -(-(first + count) // cell)) if cell else slice(0, 1)

    rows, columns = _cell_of(recipe, name)
    return span(band.row, band.rows, rows), span(band.column, band.columns, columns)


def _grid_shape(recipe: Recipe, name: str, whole: Band) -> tuple[int, int]:
    rows, columns = _cells(recipe, name, whole)
    return rows.stop, columns.stop


class Grids:
    """The maxima of a whole matrix, each as a 2-D grid over it."""

    def __init__(self, recipe: Recipe, whole: Band, maxima: Maxima | None = None) -> None:
        if not isinstance(maxima, Maxima | None):
            raise TypeError(f"maxima is a {type(maxima).__name__}; pass Maxima(amax)")
        self._recipe = recipe
        self._whole = whole
        self.as_global_scale = maxima is not None and maxima.as_global_scale
        self.grids: dict[str, Floats] = {}
        for name, values in maxima.arrays.items() if maxima else ():
            rows, columns = _grid_shape(recipe, name, whole)
            if values.size != rows * columns:
                raise InvalidArgumentError(
                    f"maxima: {name} has {values.size} values; it needs {rows * columns}"
                )
            self.grids[name] = values.reshape(rows, columns)

    @classmethod
    def zeros(cls, recipe: Recipe, whole: Band, *, blocks: bool) -> "Grids":
        """With the grids that Amax returns."""
        prefixes = ["" if each == "rowwise" else "columnwise_" for each in recipe.directions]
        names = [] if recipe.global_scale == "row" else ["amax"]
        if recipe.global_scale in ("tensor", "row"):
            names += [f"{prefix}amax" for prefix in prefixes]
        if blocks:
            names += [f"{prefix}block_amax" for prefix in prefixes]
        zeros = cls(recipe, whole)
        zeros.grids = {name: np.zeros(_grid_shape(recipe, name, whole), "<f4") for name in names}
        return zeros

    @property
    def has_global(self) -> bool:
        return "amax" in self.grids or "columnwise_amax" in self.grids

    @property
    def has_blocks(self) -> bool:
        return "block_amax" in self.grids or "columnwise_block_amax" in self.grids

    def bytes_in(self, band: Band) -> int:
        return sum(
            grid[_cells(self._recipe, name, band)].nbytes for name, grid in self.grids.items()
        )

    def of_band(self, band: Band) -> Encoded | None:
        if not self.grids and not self.as_global_scale:
            return None
        views = {name: grid[_cells(self._recipe, name, band)] for name, grid in self.grids.items()}
        fields = {name: payload(view) for name, view in views.items() if view.size}
        return encode("Maxima", as_global_scale=self.as_global_scale, **fields)

    def raise_to(self, band: Band, maxima: Reply) -> None:
        for name, grid in self.grids.items():
            view = grid[_cells(self._recipe, name, band)]
            own = np.frombuffer(maxima.payload(name, view.nbytes), "<f4")
            np.maximum(view, own.reshape(view.shape), out=view)

    def as_maxima(self) -> Maxima:
        arrays: dict[str, Any] = {
            name: grid if name.endswith("block_amax") else grid.reshape(-1)
            for name, grid in self.grids.items()
        }
        return Maxima(**arrays)


def sees_whole_global_scale(recipe: Recipe, whole: Band, band: Band) -> bool:
    """Whether a band alone has the maxima behind its global scales."""
    if recipe.global_scale != "row":
        return recipe.global_scale != "tensor" or band == whole
    return all(
        band.columns == whole.columns if direction == "rowwise" else band.rows == whole.rows
        for direction in recipe.directions
    )


def scan_amax(session: Session, bands: list[Operand], dtype: DTypeName) -> float:
    """NaN or Inf if the tensor holds one. Reading it here spares sending it twice."""

    def largest_bits(band: Operand) -> int:
        bits = band.host()
        signed = bits.view(bits.dtype.str.replace("u", "i"))
        # As integers, the largest signed one is the largest positive value, and the largest
        # unsigned one the most negative.
        return max(int(signed.max()), int(bits.max()) & np.iinfo(signed.dtype).max)

    bits = max(session.run_all(largest_bits, bands))
    if dtype == "fp16":
        return float(np.uint16(bits).view(np.float16))
    return float(np.uint32(bits << 16 if dtype == "bf16" else bits).view(np.float32))
