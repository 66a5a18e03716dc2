"""A call's arrays as operands: checked against their layouts, and staged where they must be."""

import dataclasses
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays
from ._operands import Operand, View, whole_of
from ._session import Session
from .descriptions import PartLayout
from .errors import InvalidArgumentError
from .recipe import Direction, Recipe, only_direction
from .tensors import DTypeName, QuantizedTensor, Resident


def arrays_in(value: Any) -> list[Any]:
    if isinstance(value, QuantizedTensor):
        return list(value.parts.values())
    return [] if value is None or isinstance(value, Resident) else [value]


def device_of(value: Any) -> str | None:
    """Where results that come of an array, quantized tensor or resident tensor go."""
    if isinstance(value, Resident):
        return value.device
    return next(map(_arrays.device_of, arrays_in(value)), None)


def as_shape(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape))


def _check_part(role: str, array: Any, expected: str, layout: PartLayout) -> None:
    _arrays.check_array(role, array)
    name, shape = _arrays.type_name(array.dtype), tuple(array.shape)
    as_bytes = name == "uint8"
    # A transposed grid of scales has the right size too.
    turned = len(shape) > 1 and len(layout.shape) > 1 and shape[-1] != layout.shape[-1]
    turned = turned and (not as_bytes or layout.dtype == "U8")
    if turned or array.nbytes != layout.bytes or not (as_bytes or name == expected):
        raise InvalidArgumentError(
            f"{role} is {name} {list(shape)}; its recipe and shape need "
            f"{expected} {list(layout.shape)}"
        )


