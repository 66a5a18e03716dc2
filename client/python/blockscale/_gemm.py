"""Gemm. A small one is a single call. In a large one B is resident, and A goes in bands of rows."""

import dataclasses

import numpy as np

from ._maxima import Grids
from ._memory import Memory
from ._operands import Operand, band_limit, copied_bytes, cut, pinned_instance, tile
from ._operations import quantize
from ._product import Product, along
from ._resident import Temporaries, download
from ._session import Band, Session
from ._sources import Source
from ._transfer import call_into
from .errors import InvalidArgumentError
from .recipe import Recipe, only_direction

# B is decoded again for each band, so a band has at least this many rows.
_LEAST_ROWS = 256
# The server quantizes A into scratch, which counts against its budget even if A is shared.
_MOST_FUSED_BYTES = 16 << 20


def _limit(session: Session, product: Product, target: Operand) -> float:
    # Bands of a GEMM are tall, so they may be larger than others.
    in_messages = max(session.band_bytes, min(2 * session.band_bytes, 7 << 19))
    operands = [*product.operands.values(), target]
    limit = band_limit(session, operands, min(in_messages, session.largest_payload))
    a = product.operands["a"]
    can_cut = isinstance(a.parts.get("data"), np.ndarray)
    if product.settings.a_recipe and can_cut and a.nbytes > _MOST_FUSED_BYTES:
        return min(limit, _MOST_FUSED_BYTES)
    return limit


def gemm(session: Session, product: Product, target: Operand) -> None:
    operands = list(product.operands.values())
    inputs = sum(operand.nbytes for operand in operands)
    if max(inputs, target.nbytes) <= _limit(session, product, target):
        request = product.request(product.operands)
        call_into(session, "Gemm", request, target, pinned_instance(operands))
    elif pinned_instance(operands):
        _with_resident_weights(session, product, target)
    else:
        session.surviving_restarts(lambda: _with_resident_weights(session, product, target))


def _with_resident_weights(session: Session, product: Product, target: Operand) -> None:
    with Temporaries(session, list(product.operands.values())) as held:
        operands = {
            name: operand if name in ("a", "c") else held.upload(operand)
            for name, operand in product.operands.items()
        }
        product = dataclasses.replace(product, operands=operands)
        bands = _bands_of(session, product, target)
        if len(bands) > 1 and product.settings.a_recipe:
            product = _with_a_quantized(session, product, product.settings.a_recipe)
            bands = _bands_of(session, product, target)
        of_a = [
            along(product.settings.a_direction, band._replace(columns=_depth_of(product)))
            for band in bands
        ]
        banded = {"a": cut(session, product.operands["a"], of_a)}
        if "c" in operands:
            banded["c"] = cut(session, operands["c"], bands)
        outputs = cut(session, target, bands)

        def run(index: int) -> None:
            own = product.operands | {name: pieces[index] for name, pieces in banded.items()}
            _run_band(session, product, own, bands[index], outputs[index])

        session.run_all(run, range(len(bands)))


def _depth_of(product: Product) -> int:
    return along(product.settings.a_direction, product.operands["a"].whole).columns


def _bands_of(session: Session, product: Product, target: Operand) -> list[Band]:
    a = product.operands["a"]
    banded = [operand for name, operand in product.operands.items() if name in ("a", "c")]
    if any(operand.handle for operand in banded):
        return [target.whole]
    least = _LEAST_ROWS
    if a.recipe:
        plan = session.layout(a.recipe, a.shape)
        least = max(
            least,
            plan.band_rows if product.settings.a_direction == "rowwise" else plan.band_columns,
        )
    most = max(sum(operand.nbytes for operand in banded), target.nbytes)
    limit = _limit(session, product, target)
    return tile(target.whole, (least, target.whole.columns), most, limit)


def _with_a_quantized(session: Session, product: Product, recipe: Recipe) -> Product:
    """A recipe's global scale and random draws are those of the whole A."""
    a = product.operands["a"]
    if a.recipe:
        raise InvalidArgumentError("a: it is quantized already, and takes no recipe")
    resolved = session.layout(recipe, a.shape).recipe
    source = Source(session, a, only_direction(resolved, product.settings.a_direction))
    _, quantized = Memory(session).new_quantized(source.recipe, a.shape, a.dtype, None)
    quantize(session, source, Grids(source.recipe, a.whole), quantized)
    return Product(
        product.operands | {"a": quantized}, dataclasses.replace(product.settings, a_recipe=None)
    )


def _run_band(
    session: Session, product: Product, operands: dict[str, Operand], band: Band, output: Operand
) -> None:
    """Even the smallest band of a very wide A or output is larger than a message."""
    with Temporaries(session, list(operands.values())) as held:
        request = product.request(held.fit(operands, session.largest_payload), band)
        if copied_bytes(session, output, held.instance) <= session.largest_payload:
            call_into(session, "Gemm", request, output, held.instance)
        else:
            download(
                session,
                held.adopt(held.call("Gemm", request, product.settings.dtype)).handle,
                output,
            )
