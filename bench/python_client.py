"""Times the Python client against the C++ one, on a 256 MiB quantize through one server.

usage: python bench/python_client.py [FORMAT...]

The two take turns, so that both meet the same machine. Every Python result is checked, outside
the timing, against `blockscale quantize`.
"""

import asyncio
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import blockscale
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

BIN = Path(__file__).resolve().parents[1] / "build/bin"
SHAPE = (16384, 8192)
ROUNDS, REQUESTS = 7, 5

# blockscale-load's flags, and the share of its rate that Python must reach.
TRANSPORTS = {
    "shared memory, in place": (["--transport", "shared"], 0.8),
    "shared memory, through slots": (["--shared-bands"], 0.8),
    "TCP": ([], 0.5),
}


@contextlib.contextmanager
def serving() -> Iterator[str]:
    command = [str(BIN / "blockscale-server"), "--listen=127.0.0.1:0", "--metrics-listen=off"]
    with subprocess.Popen([*command, "--log-level=warning"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout is not None
            yield server.stdout.readline().split()[2].decode()
        finally:
            server.kill()


def expected_parts(tensor: Any, format: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        save_file({"w": tensor}, f"{folder}/in")
        command = [str(BIN / "blockscale"), "quantize", "in", "-o", "out", "--format", format]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return {name[2:]: part for name, part in load_file(f"{folder}/out").items()}


def cpp_seconds(address: str, format: str, flags: list[str]) -> float:
    command = [str(BIN / "blockscale-load"), "--server", address, "--format", format, "--json"]
    command += ["--op", "quantize", "--shape", "x".join(map(str, SHAPE)), "--warmup", "100ms"]
    report = subprocess.check_output([*command, "--requests", str(REQUESTS), *flags])
    return float(json.loads(report)["stages"][0]["latency_seconds"]["mean"])


def python_seconds(quantize: Callable[[], Any], expected: dict[str, Any]) -> float:
    """After a warm-up, and on outputs that were spoiled, so that they cannot pass twice."""
    for part in quantize().parts.values():
        part.view(np.uint8).fill(0)
    start = time.perf_counter()
    for _ in range(REQUESTS):
        result = quantize()
    seconds = (time.perf_counter() - start) / REQUESTS
    for name, part in result.parts.items():
        if not np.array_equal(part.view(np.uint8), expected[name].view(np.uint8)):
            sys.exit(f"{name} differs from the command line's")
    return seconds


def compare(address: str, tensor: Any, format: Any, transport: str, expected: Any) -> None:
    flags, target = TRANSPORTS[transport]
    shared = transport != "TCP"
    with blockscale.Client(address, shared_memory=shared) as client, asyncio.Runner() as loop:
        waiting = blockscale.AsyncClient(address, shared_memory=shared)
        out = client.quantize(tensor, format)
        ways = {"blocking": lambda: client.quantize(tensor, format, out=out)}
        if transport.endswith("in place"):
            out = client.shared_quantized(SHAPE, tensor.dtype, format)
            tensor, private = client.shared_empty(SHAPE, tensor.dtype), tensor
            tensor[...] = private
        else:
            ways["asyncio"] = lambda: loop.run(waiting.quantize(tensor, format, out=out))
            ways["new output"] = lambda: client.quantize(tensor, format)
        cpp, python = [], {way: list[float]() for way in ways}
        for _ in range(ROUNDS):
            cpp.append(cpp_seconds(address, format, flags))
            for way, quantize in ways.items():
                python[way].append(python_seconds(quantize, expected))
        loop.run(waiting.close())
    print(f"{format}, {transport}: C++ {tensor.nbytes / statistics.median(cpp) / 1e9:.2f} GB/s")
    for way, seconds in python.items():
        ratios = [theirs / ours for theirs, ours in zip(cpp, seconds, strict=True)]
        print(
            f"  {way:10} {tensor.nbytes / statistics.median(seconds) / 1e9:6.2f} GB/s  "
            f"{statistics.median(ratios):.2f} of C++ ({min(ratios):.2f} to {max(ratios):.2f}), "
            f"target {target}",
            flush=True,
        )


def main() -> None:
    tensor = np.random.default_rng(0).standard_normal(SHAPE, np.float32).astype(ml_dtypes.bfloat16)
    with serving() as address:
        for format in sys.argv[1:] or ["mxfp8", "nvfp4"]:
            expected = expected_parts(tensor, format)
            for transport in TRANSPORTS:
                compare(address, tensor, format, transport, expected)


if __name__ == "__main__":
    main()
