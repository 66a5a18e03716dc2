"""Suites 3 and 11: cancellation, deadlines, shutdown and device faults at every stage of a call."""

import random
import signal
import time

from conftest import eventually
from rig import await_calls, await_idle, clean, report, seconds
from stock import Stock, encode, is_ones, quantizing


def test_a_call_may_end_at_any_stage(rig):
    # Each of a call's four waits for the device takes 10 ms.
    server = rig.server("--workers", "2", device="fake-slow")
    stock = Stock(server.address)
    chance = random.Random(0)
    requests = [encode("Quantize", **quantizing(rows)) for rows in [1, 100, 1000]]
    requests += [requests[1][:-9]]
    for _ in range(seconds(25, 1000)):
        calls = [
            stock.start("Quantize", chance.choice(requests), timeout=chance.uniform(0, 0.1))
            for _ in range(6)
        ]
        time.sleep(chance.uniform(0, 0.05))
        chance.choice(calls).cancel()
        for call in calls:
            code = call.code().name
            allowed = ["CANCELLED", "DEADLINE_EXCEEDED", "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED"]
            assert is_ones(call.result()) if code == "OK" else code in allowed
    await_idle(server)
    assert is_ones(stock.call("Quantize", **quantizing(100)))


def test_shutdown_may_come_at_any_stage(rig):
    server = rig.server("--workers", "1", "--drain-seconds", "0", device="fake-slow")
    stock = Stock(server.address)
    calls = [stock.start("Quantize", encode("Quantize", **quantizing(100))) for _ in range(100)]
    await_calls(server, 1)
    rig.stop(server)
    codes = [call.code().name for call in calls]
    assert {"OK"} < set(codes) <= {"OK", "UNAVAILABLE", "CANCELLED"}
    assert all(is_ones(call.result()) for call in calls if call.code().name == "OK")


def test_failed_allocations_fail_only_their_calls(rig):
    server = rig.server(device="fake")
    flags = "--verify --concurrency 3 --max-error-rate 1"
    jobs = ["--shape 300x2880", "--op gemm --shape 4x64x256", "--op upload --shape 64x64"]
    loads = [rig.load(server.address, f"{job} {flags} --duration 100000s") for job in jobs]
    for method in ["Quantize", "Gemm", "Release"]:
        eventually(lambda m=method: server.metric("requests_total", method=m, code="OK") > 3)
    server.process.send_signal(signal.SIGUSR1)
    eventually(lambda: server.metric("requests_total", code="RESOURCE_EXHAUSTED") > 300)
    time.sleep(seconds(0, 60))
    server.process.send_signal(signal.SIGUSR1)
    await_calls(server)
    for load in loads:
        load.send_signal(signal.SIGINT)
    assert {code for load in loads for code in report(load)["errors_by_code"]} == {
        "RESOURCE_EXHAUSTED"
    }
    await_idle(server)
    clean(rig.load(server.address, "--shape 300x2880 --verify --requests 3"))


def test_a_sticky_error_fails_its_calls_and_ends_the_process(rig):
    server = rig.server(device="fake")
    stock = Stock(server.address)
    server.process.send_signal(signal.SIGUSR2)
    eventually(lambda: stock.refusal("Quantize", **quantizing(100)).startswith("INTERNAL"))
    assert server.process.wait(120) == 1
    assert "the device has failed" in server.log.read_text()
