"""A format and its options. docs/formats.md defines them."""

import dataclasses
import numbers
from typing import Any, Literal

from ._wire import enum_names, enum_number, message_class
from .errors import InvalidArgumentError

Format = Literal["mxfp8", "mxfp4", "nvfp4", "fp8-block"]
ScaleLayout = Literal["compact", "swizzled", "hopper", "deepgemm-packed", "aiter"]
Direction = Literal["rowwise", "columnwise"]


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """An option left at None takes the value of the `like` profile.

    The server refuses options that do not fit together. Results carry the resolved recipe.
    """

    format: Format
    _: dataclasses.KW_ONLY
    like: Literal["te", "torchao", "deepgemm", "modelopt", "compressed-tensors", "rocm"] | None = (
        None
    )
    element: Literal["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz", "e2m1"] | None = None
    block: Literal["1x32", "1x128", "128x128", "1x16", "16x16"] | None = None
    scale_rounding: Literal["rceil", "floor", "even"] | None = None
    scale_type: Literal["pow2", "fp32"] | None = None
    amax_epsilon: float | None = None
    columnwise: Literal["none", "transposed", "untransposed"] | None = None
    columnwise_only: bool | None = None
    scale_layout: ScaleLayout | None = None
    rht: bool | None = None
    four_over_six: Literal["off", "mae", "mse"] | None = None
    e4m3_max: float | None = None
    global_scale: Literal["none", "tensor", "row"] | None = None
    stochastic_seed: int | None = None
    non_finite: Literal["reject", "propagate"] | None = None

    def __post_init__(self) -> None:
        seed = self.stochastic_seed
        if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < 2**64):
            raise InvalidArgumentError(f"stochastic_seed is {seed!r}; it takes 0 to 2^64 - 1")
        write_recipe(self)

    def __repr__(self) -> str:
        options = [f"{name}={value!r}" for name, value in vars(self).items() if value is not None]
        return f"Recipe({', '.join(options)})"

    @property
    def directions(self) -> tuple[Direction, ...]:
        """The outputs that a tensor of this recipe has."""
        if self.columnwise_only:
            return ("columnwise",)
        return ("rowwise",) if self.columnwise in (None, "none") else ("rowwise", "columnwise")


def as_recipe(recipe: Recipe | Format) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe(recipe)


def only_direction(recipe: Recipe, direction: Direction | None) -> Recipe:
    """Without the other output; by default, the first is kept."""
    direction = direction or recipe.directions[0]
    enum_number("Direction", direction)
    if direction not in recipe.directions:
        raise InvalidArgumentError(
            f"direction is {direction}, but the tensor has no {direction} data"
        )
    if len(recipe.directions) == 1:
        return recipe
    if direction == "columnwise":
        return dataclasses.replace(recipe, columnwise_only=True)
    return dataclasses.replace(recipe, columnwise="none", rht=None)


_ENUMS = {
    field.name: field.enum_type.name
    for field in message_class("Recipe").DESCRIPTOR.fields
    if field.enum_type is not None
}


def write_recipe(recipe: Recipe) -> dict[str, Any]:
    return {
        name: enum_number(_ENUMS[name], value, name) if name in _ENUMS else value
        for name, value in vars(recipe).items()
        if value is not None
    }


def read_recipe(message: Any) -> Recipe:
    options: dict[str, Any] = {
        field.name: enum_names(_ENUMS[field.name])[value] if field.name in _ENUMS else value
        for field, value in message.ListFields()
    }
    return Recipe(**options)
