"""The arguments of a GEMM, the shape that they give, and their request."""

import dataclasses
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from ._memory import Memory
from ._operands import Operand
from ._session import Band
from ._transfer import Request, Transfer
from ._wire import enum_number
from .errors import InvalidArgumentError
from .recipe import Direction, Format, Recipe, as_recipe, write_recipe
from .tensors import DTypeName


def along(direction: Direction, band: Band) -> Band:
    """A columnwise operand is the transpose of its tensor."""
    return band if direction == "rowwise" else Band(band.column, band.row, band.columns, band.rows)


def name_operands(a: Any, b: Any, c: Any, bias: Any) -> dict[str, Any]:
    """As a, then b0, b1 and so on, and perhaps c and bias."""
    weights = b if isinstance(b, Sequence) else [b]
    if not weights:
        raise InvalidArgumentError("there is no b")
    optional = {name: value for name, value in (("c", c), ("bias", bias)) if value is not None}
    return {"a": a} | {f"b{index}": each for index, each in enumerate(weights)} | optional


@dataclasses.dataclass(frozen=True)
class Settings:
    a_recipe: Recipe | None
    a_direction: Direction
    b_direction: Direction
    group_rows: list[int]
    alpha: float
    beta: float | None
    dtype: DTypeName

    @classmethod
    def of(
        cls,
        a_recipe: Recipe | Format | None,
        a_direction: Direction,
        b_direction: Direction,
        group_rows: Iterable[int],
        alpha: float,
        beta: float | None,
        dtype: DTypeName,
    ) -> "Settings":
        enum_number("Direction", a_direction, "a_direction")
        enum_number("Direction", b_direction, "b_direction")
        recipe = as_recipe(a_recipe) if a_recipe else None
        counts = [operator.index(count) for count in group_rows]
        return cls(recipe, a_direction, b_direction, counts, alpha, beta, dtype)


@dataclasses.dataclass(frozen=True)
class Product:
    operands: dict[str, Operand]
    settings: Settings

    @classmethod
    def of(cls, memory: Memory, given: dict[str, Any], settings: Settings) -> "Product":
        operands = {}
        for name, value in given.items():
            if name == "a":
                operands[name] = memory.either(name, value, settings.a_direction)
            elif name in ("c", "bias"):
                operands[name] = memory.plain(name, value)
            else:
                role = f"expert {name[1:]}" if "b1" in given else "b"
                operands[name] = memory.quantized(role, value, settings.b_direction)
        return cls(operands, settings)

    def output_shape(self) -> tuple[int, ...]:
        """Checks what bands would hide. The server checks the rest."""
        a, b, settings = self.operands["a"], self.operands["b0"], self.settings
        if not a.shape:
            raise InvalidArgumentError("a: it is a scalar; it must be [...,K]")
        left, right = along(settings.a_direction, a.whole), along(settings.b_direction, b.whole)
        if left.columns != right.columns:
            raise InvalidArgumentError(
                f"K differs: {settings.a_direction} a {list(a.shape)} has {left.columns}, and "
                f"{settings.b_direction} b {list(b.shape)} has {right.columns}"
            )
        if settings.group_rows and (
            min(settings.group_rows) < 0 or sum(settings.group_rows) != left.rows
        ):
            raise InvalidArgumentError(
                f"group_rows: they add up to {sum(settings.group_rows)}, and a has {left.rows} "
                "rows; each must be 0 or more"
            )
        stacked = len(b.shape) == 3 and settings.b_direction == "rowwise"
        columns = b.shape[1] if stacked else right.rows
        shape = (*(a.shape[:-1] if settings.a_direction == "rowwise" else [left.rows]), columns)
        if (c := self.operands.get("c")) and c.whole[2:] != (left.rows, columns):
            raise InvalidArgumentError(
                f"c has shape {list(c.shape)}; it must have the output's, {list(shape)}"
            )
        return shape

    def request(self, operands: dict[str, Operand], band: Band | None = None) -> Request:
        settings = self.settings
        group_rows = settings.group_rows
        if band is not None:
            ends = itertools.accumulate(group_rows, initial=-band.row)
            clipped = [min(max(end, 0), band.rows) for end in ends]
            group_rows = [end - start for start, end in itertools.pairwise(clipped)]

        def fields(transfer: Transfer) -> dict[str, Any]:
            sent = {name: transfer.send(operand) for name, operand in operands.items()}
            weights = [sent[name] for name in sent if name[1:].isdigit()]
            return {
                "a" if operands["a"].recipe else "plain_a": sent["a"],
                "b" if len(weights) == 1 else "experts": weights,
                "c": sent.get("c"),
                "bias": sent.get("bias"),
                "a_recipe": settings.a_recipe and write_recipe(settings.a_recipe),
                "a_direction": enum_number("Direction", settings.a_direction),
                "b_direction": enum_number("Direction", settings.b_direction),
                "group_rows": group_rows,
                "alpha": settings.alpha,
                "beta": settings.beta,
                "dtype": enum_number("DType", settings.dtype),
            }

        return fields
