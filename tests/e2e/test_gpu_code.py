"""What the emulator cannot see: the instructions that nvcc makes, with the build's own flags."""

import functools
import json
import re
import shlex
import subprocess

import pytest
from conftest import ROOT

COMMANDS = {
    entry["file"].rsplit("/", 1)[1]: entry
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text())
    if "blockscale_cuda.dir" in entry["command"]
}
pytestmark = pytest.mark.skipif(not COMMANDS, reason="built without the CUDA Toolkit")


@functools.cache
def ptx(source, chip):
    entry = COMMANDS[source]
    if f"compute_{chip}" not in entry["command"]:
        pytest.skip(f"not built for sm_{chip}")
    words = [
        word for word in shlex.split(entry["command"]) if not word.startswith("--generate-code")
    ]
    command = [
        *words[: words.index("-c")],
        f"-arch=compute_{chip}",
        "-ptx",
        entry["file"],
        "-o",
        "-",
    ]
    return subprocess.check_output(command, cwd=entry["directory"], text=True)


@pytest.mark.parametrize(
    "source", ["quantize_rows.cu", "quantize_tiles.cu", "dequantize_rows.cu", "amax.cu", "runs.cu"]
)
def test_arithmetic_is_neither_fused_nor_approximate(source):
    code = ptx(source, "90a")
    assert "div.rn.f32" in code or "rcp.rn.f32" in code
    assert not re.findall(r"\S+\.(?:ftz|approx|full)\S*", code)
    # Without a rounding mode the assembler may still fuse them.
    assert not re.findall(r"\b(?:add|sub|mul)\.f32", code)
    # Under this flag the only multiply-adds are those written as fmaf, in the FP4 cast.
    assert "--fmad=false" in COMMANDS[source]["command"]
    assert "fma.rn.f32" not in code or source.startswith("quantize")


@pytest.mark.parametrize(
    ("source", "chip", "instructions"),
    [
        (
            "quantize_rows.cu",
            "90a",
            [
                "ld.global.v4",
                "st.global.v4",
                "cvt.rn.satfinite.e4m3x2.f32",
                "cvt.rn.satfinite.e5m2x2.f32",
                "fma.rn.bf16x2",
                "max.NaN.xorsign.abs.bf16x2",
            ],
        ),
        ("quantize_rows.cu", "100a", ["cvt.rn.satfinite.e2m1x2.f32"]),
        ("quantize_rows.cu", "120a", ["cvt.rn.satfinite.e2m1x2.f32"]),
        ("dequantize_rows.cu", "100a", ["cvt.rn.f16x2.e2m1x2"]),
        ("gemm_skinny.cu", "90a", ["no_allocate.L2::128B.v4", "mma.sync.aligned.m16n8k16"]),
        ("hopper_gemm.cu", "90a", ["wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"]),
        (
            "quantize_tiles.cu",
            "90a",
            ["ld.global.v4", "st.global.v4", "cvt.rn.satfinite.e4m3x2.f32"],
        ),
        ("dequantize_rows.cu", "90a", ["st.global.v4", "cvt.rn.f16x2.e4m3x2", "cvt.rn.bf16x2.f32"]),
        ("amax.cu", "90a", ["ld.global.v4"]),
    ],
)
def test_wide_accesses_and_hardware_conversions_are_used(source, chip, instructions):
    assert [name for name in instructions if name not in ptx(source, chip)] == []
