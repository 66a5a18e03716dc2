"""Times `blockscale convert` on generated 4 GB checkpoints, beside `cp -r` and llm-compressor.

Usage: python bench/convert.py SCRATCH_FOLDER [FORMAT ...]
Run it in the environment that scripts/test-models makes. It needs 12 GB in the folder.
"""

import contextlib
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from llmcompressor import model_free_ptq
from safetensors.torch import save_file

BLOCKSCALE = Path(__file__).resolve().parent.parent / "build/bin/blockscale"
SCHEMES = {"fp8-block": "FP8_BLOCK", "mxfp8": "MXFP8", "mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16"}
SHARDS = 9
REPEATS = 3


def generate(folder: Path, layers: int, hidden: int, inner: int, kv: int) -> None:
    """A Llama's layers in bf16. Each tensor is another stretch of one pool of normal values."""
    shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (hidden, hidden),
        "self_attn.k_proj": (kv, hidden),
        "self_attn.v_proj": (kv, hidden),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    pool = (torch.randn(hidden * inner + layers * len(shapes)) * 0.02).bfloat16()
    folder.mkdir()
    places: dict[str, str] = {}
    for shard in range(SHARDS):
        file = f"model-{shard + 1:05}-of-{SHARDS:05}.safetensors"
        tensors = {}
        for layer in range(shard, layers, SHARDS):
            for module, shape in shapes.items():
                name = f"model.layers.{layer}.{module}.weight"
                tensors[name] = pool[len(places) :][: torch.Size(shape).numel()].view(shape).clone()
                places[name] = file
        save_file(tensors, folder / file, {"format": "pt"})
    index = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"}))
    size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"\n{len(places)} tensors, {size / 1e9:.2f} GB", flush=True)


def seconds_of(output: Path, work: Callable[[], object]) -> float:
    shutil.rmtree(output, ignore_errors=True)
    subprocess.run(["sync"], check=True)
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def held_bytes(client: int) -> int:
    """The anonymous memory of a client and its server, and what they share, counted once."""

    def field(process: int | str, name: str) -> int:
        found = re.search(rf"{name}:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
        return int(found[1]) << 10 if found else 0

    with contextlib.suppress(OSError):
        servers = Path(f"/proc/{client}/task/{client}/children").read_text().split()
        return field(client, "RssShmem") + sum(field(p, "RssAnon") for p in [str(client), *servers])
    return 0


def measure(source: Path, output: Path, format: str, with_peer: bool) -> None:
    peak = 0

    def convert() -> None:
        nonlocal peak
        command = [str(BLOCKSCALE), "convert", str(source), "-o", str(output), "--format", format]
        quiet = subprocess.DEVNULL
        with subprocess.Popen([*command, "--device", "cpu"], stdout=quiet, stderr=quiet) as process:
            while process.poll() is None:
                peak = max(peak, held_bytes(process.pid))
                time.sleep(0.01)
        assert process.returncode == 0

    def copy() -> None:
        subprocess.run(["cp", "-r", "--reflink=never", source, output], check=True)

    rounds = [(seconds_of(output, copy), seconds_of(output, convert)) for _ in range(REPEATS)]
    copying, ours = map(statistics.median, zip(*rounds, strict=True))
    check = [str(BLOCKSCALE), "check", str(output), "--against", str(source), "--json"]
    worst = json.loads(subprocess.check_output(check))["sqnr"][0]["sqnr_db"]
    line = f"{format:9} {ours:5.2f} s, {peak >> 20} MiB, worst SQNR {worst:.1f} dB"
    line += f"; cp {copying:.2f} s (ours takes {ours / copying:.2f}x)"
    if with_peer:
        peer = seconds_of(
            output, lambda: model_free_ptq(source, output, SCHEMES[format], device="cpu")
        )
        line += f"; llm-compressor {peer:.1f} s (ours is {peer / ours:.1f}x faster)"
    print(line, flush=True)


def main() -> None:
    scratch, *formats = sys.argv[1:]
    for sizes in [(9, 4096, 14336, 1024), (90, 1280, 4608, 256)]:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            source = Path(folder, "source")
            generate(source, *sizes)
            for format in formats or SCHEMES:
                measure(source, Path(folder, "output"), format, with_peer=sizes[0] == 9)


if __name__ == "__main__":
    main()
