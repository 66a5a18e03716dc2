"""Suites 1 and 2: a mixed load among misbehaving clients, after which nothing has grown."""

import os
import random
import signal
import threading
import time
from pathlib import Path

from conftest import eventually
from rig import await_calls, await_idle, clean, seconds
from stock import Stock, encode, ones, quantizing

# Resident tensors are set up last, so that they do not expire before the load begins.
WORKLOAD = """
--op quantize --shape 2x1024 --weight 4
--op quantize --shape 600x2048 --format nvfp4 --columnwise transposed
--op quantize --shape 256x2880 --format fp8-block --transport shared
--op quantize --shape 16x64 --format mxfp4 --batch 32
--op upload --shape 600x2048
--op gemm --shape 16x128x2880 --weight 2
--op dequantize --shape 64x2880 --transport resident
"""


def misbehave(rig, server, chance):
    stock = Stock(server.address)
    request = encode("Quantize", **quantizing(chance.choice([1, 200, 2000])))
    calls = [stock.start("Quantize", request, timeout=chance.uniform(0, 0.03)) for _ in range(4)]
    calls += [stock.start("Quantize", request) for _ in range(4)]
    time.sleep(chance.uniform(0, 0.01))
    for call in calls:
        call.cancel()
    stock.call("Upload", tensor=ones(64))
    silent = threading.Event()
    stalled = stock.stream("Quantize", iter(silent.wait, True))

    transport = chance.choice(["socket", "shared", "resident"])
    victim = rig.load(server.address, f"--shape 1024x2048 --concurrency 2 --transport {transport}")
    time.sleep(chance.uniform(0.1, 0.4))
    victim.send_signal(signal.SIGSTOP)
    time.sleep(chance.uniform(0, 0.4))
    victim.kill()
    victim.communicate()
    stalled.cancel()
    silent.set()
    stock.channel.close()


def soak(rig, server, duration):
    load = rig.load(server.address, "--workload mix --verify --rate 40 --duration 100000s")
    await_calls(server)
    chance = random.Random(duration)
    end = time.monotonic() + duration
    rounds = 0
    while time.monotonic() < end:
        misbehave(rig, server, chance)
        rounds += 1
    result = clean(load, interrupt=True)
    assert result["verified"] == result["requests"]
    await_idle(server)
    eventually(lambda: server.metric("connections") == 0)
    return f"{result['requests']} verified requests, {rounds} rounds of misbehaviour"


def test_memory_descriptors_and_handles_return_to_their_baseline(rig, monkeypatch):
    def descriptors():
        return len(os.listdir(f"/proc/{server.process.pid}/fd"))

    def memory():
        """Without idle staging buffers and each thread's GEMM panels, which have their bounds."""
        kept = sum(server.metric("memory_bytes", pool=pool) for pool in ["staging", "panels"])
        return server.metric("heap_bytes") - kept

    # Blocks in a thread's cache would count as in use.
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    Path("mix").write_text(WORKLOAD)
    server = rig.server("--resident-ttl-seconds", str(seconds(8, 30)))
    files, before, resident = descriptors(), memory(), server.status("RssAnon")
    summary = soak(rig, server, seconds(2, 1200 if rig.plain else 120))
    print(summary)
    eventually(lambda: descriptors() <= files)
    print(f"descriptors {files} to {descriptors()}; heap {before} to {memory()}")
    assert server.metric("memory_bytes", pool="staging") <= 64 << 20
    threads = len(os.listdir(f"/proc/{server.process.pid}/task"))
    assert 0 < server.metric("memory_bytes", pool="panels") <= threads * (2 << 20)
    # The sanitizers keep freed memory, and check for leaks at exit.
    if rig.plain:
        eventually(lambda: memory() < before + (2 << 20))
        eventually(lambda: server.status("RssAnon") < resident + (128 << 20))
    print(f"anonymous memory {resident} to {server.status('RssAnon')}")
