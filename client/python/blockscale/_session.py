"""A connection with what one process remembers of it: the server's limits, plans and regions."""

import dataclasses
import functools
from typing import Any, NamedTuple

from ._connection import Connection
from ._regions import Regions
from ._servers import Route
from ._wire import encode, enum_names, enum_number
from .descriptions import Options, PartLayout, PeerSupport, Plan, ServerInfo
from .recipe import Recipe, read_recipe, write_recipe

_MOST_PLANS = 2048


class Band(NamedTuple):
    row: int
    column: int
    rows: int
    columns: int


class Placement(NamedTuple):
    offset: int
    pitch: int
    run_bytes: int
    runs: int


class Session(Connection):
    def __init__(self, address: str, options: Options) -> None:
        super().__init__(address, options)
        self.regions = Regions(self)
        self._plans: dict[tuple[Recipe, tuple[int, ...]], Plan] = {}
        self._placed = functools.lru_cache(128)(self._place)
        try:
            self.server = self.info()
        except BaseException:
            self.close()
            raise

    def info(self) -> ServerInfo:
        reply = self.call("Describe", encode("DescribeRequest"), Route(home=True)).header
        fields = {
            field.name: getattr(reply.server, field.name, None)
            for field in dataclasses.fields(ServerInfo)
        }
        kernels = {entry.operation: tuple(entry.names) for entry in reply.server.kernels}
        known: dict[str, Any] = fields | {"instance": reply.figures.instance, "kernels": kernels}
        return ServerInfo(**known)

    def _ask(self, recipe: Recipe, shape: tuple[int, ...], **fields: Any) -> Any:
        request = encode("DescribeRequest", recipe=write_recipe(recipe), shape=shape, **fields)
        return self.call("Describe", request, Route()).header.plan

    def describe(self, recipe: Recipe, shape: tuple[int, ...], dtype: str = "bf16") -> Plan:
        plan = self._ask(recipe, shape, dtype=enum_number("DType", dtype))
        parts = {
            enum_names("Part")[part.part]: PartLayout(
                part.dtype, tuple(part.shape), part.bytes, part.padding_bytes
            )
            for part in plan.parts
        }
        return Plan(
            read_recipe(plan.recipe),
            parts,
            plan.kernel,
            plan.native_scaling,
            plan.band_rows,
            plan.band_columns,
            {peer.library: PeerSupport(peer.accepts, peer.rule) for peer in plan.peers},
        )

    def layout(self, recipe: Recipe, shape: tuple[int, ...]) -> Plan:
        """A plan for its layouts, which follow from the recipe and shape on any server."""
        if (plan := self._plans.get((recipe, shape))) is None:
            plan = self.describe(recipe, shape)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[recipe, shape] = self._plans[plan.recipe, shape] = plan
        return plan

    def _place(
        self, recipe: Recipe, shape: tuple[int, ...], bands: tuple[Band, ...]
    ) -> list[dict[str, Placement]]:
        plan = self._ask(recipe, shape, bands=[band._asdict() for band in bands])
        names = enum_names("Part")
        return [
            {
                names[each.part]: Placement(each.offset, each.pitch, each.run_bytes, each.runs)
                for each in band.placements
            }
            for band in plan.bands
        ]

    def placements(
        self, recipe: Recipe, shape: tuple[int, ...], bands: list[Band]
    ) -> list[dict[str, Placement]]:
        """Where each band's parts lie in those of the whole."""
        at_once = 256
        return [
            placed
            for first in range(0, len(bands), at_once)
            for placed in self._placed(recipe, shape, tuple(bands[first : first + at_once]))
        ]

    @property
    def largest_payload(self) -> int:
        """Of a call that cannot be cut finer. Past this, its tensors travel as resident ones."""
        return min(self.server.max_message_bytes - (512 << 10), 8 << 20)

    @property
    def message_bytes(self) -> int:
        """The most payload in a message that can be cut finer."""
        return min(self.band_bytes, self.largest_payload)
