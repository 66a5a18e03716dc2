"""Each documented limit refuses quickly, in a server that has little memory."""

import socket

import pytest
from conftest import eventually
from stock import Stock, encode, ones, quantizing

MXFP8 = {"format": "FORMAT_MXFP8"}


@pytest.fixture
def small(start_server):
    flags = ["--memory-limit-bytes", "256MiB", "--max-handles", "3", "--max-gemm-flops", "1e9"]
    server = start_server("--device", "cpu", "--max-connections", "4", *flags)
    yield server
    assert server.status("VmHWM") < 128 << 20


def test_budgets_follow_the_memory_limit(small):
    info = Stock(small.address).call("Describe").server
    assert (info.call_budget_bytes, info.resident_budget_bytes) == (32 << 20, 64 << 20)
    assert info.max_message_bytes == 8 << 20


def test_small_requests_cannot_ask_for_much(small):
    stock = Stock(small.address)
    handle = stock.call("Quantize", **quantizing(1024), resident={}).output.handle
    square = {"handle": handle}
    plain = {"handle": stock.call("Upload", tensor=ones(1024), seal=True).handle}
    tall = {"recipe": MXFP8, "shape": [1 << 23, 0]}
    per_row = {"format": "FORMAT_NVFP4", "global_scale": "GLOBAL_SCALE_ROW"}
    empty = {"dtype": 1, "shape": [1 << 40, 0]}
    shard = {"whole_shape": [1 << 20, 1 << 20]}
    overlapping = [{"tensor": square, "first_row": 0}] * 4096
    for method, fields, expected in [
        ("Quantize", quantizing(5000), "RESOURCE_EXHAUSTED"),
        ("Quantize", {"input": {"dtype": 1, "shape": [1] * 17}, "recipe": MXFP8}, "16"),
        ("Quantize", {"input": {"dtype": 1, "shape": [1 << 40] * 2}, "recipe": MXFP8}, "2^48"),
        ("Quantize", {"input": empty, "recipe": per_row}, "OUT_OF_RANGE"),
        ("Amax", {**quantizing(1), "shard": shard}, "OUT_OF_RANGE"),
        ("Gemm", {"a": tall, "b": tall}, "OUT_OF_RANGE"),
        ("Gemm", {"a": tall, "b": tall, "resident": {}}, "OUT_OF_RANGE"),
        ("Gemm", {"a": square, "b": square}, "flops"),
        ("Gemm", {"a": square, "experts": [square] * 4097, "group_rows": [0] * 4097}, "4096"),
        ("Convert", {"pieces": overlapping, "shape": [1024, 1024]}, "flops"),
        ("Batch", {"items": [{"amax": {"input": plain}}] * 4096}, "flops"),
        ("Upload", {"tensor": {"dtype": 1, "shape": [1 << 40]}}, "RESOURCE_EXHAUSTED"),
    ]:
        assert expected in stock.refusal(method, **fields), method
    stock.call("Upload", tensor=ones(1))
    assert "limit of 3 resident tensors" in stock.refusal("Upload", tensor=ones(1))


def test_a_declared_size_is_checked_before_and_after_reading(small):
    def code(declared):
        metadata = [("blockscale-bytes", declared)]
        return Stock(small.address).start("Quantize", request, metadata).code().name

    request = encode("Quantize", **quantizing(1))
    assert code(str(len(request))) == "OK"
    assert code(str(1 << 40)) == "RESOURCE_EXHAUSTED"
    assert code("10") == code("-1") == "INVALID_ARGUMENT"


def test_connections_past_the_limit_are_closed(small):
    host, port = small.address.split(":")
    held = [socket.create_connection((host, int(port)), 30) for _ in range(5)]
    assert held[4].recv(100) == b""
    assert small.metric("connections") == 4
    for connection in held:
        connection.close()
    eventually(lambda: small.metric("connections") == 0)
    Stock(small.address).call("Describe")
