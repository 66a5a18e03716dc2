"""Many tensors at once: small ones share Batch calls, and large ones go alone, in bands."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator

from ._operands import Operand
from ._session import Session
from ._transfer import Request, Transfer
from ._wire import encode
from .errors import Error

# The server takes 4096, but also limits the fields of a request, of which an item may have 100.
_MOST_ITEMS = 1024
# More than the description of an item takes, either way.
_HEADER_BYTES = 512


@dataclasses.dataclass(frozen=True)
class Item:
    source: Operand
    target: Operand
    request: Request
    run_alone: Callable[[], object]


@contextlib.contextmanager
def in_item(index: int) -> Iterator[None]:
    try:
        yield
    except (Error, TypeError) as error:
        raise type(error)(f"item {index}: {error}") from None


def _run_batch(session: Session, method: str, items: list[Item], indices: list[int]) -> None:
    with Transfer(session) as transfer:
        requests, landings = [], []
        for index in indices:
            fields = items[index].request(transfer)
            landings.append(transfer.expect(items[index].target))
            request = encode(f"{method}Request", **fields, output_slices=landings[-1].slices)
            requests.append(encode("BatchRequest.Item", **{method.lower(): request}))
        try:
            reply = transfer.call("Batch", items=requests)
        except Error as error:
            # The server counts a batch's items from 0, and the caller all of its own.
            text = re.sub(r"^item (\d+)", lambda n: f"item {indices[int(n[1])]}", str(error))
            raise type(error)(text) from None
        for landing, item in zip(landings, reply.children["items"], strict=True):
            landing.store(item[method.lower()]["output"])


def run_many(session: Session, method: str, items: list[Item]) -> None:
    limit = session.message_bytes
    batches: list[list[int]] = []
    room = 0
    for index, item in enumerate(items):
        size = max(item.source.nbytes, item.target.nbytes) + _HEADER_BYTES
        if size > limit:
            with in_item(index):
                item.run_alone()
            continue
        if size > room or len(batches[-1]) == _MOST_ITEMS:
            batches.append([])
            room = limit
        batches[-1].append(index)
        room -= size
    session.run_all(lambda indices: _run_batch(session, method, items, indices), batches)
