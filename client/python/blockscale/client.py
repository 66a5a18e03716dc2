"""The blocking client. docs/python.md is its manual."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from . import _arrays, _operations, _resident
from ._batches import Item, in_item, run_many
from ._client_base import ClientBase
from ._cuda import with_memory
from ._gemm import gemm
from ._join import join
from ._maxima import Grids
from ._memory import Memory, as_shape, device_of
from ._operands import ITEM_BYTES, Operand, round_up
from ._private_server import PrivateServer
from ._product import Product, Settings, name_operands
from ._resident import Temporaries
from ._sources import ShardSource, Source
from ._wire import enum_number
from .descriptions import Options, Path, Plan, ServerInfo, Usage
from .errors import InvalidArgumentError
from .recipe import Direction, Format, Recipe, ScaleLayout, as_recipe, write_recipe
from .tensors import Array, DTypeName, Maxima, Piece, QuantizedTensor, Resident, Shard

if TYPE_CHECKING:
    from typing import TypeAlias, Unpack

    import torch
    from numpy.typing import DTypeLike, NDArray

    AnyArray: TypeAlias = NDArray[Any] | torch.Tensor
    # Such as "bf16", numpy.float16 or torch.float32.
    DType: TypeAlias = DTypeLike | torch.dtype
    Weights: TypeAlias = QuantizedTensor[Any] | Resident


class Client(ClientBase):
    """Takes tensors of any size. Threads may share it, and a forked child connects afresh.

    `address` is HOST:PORT, unix:PATH or a list of those with commas between. Results are of the
    input's library and on its device; after an error, `out` may be partly written.
    """

    def __init__(self, address: str, **options: Unpack[Options]) -> None:
        super().__init__(address, options)

    def info(self) -> ServerInfo:
        """Of the server that holds this client's resident tensors and shared memory."""
        return self._connect().info()

    def describe(
        self, recipe: Recipe | Format, shape: Sequence[int], dtype: DType = "bf16"
    ) -> Plan:
        """What quantizing such a tensor would give, and which other libraries would take it."""
        name = _arrays.plain_name("dtype", dtype)
        return self._connect().describe(as_recipe(recipe), as_shape(shape), name)

    def usage(self) -> Usage:
        return self._connect().usage()

    def quantize(
        self,
        tensor: Array,
        recipe: Recipe | Format,
        *,
        maxima: Maxima | None = None,
        statistics: bool = False,
        out: QuantizedTensor[Array] | None = None,
    ) -> QuantizedTensor[Array]:
        """`maxima` stand in for the tensor's own. With `out`, the result has its arrays."""
        session = self._connect()

        def work(memory: Memory) -> QuantizedTensor[Any]:
            source = Source(session, _local(memory.plain("input", tensor)), as_recipe(recipe))
            result, target = memory.new_quantized(
                source.recipe, source.shape, source.dtype, device_of(tensor), out
            )
            grids = Grids(source.recipe, source.window, maxima)
            errors = _operations.quantize(session, source, grids, target, statistics=statistics)
            return dataclasses.replace(result, statistics=errors) if errors else result

        # Many maxima need bands, which need the host's memory.
        many = (
            isinstance(maxima, Maxima)
            and sum(grid.nbytes for grid in maxima.arrays.values()) > session.message_bytes
        )
        return with_memory(session, [] if many else [tensor, out], work)

    def dequantize(
        self,
        tensor: QuantizedTensor[Array],
        dtype: DType | None = None,
        *,
        direction: Direction | None = None,
        out: Array | None = None,
    ) -> Array:
        """By default to the type of `out` or else of the source, and from the rowwise data."""
        session = self._connect()

        def work(memory: Memory) -> Any:
            source = _local(memory.quantized("input", tensor, direction))
            name = _result_type(dtype, out, source.dtype)
            result, target = memory.new_plain(source.shape, name, device_of(tensor), out)
            _operations.convert(session, source, target)
            return result

        result: Array = with_memory(session, [tensor, out], work)
        return result

    def relayout(
        self, tensor: QuantizedTensor[Array], scale_layout: ScaleLayout
    ) -> QuantizedTensor[Array]:
        """Moves the scales to another layout. No value changes."""
        session = self._connect()

        def work(memory: Memory) -> QuantizedTensor[Any]:
            source = _local(memory.quantized("input", tensor, both=True))
            recipe = dataclasses.replace(tensor.recipe, scale_layout=scale_layout)
            result, target = memory.new_quantized(
                recipe, source.shape, source.dtype, device_of(tensor)
            )
            _operations.convert(session, source, target)
            return result

        return with_memory(session, [tensor], work)

    def amax(
        self, tensor: AnyArray, recipe: Recipe | Format = "mxfp8", *, blocks: bool = False
    ) -> Maxima:
        """The largest magnitude, or the maxima behind a recipe's global scales and its blocks."""
        session, chosen = self._connect(), as_recipe(recipe)

        def work(memory: Memory) -> Maxima:
            source = Source(session, _local(memory.plain("input", tensor)), chosen)
            return _operations.amax(session, source, blocks=blocks).as_maxima()

        return with_memory(
            session, [] if blocks or chosen.global_scale == "row" else [tensor], work
        )

    def gemm(
        self,
        a: Array | QuantizedTensor[Array],
        b: Weights | Sequence[Weights],
        *,
        a_recipe: Recipe | Format | None = None,
        bias: AnyArray | Resident | None = None,
        c: AnyArray | Resident | None = None,
        alpha: float = 1,
        beta: float | None = None,
        group_rows: Iterable[int] = (),
        a_direction: Direction = "rowwise",
        b_direction: Direction = "rowwise",
        dtype: DType | None = None,
        out: Array | None = None,
    ) -> Array:
        """alpha * a @ b.T + beta * c + bias, in bf16 unless `dtype` or `out` says otherwise.

        An unquantized `a` is quantized by `a_recipe`, or else multiplied as it is. With
        `group_rows`, `b` is [E,N,K] or a tensor for each group. `out` may be `c`.
        """
        session = self._connect()
        given: dict[str, Any] = name_operands(a, b, c, bias)
        settings = Settings.of(
            a_recipe,
            a_direction,
            b_direction,
            group_rows,
            alpha,
            beta,
            _result_type(dtype, out, "bf16"),
        )

        def work(memory: Memory) -> Any:
            product = Product.of(memory, given, settings)
            shape = product.output_shape()
            result, target = memory.new_plain(shape, settings.dtype, device_of(a), out)
            gemm(session, product, target)
            return result

        result: Array = with_memory(session, [*given.values(), out], work)
        return result

    def quantize_many(
        self, tensors: Iterable[Array], recipe: Recipe | Format | Sequence[Recipe | Format]
    ) -> list[QuantizedTensor[Array]]:
        """With one recipe, or one for each. An error begins with its item's index."""
        session = self._connect()
        memory, inputs = Memory(session), list(tensors)
        recipes = [as_recipe(recipe)] * len(inputs) if isinstance(recipe, str | Recipe) else recipe
        if len(recipes) != len(inputs):
            raise InvalidArgumentError(
                f"there are {len(recipes)} recipes for {len(inputs)} tensors"
            )
        results, items = [], []
        for index, (tensor, chosen) in enumerate(zip(inputs, recipes, strict=True)):
            with in_item(index):
                source = Source(session, _local(memory.plain("input", tensor)), as_recipe(chosen))
                result, target = memory.new_quantized(
                    source.recipe, source.shape, source.dtype, device_of(tensor)
                )
            request = functools.partial(source.requests([source.window]), 0)
            grids = Grids(source.recipe, source.window)
            alone = functools.partial(_operations.quantize, session, source, grids, target)
            results.append(result)
            items.append(Item(source.operand, target, request, alone))
        run_many(session, "Quantize", items)
        memory.finish()
        return results

    def dequantize_many(
        self, tensors: Iterable[QuantizedTensor[Array]], dtype: DType | None = None
    ) -> list[Array]:
        session = self._connect()
        memory = Memory(session)
        results, items = [], []
        for index, tensor in enumerate(tensors):
            with in_item(index):
                source = _local(memory.quantized("input", tensor))
                name = _result_type(dtype, None, source.dtype)
                result, target = memory.new_plain(source.shape, name, device_of(tensor))
            alone = functools.partial(_operations.convert, session, source, target)
            results.append(result)
            items.append(
                Item(source, target, _operations.dequantize_request(source, target), alone)
            )
        run_many(session, "Dequantize", items)
        memory.finish()
        return results

    def shard_amax(self, elements: AnyArray, shard: Shard, recipe: Recipe | Format) -> Maxima:
        """The whole tensor's maxima, with zeros where this rank has no element."""
        session = self._connect()
        flat = _local(Memory(session).plain("input", elements))
        source = ShardSource(session, flat, as_recipe(recipe), shard)
        return _operations.amax(session, source, blocks=True).as_maxima()

    def quantize_shard(
        self, elements: Array, shard: Shard, recipe: Recipe | Format, maxima: Maxima
    ) -> Piece[Array]:
        """`maxima` are those of every rank's `shard_amax`, reduced."""
        session = self._connect()
        memory = Memory(session)
        flat = _local(memory.plain("input", elements))
        source = ShardSource(session, flat, as_recipe(recipe), shard)
        grids = _operations.shard_grids(source, maxima)
        result, target = memory.new_quantized(
            source.recipe, source.window[2:], source.dtype, device_of(elements)
        )
        _operations.quantize(session, source, grids, target)
        memory.finish()
        return Piece(result, source.window.row, source.shape, source.elements)

    def join(
        self,
        pieces: Iterable[Piece[Array]] | Iterable[QuantizedTensor[Array]],
        *,
        scale_layout: ScaleLayout | None = None,
    ) -> QuantizedTensor[Array]:
        """Joins every rank's piece, or tensors of whole blocks along dimension 0.

        The pieces and the whole are resident meanwhile.
        """
        return join(self._connect(), list(pieces), scale_layout)

    def upload(self, tensor: AnyArray | QuantizedTensor[Any]) -> Resident:
        session = self._connect()

        def work(memory: Memory) -> Operand:
            return _resident.upload(session, _local(memory.either("input", tensor)))

        return _as_resident(with_memory(session, [tensor], work), device_of(tensor))

    def download(self, tensor: Resident) -> Any:
        """An array or a `QuantizedTensor`, on `tensor.device`."""
        session = self._connect()
        held = _resident.look_up(session, tensor.handle, tensor.dtype)
        memory = Memory(session)
        result, target = memory.new_like(held, tensor.device)
        _resident.download(session, tensor.handle, target)
        memory.finish()
        return result

    def resident(self, handle: str) -> Resident:
        """Looks up a handle that another program made."""
        return _as_resident(_resident.look_up(self._connect(), handle), None)

    def release(self, tensor: Resident) -> None:
        _resident.release(self._connect(), tensor.handle)

    def _keep(
        self, method: str, given: dict[str, Any], into: Resident | None, prepare: Any
    ) -> Resident:
        """`prepare` gives a call's operands, and what makes its request once those fit it."""
        session = self._connect()
        destination = [Operand((), "bf16", handle=into.handle)] if into else []

        def work(memory: Memory) -> Operand:
            operands, request = prepare(memory)
            with Temporaries(session, [*operands.values(), *destination]) as held:
                fitted = request(held.fit(operands, session.largest_payload))
                dtype = next(iter(operands.values())).dtype
                return held.call(method, fitted, dtype, into.handle if into else "")

        kept = with_memory(session, [*given.values(), into], work)
        return _as_resident(kept, device_of(into or next(iter(given.values()))))

    def quantize_resident(
        self,
        tensor: AnyArray | Resident,
        recipe: Recipe | Format | None = None,
        *,
        maxima: Maxima | None = None,
        into: Resident | None = None,
    ) -> Resident:
        """Keeps the result on the server: as a new tensor, or as the new contents of `into`."""
        chosen = recipe or (into and into.recipe)
        if not chosen:
            raise InvalidArgumentError("give a recipe, or a quantized tensor as `into`")

        def prepare(memory: Memory) -> Any:
            source = Source(self._connect(), memory.plain("input", tensor), as_recipe(chosen))
            fields = {
                "recipe": write_recipe(source.recipe),
                "maxima": Grids(source.recipe, source.window, maxima).of_band(source.window),
            }
            return {"input": source.operand}, functools.partial(_with_input, fields)

        return self._keep("Quantize", {"input": tensor}, into, prepare)

    def dequantize_resident(
        self,
        tensor: Weights,
        dtype: DType | None = None,
        *,
        direction: Direction | None = None,
        into: Resident | None = None,
    ) -> Resident:
        """`dequantize`, with the result kept on the server."""

        def prepare(memory: Memory) -> Any:
            source = memory.quantized("input", tensor, direction)
            fields = {
                "dtype": enum_number("DType", _result_type(dtype, into, source.dtype)),
                "direction": direction and enum_number("Direction", direction),
            }
            return {"input": source}, functools.partial(_with_input, fields)

        return self._keep("Dequantize", {"input": tensor}, into, prepare)

    def gemm_resident(
        self,
        a: AnyArray | Weights,
        b: Weights | Sequence[Weights],
        *,
        a_recipe: Recipe | Format | None = None,
        bias: AnyArray | Resident | None = None,
        c: AnyArray | Resident | None = None,
        alpha: float = 1,
        beta: float | None = None,
        group_rows: Iterable[int] = (),
        a_direction: Direction = "rowwise",
        b_direction: Direction = "rowwise",
        dtype: DType | None = None,
        into: Resident | None = None,
    ) -> Resident:
        """`gemm`, with the result kept on the server. `into` may be `c`, to accumulate."""
        given = name_operands(a, b, c, bias)
        settings = Settings.of(
            a_recipe,
            a_direction,
            b_direction,
            group_rows,
            alpha,
            beta,
            _result_type(dtype, into, "bf16"),
        )

        def prepare(memory: Memory) -> Any:
            product = Product.of(memory, given, settings)
            return product.operands, product.request

        return self._keep("Gemm", given, into, prepare)

    def shared_empty(self, shape: Sequence[int], dtype: DType) -> Any:
        """Zeros that a server on this host reads and writes in place; PyTorch's for its types."""
        sizes, name = as_shape(shape), _arrays.plain_name("dtype", dtype)
        if any(size < 0 for size in sizes):
            raise InvalidArgumentError(f"shape {list(sizes)} has a negative dimension")
        buffer = self._connect().regions.allocate(math.prod(sizes) * ITEM_BYTES[name])
        device = "cpu" if _arrays.is_torch_type(dtype) else None
        return _arrays.over(buffer, sizes, _arrays.PLAIN_TYPES[name], device)

    def shared_quantized(
        self, shape: Sequence[int], dtype: DType, recipe: Recipe | Format
    ) -> QuantizedTensor[Any]:
        """The same, as an `out` for quantizing a tensor of this shape and type."""
        session, name = self._connect(), _arrays.plain_name("dtype", dtype)
        plan = session.layout(as_recipe(recipe), as_shape(shape))
        room = {part: round_up(layout.bytes, 64) for part, layout in plan.parts.items()}
        buffer = session.regions.allocate(sum(room.values()))
        device = "cpu" if _arrays.is_torch_type(dtype) else None
        arrays = {}
        for part, layout in plan.parts.items():
            kind = _arrays.part_type(plan.recipe, part, layout)
            arrays[part] = _arrays.over(buffer[: layout.bytes], layout.shape, kind, device)
            buffer = buffer[room[part] :]
        return QuantizedTensor(plan.recipe, as_shape(shape), dtype=name, **arrays)


