"""Suites 4, 5 and 6: very large payloads, careless use of shared memory, and damaged requests."""

import json
import os
import random
import struct

import numpy as np
import pytest
from conftest import succeeds
from rig import LONG, await_idle, clean, seconds
from stock import MESSAGES, Stock, encode, is_ones, ones, quantizing, sample_requests


def test_messages_either_side_of_each_size_limit(rig):
    stock = Stock(rig.server("--max-message-bytes", "8MiB").address)
    for rows in [2047, 2049, 4095]:
        assert is_ones(stock.call("Quantize", **quantizing(rows)))
    assert stock.refusal("Quantize", **quantizing(4096)).startswith("RESOURCE_EXHAUSTED")


def write_zeros_then_ones(path, rows, columns):
    """A sparse bf16 file whose last row alone is ones."""
    size = 2 * rows * columns
    entry = {"dtype": "BF16", "shape": [rows, columns], "data_offsets": [0, size]}
    header = json.dumps({"w": entry}).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.seek(size - 2 * columns, os.SEEK_CUR)
        file.write(ones(1, columns)["data"])


# Rows of 64 KiB: past the fake device's memory; either side of 2 GiB; past 4 GiB and 2^31 elements.
@pytest.mark.parametrize("rows", [4200, 32767, 32769, 65537] if LONG else [4200])
def test_a_tensor_larger_than_the_device(rig, rows):
    write_zeros_then_ones("in", rows, 32768)
    server = rig.server(device="fake")
    flags = ["--format", "mxfp8", "--server", server.address]
    succeeds("quantize", "in", "-o", "q", *flags, timeout=1200)
    with open("q", "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        begin, end = json.loads(file.read(length))["w.data"]["data_offsets"]
    codes = np.memmap("q", np.uint8, "r", 8 + length + begin, (end - begin,)).reshape(rows, -1)
    assert (codes[-1] == 0x78).all() and not codes[:-1].any()
    os.remove("q")


def test_regions_are_bounded_and_may_close_at_any_time(rig, share):
    server = rig.server(device="fake-slow")
    stock = Stock(server.address)
    chance = random.Random(0)
    size = 1 << 16
    edges = [0, 1, 2048, size - 2048, size - 1024, size - 1023, size, -1, 2**63 - 1, -(2**63)]
    codes = set()
    for _ in range(seconds(15, 500)):
        region = share(stock, size)
        with pytest.raises(PermissionError):
            os.ftruncate(region.file, 0)
        calls = []
        for _ in range(8):
            source, target = (
                [{"part": 1, "region": region.name, "offset": chance.choice(edges), "length": n}]
                for n in [2048, 1024]
            )
            fields = quantizing(1)
            fields["input"] |= {"data": b"", "slices": source}
            calls.append(
                stock.start("Quantize", encode("Quantize", **fields, output_slices=target))
            )
        chance.choice(calls).code()
        region.close()
        codes |= {call.code().name for call in calls}
    assert {"OK", "INVALID_ARGUMENT"} <= codes <= {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
    await_idle(server)
    clean(rig.load(server.address, "--shape 64x2880 --transport shared --verify --requests 3"))


def damage(message, chance):
    """Sets one number, at any depth, to an extreme."""
    field, value = chance.choice(message.ListFields())
    extreme = chance.choice([0, -1, 1, 3, 2**31 - 1, 2**31, 2**47, 2**63 - 1, -(2**63)])
    listed = hasattr(value, "extend")
    if field.message_type:
        inner = chance.choice(value) if listed else value
        if inner.ListFields():
            damage(inner, chance)
    elif field.type == field.TYPE_INT64 and listed:
        value[chance.randrange(len(value))] = extreme
    elif field.type in (field.TYPE_INT64, field.TYPE_ENUM):
        setattr(message, field.name, extreme if field.type == field.TYPE_INT64 else extreme % 8)


def test_damaged_requests_are_answered(rig):
    server = rig.server("--resident-budget-bytes", "64MiB", device="fake")
    stock = Stock(server.address)
    plain = stock.call("Upload", tensor=ones(4, 64), seal=True).handle
    nvfp4 = {"input": {"handle": plain}, "recipe": {"format": "FORMAT_NVFP4"}, "resident": {}}
    samples = sample_requests(plain, stock.call("Quantize", **nvfp4).output.handle)
    for method, fields in samples:
        stock.call(method, **fields)
    chance = random.Random(0)
    for _ in range(seconds(1000, 100_000)):
        method, fields = chance.choice(samples)
        message = MESSAGES[f"{method}Request"](**fields)
        damage(message, chance)
        request = bytearray(message.SerializeToString())
        if chance.random() < 0.3:
            request[chance.randrange(len(request))] = chance.randrange(256)
        code = stock.start(method, bytes(request)).code().name
        assert code not in ["INTERNAL", "UNKNOWN", "UNAVAILABLE", "DEADLINE_EXCEEDED"], request
