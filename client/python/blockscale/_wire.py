"""The API's messages, with payloads kept out of protobuf, which would copy each several times.

A request is protobuf's small header followed by length-delimited fields that refer to the caller's
memory. A reply is split so that its `bytes` and `repeated float` fields are views of the message.
"""

import functools
from collections.abc import Iterator
from importlib import resources
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.descriptor import FieldDescriptor

from .errors import InternalError, InvalidArgumentError

SERVICE = "blockscale.v1.Blockscale"

# A pool of our own, so that a program may also have stubs generated from the same files.
_POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    resources.files("blockscale").joinpath("api.binpb").read_bytes()
).file:
    _POOL.Add(_file)

_DELIMITED = 2
_FIXED_BYTES = {1: 8, 5: 4}


@functools.cache
def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"blockscale.v1.{name}"))


@functools.cache
def enum_names(enum: str) -> tuple[str, ...]:
    """By number, as the command line spells them: FORMAT_FP8_BLOCK is fp8-block."""
    values = _POOL.FindEnumTypeByName(f"blockscale.v1.{enum}").values
    prefix = values[0].name.removesuffix("UNSPECIFIED")
    joiner = "_" if enum == "Part" else "-"
    return tuple(value.name.removeprefix(prefix).lower().replace("_", joiner) for value in values)


def enum_number(enum: str, name: str, field: str = "") -> int:
    names = enum_names(enum)[1:]
    if name not in names:
        raise InvalidArgumentError(
            f"{field or enum.lower()} is {name!r}, which is none of {', '.join(names)}"
        )
    return names.index(name) + 1


class Encoded:
    """The bytes of a message or of a payload, in contiguous pieces that are joined only once."""

    def __init__(self, chunks: list[Any], size: int) -> None:
        self.chunks = chunks
        self.size = size


def _varint(value: int) -> bytes:
    digits = bytearray()
    while value > 0x7F:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    digits.append(value)
    return bytes(digits)


def encode(message: str, /, **fields: Any) -> Encoded:
    """Fields that are `Encoded`, or lists of those, are not copied. None leaves a field unset."""
    kind = message_class(message)
    header = {}
    chunks: list[Any] = []
    size = 0
    for name, value in fields.items():
        items = value if type(value) is list else [value]
        if not items or type(items[0]) is not Encoded:
            header[name] = value
            continue
        tag = _varint(kind.DESCRIPTOR.fields_by_name[name].number << 3 | _DELIMITED)
        for item in items:
            prefix = tag + _varint(item.size)
            chunks += [prefix, *item.chunks]
            size += len(prefix) + item.size
    start = kind(**header).SerializeToString()
    return Encoded([start, *chunks], len(start) + size)


def _read_varint(data: memoryview, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] > 0x7F:
        value |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    return value | data[at] << shift, at + 1


def _walk(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's tag, all its bytes, and its contents."""
    end = 0
    while (start := end) < len(data):
        tag, at = _read_varint(data, start)
        if tag & 7 == _DELIMITED:
            length, at = _read_varint(data, at)
            end = at + length
        else:
            end = at + _FIXED_BYTES[tag & 7] if tag & 7 else _read_varint(data, at)[1]
        yield tag, data[start:end], data[at:end]


@functools.cache
def _bulky_fields(message: str) -> dict[int, tuple[str, str]]:
    """By tag, the name of each field that is a payload or holds one, and its type if a message."""
    fields = {}
    for field in message_class(message).DESCRIPTOR.fields:
        inner = ""
        if field.message_type is not None:
            inner = field.message_type.full_name.removeprefix("blockscale.v1.")
        # Of floats, only a packed list has this tag.
        is_payload = field.type in (FieldDescriptor.TYPE_BYTES, FieldDescriptor.TYPE_FLOAT)
        if is_payload or (inner and inner != "Recipe" and _bulky_fields(inner)):
            fields[field.number << 3 | _DELIMITED] = field.name, inner
    return fields


class Reply:
    """`payloads` and `children`, by field name, are what `header` leaves out."""

    def __init__(self, message: str, data: memoryview) -> None:
        self.payloads: dict[str, memoryview] = {}
        self.children: dict[str, list[Reply]] = {}
        bulky = _bulky_fields(message)
        rest = []
        for tag, whole, contents in _walk(data):
            if tag not in bulky:
                rest.append(whole)
                continue
            name, inner = bulky[tag]
            if inner:
                self.children.setdefault(name, []).append(Reply(inner, contents))
            else:
                self.payloads[name] = contents
        self.header: Any = message_class(message).FromString(b"".join(rest))

    def __getitem__(self, name: str) -> "Reply":
        return self.children[name][0]

    def payload(self, name: str, size: int) -> memoryview:
        payload = self.payloads.get(name, memoryview(b""))
        if len(payload) != size:
            raise InternalError(f"the server sent {len(payload)} bytes of {name}, not {size}")
        return payload