def local(
    device: str = "auto",
    *,
    program: Path | None = None,
    flags: Sequence[str] = (),
    **options: Unpack[Options],
) -> Client:
    """Starts a private server, which ends when the client is closed or this process does.

    `program` is blockscale-server; by default BLOCKSCALE_SERVER_PROGRAM names it, or it is on
    PATH. `flags` are more of its arguments.
    """
    server = PrivateServer(program, device, flags)
    try:
        defaults: Options = {"shared_memory": True, "token": ""}
        client = Client(server.address, **(defaults | options))
    except BaseException:
        server.stop()
        raise
    client._server = server
    return client


def _local(operand: Operand) -> Operand:
    if operand.handle:
        raise InvalidArgumentError("input is resident; download it, or use a *_resident method")
    return operand


def _as_resident(operand: Operand, device: str | None) -> Resident:
    return Resident(operand.handle, operand.shape, operand.dtype, operand.recipe, device)


def _with_input(fields: dict[str, Any], operands: dict[str, Operand]) -> Any:
    return lambda transfer: fields | {"input": transfer.send(operands["input"])}


def _result_type(dtype: Any, out: Any, default: DTypeName) -> DTypeName:
    if dtype is None and out is not None:
        return _arrays.plain_name("out", getattr(out, "dtype", default))
    return _arrays.plain_name("dtype", default if dtype is None else dtype)