class Memory:
    """Reaches arrays through the host's memory. Inputs come before outputs, and then `finish`."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._inputs: list[NDArray[Any]] = []
        self._staged: list[tuple[Any, NDArray[Any]]] = []

    def _readable(self, array: Any, *, matrix: bool) -> View:
        bits = _arrays.bits_of(array)
        self._inputs.append(bits)
        if matrix:
            return bits.reshape(whole_of(bits.shape)[2:])
        return np.ascontiguousarray(bits, bits.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)

    def _writable(self, array: Any, *, matrix: bool, fresh: bool) -> View:
        bits = _arrays.bits_of(array) if _arrays.device_of(array) in (None, "cpu") else None
        # Bands that wrote over an input would spoil other bands, and any retry.
        if bits is None or not (
            bits.flags.c_contiguous
            and bits.dtype.isnative
            and (fresh or not any(np.may_share_memory(bits, other) for other in self._inputs))
        ):
            bits = np.empty(tuple(array.shape), f"<u{array.dtype.itemsize}")
            self._staged.append((array, bits))
        return bits.reshape(whole_of(bits.shape)[2:]) if matrix else bits.reshape(-1).view(np.uint8)

    def finish(self) -> None:
        for array, bits in self._staged:
            _arrays.assign(array, bits)

    def plain(self, role: str, value: Any) -> Operand:
        if isinstance(value, QuantizedTensor) or (isinstance(value, Resident) and value.recipe):
            raise InvalidArgumentError(f"{role} is quantized already")
        if isinstance(value, Resident):
            return Operand(value.shape, value.dtype, handle=value.handle)
        _arrays.check_array(role, value)
        dtype = _arrays.plain_name(role, value.dtype)
        parts = {"data": self._readable(value, matrix=True)} if value.nbytes else {}
        return Operand(tuple(value.shape), dtype, None, parts)

    def quantized(
        self, role: str, value: Any, direction: Direction | None = None, *, both: bool = False
    ) -> Operand:
        """With one direction's parts, by default the first's, unless it is resident or `both`."""
        if not isinstance(value, QuantizedTensor | Resident) or value.recipe is None:
            raise InvalidArgumentError(f"{role} is not quantized")
        shape = as_shape(value.shape)
        if isinstance(value, Resident):
            return Operand(shape, value.dtype, value.recipe, handle=value.handle)
        recipe = value.recipe if both else only_direction(value.recipe, direction)
        plan = self._session.layout(recipe, shape)
        parts = {}
        for part, layout in plan.parts.items():
            if (array := getattr(value, part)) is None:
                raise InvalidArgumentError(f"{role} has no {part}, which its recipe needs")
            _check_part(
                f"{role}.{part}", array, _arrays.part_type(plan.recipe, part, layout), layout
            )
            if layout.bytes:
                parts[part] = self._readable(array, matrix=False)
        return Operand(shape, value.dtype, plan.recipe, parts)

    def either(self, role: str, value: Any, direction: Direction | None = None) -> Operand:
        """With all its parts, unless there is a direction."""
        if getattr(value, "recipe", None) is None:
            return self.plain(role, value)
        return self.quantized(role, value, direction, both=direction is None)

    @staticmethod
    def _check_writable(role: str, array: Any) -> None:
        if array.requires_grad if _arrays.is_tensor(array) else not array.flags.writeable:
            raise InvalidArgumentError(f"{role} is read-only, or requires a gradient")

    def new_plain(
        self, shape: tuple[int, ...], dtype: DTypeName, device: str | None, out: Any = None
    ) -> tuple[Any, Operand]:
        array = _arrays.empty(shape, _arrays.PLAIN_TYPES[dtype], device) if out is None else out
        if out is not None:
            _arrays.check_array("out", out)
            self._check_writable("out", out)
            given = _arrays.plain_name("out", out.dtype)
            if (given, tuple(out.shape)) != (dtype, shape):
                raise InvalidArgumentError(
                    f"out is {given} {list(out.shape)}; the result is {dtype} {list(shape)}"
                )
        parts = {}
        if array.nbytes:
            parts["data"] = self._writable(array, matrix=True, fresh=out is None)
        return array, Operand(shape, dtype, None, parts)

    def new_quantized(
        self,
        recipe: Recipe,
        shape: tuple[int, ...],
        dtype: DTypeName,
        device: str | None,
        out: QuantizedTensor[Any] | None = None,
    ) -> tuple[QuantizedTensor[Any], Operand]:
        plan = self._session.layout(recipe, shape)
        if out is not None:
            self._check_reusable(out, plan.recipe, shape)
        arrays: dict[str, Any] = {}
        parts = {}
        for part, layout in plan.parts.items():
            kind = _arrays.part_type(plan.recipe, part, layout)
            if out is None:
                arrays[part] = _arrays.empty(layout.shape, kind, device)
            else:
                arrays[part] = getattr(out, part)
                _check_part(f"out.{part}", arrays[part], kind, layout)
                self._check_writable(f"out.{part}", arrays[part])
            if layout.bytes:
                parts[part] = self._writable(arrays[part], matrix=False, fresh=out is None)
        result = QuantizedTensor(plan.recipe, shape, dtype=dtype, **arrays)
        return result, Operand(shape, dtype, plan.recipe, parts)

    def new_like(self, operand: Operand, device: str | None) -> tuple[Any, Operand]:
        if operand.recipe is None:
            return self.new_plain(operand.shape, operand.dtype, device)
        return self.new_quantized(operand.recipe, operand.shape, operand.dtype, device)

    def _check_reusable(self, out: Any, recipe: Recipe, shape: tuple[int, ...]) -> None:
        """It goes on describing its bytes, which a new seed does not change the meaning of."""
        if not isinstance(out, QuantizedTensor):
            raise TypeError(f"out is a {type(out).__name__}, not a QuantizedTensor")
        own = self._session.layout(out.recipe, as_shape(out.shape)).recipe
        reseeded = dataclasses.replace(own, stochastic_seed=recipe.stochastic_seed)
        if reseeded != recipe or as_shape(out.shape) != shape:
            raise InvalidArgumentError(
                f"out is {own} of {list(out.shape)}; the result is {recipe} of {list(shape)}"
            )
