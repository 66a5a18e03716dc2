"""Bad input gets an error that names the cause, a non-zero exit and no output."""

import json
import socket
from pathlib import Path

import numpy as np
import pytest
from conftest import blockscale, normal, succeeds
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


def refused(*arguments, naming, **options):
    before = {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}
    result = blockscale(*arguments, **options)
    assert result.returncode > 0
    for text in [naming] if isinstance(naming, str) else naming:
        assert text in result.stderr
    assert {path: path.read_bytes() for path in Path().iterdir() if path.is_file()} == before


def raw_file(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape, begin, end, dtype="BF16"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("contents", "naming"),
    [
        (b"", "truncated"),
        (raw_file({"w": entry([2, 2], 0, 8)})[:20], "truncated"),
        (raw_file({"w": entry([2, 2], 0, 8)}, bytes(7)), "tensor 'w': the file is truncated"),
        (
            raw_file({"w": entry([2, 2], 0, 6)}, bytes(6)),
            "tensor 'w': its data has 6 bytes; BF16 [2,2] needs 8",
        ),
        (
            raw_file({"w": entry([2**32, 2**32], 0, 0)}),
            "tensor 'w': shape [4294967296,4294967296] overflows",
        ),
        (raw_file({"w": entry([-1, 2], 0, 0)}), "tensor 'w': shape is not"),
        (raw_file({"w": entry([2], 0, 4, "BF17")}, bytes(4)), "dtype 'BF17'"),
        (raw_file({"w": 3}), "tensor 'w': it has no dtype"),
        (raw_file({"v": entry([1, 2], 0, 4), "w": entry([1, 2], 2, 6)}, bytes(6)), "overlaps"),
        (raw_file({"w": entry([1, 2], 0, 4)}, bytes(5)), "belong to no tensor"),
        (raw_file(b'{"w": {}, "w": {}}'), "'w' twice"),
        (raw_file(b'{"w": ' + b"[" * 10**6), "nested"),
        (raw_file(b'{"\xff": 1}'), "not valid JSON"),
        (raw_file({"a\n\x1b[2J": 3}), r"'a\n\033[2J'"),
        (
            raw_file({"w": entry([1, 1], 0, 2), "w.data": entry([1], 2, 4)}, bytes(4)),
            "two tensors called 'w.data'",
        ),
        (
            raw_file({"bias": entry([2], 0, 4)}, bytes(4)),
            "no unquantized bf16, fp16 or fp32 tensor of rank 2",
        ),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"PK\x03\x04\x00\x00\x08\x08", "pickle"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(contents, naming):
    Path("in").write_bytes(contents)
    refused("quantize", "in", "-o", "out", "--format", "mxfp8", naming=naming)


@pytest.mark.parametrize(
    ("options", "naming"),
    [
        ("--format int4", "format: 'int4' is not one of"),
        ("--format mxfp8 --frobnicate", "--frobnicate"),
        ("--format mxfp8 --block 128x128", "block 128x128 does not fit format mxfp8"),
        ("--format mxfp8 --amax 1", "--amax is for nvfp4"),
        ("--format nvfp4 --amax -1", "amax holds -1"),
        ("--format mxfp8 --tensors steps", "--tensors 'steps' matches no"),
        ("--format mxfp8 --device tpu", "device 'tpu'"),
        ("--format mxfp8 --device hip", "device hip: "),
        ("--format mxfp8 --device cpu --server 127.0.0.1:1", "does not fit --server"),
    ],
)
def test_bad_options(weights, options, naming):
    refused("quantize", "in.safetensors", "-o", "out", *options.split(), naming=naming)


@pytest.mark.parametrize(("value", "name"), [(np.nan, "NaN"), (-np.inf, "Inf")])
def test_non_finite_values_keep_the_old_output_and_the_server(server, value, name):
    tensor = normal(2, 600, 1000)
    tensor[1, 500, 7] = value
    save_file({"a": normal(4, 4), "layer.weight": tensor}, "in")
    Path("out").write_text("old")
    command = (
        "quantize",
        "in",
        "-o",
        "out",
        "--force",
        "--format",
        "nvfp4",
        "--server",
        server.address,
    )
    refused(*command, naming=f"tensor 'layer.weight': input has {name} at [1,500,7]")
    succeeds(*command, "--non-finite", "propagate")
    assert "layer.weight.data" in load_file("out")


def test_paths(weights):
    quantize = ("quantize", "--format", "mxfp8")
    refused(*quantize, "absent", "-o", "out", naming="cannot open 'absent': No such file")
    refused(*quantize, ".", "-o", "out", naming="is a folder")
    refused(*quantize, "in.safetensors", "-o", "in.safetensors", naming="--force")
    refused(*quantize, "in.safetensors", "-o", "absent/out", naming="cannot write 'absent/out'")
    refused(*quantize, "in.safetensors", "-o", ".", "--force", naming="must be a regular file")


def test_no_room_for_the_output(weights):
    command = ["quantize", "in.safetensors", "-o", "out", "--format", "mxfp8"]
    refused(*command, naming=["cannot reserve", "too large"], under=["prlimit", "--fsize=1000"])


@pytest.mark.parametrize("redirect", ['"$@" >/dev/full', 'prlimit --fsize=10 "$@" >report'])
def test_no_room_for_the_report(redirect):
    result = blockscale("info", "--json", under=["sh", "-c", redirect, "sh"])
    assert result.returncode == 1 and "cannot write to standard output" in result.stderr


@pytest.mark.parametrize("listens", [False, True])
def test_no_server(weights, listens):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        if listens:
            silent.listen()
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        command = (
            "quantize",
            "in.safetensors",
            "-o",
            "out",
            "--format",
            "mxfp8",
            "--timeout",
            "0.5",
        )
        refused(*command, "--server", address, naming=f"no answer from a server at '{address}'")


def test_damaged_quantized_files(weights):
    succeeds("quantize", "in.safetensors", "-o", "q", "--format", "mxfp8")
    tensors = load_file("q")
    with safe_open("q", "numpy") as file:
        metadata = file.metadata()

    def dequantize(changed_tensors, changed_metadata, naming):
        save_file(changed_tensors, "damaged", changed_metadata)
        refused("dequantize", "damaged", "-o", "out", naming=naming)

    dequantize(
        {name: t for name, t in tensors.items() if name != "v.scales"},
        metadata,
        "tensor 'v': 'v.scales' is missing",
    )
    dequantize(
        tensors | {"v.scales": tensors["v.scales"][:, :1].copy()}, metadata, "needs U8 [50,3]"
    )
    dequantize(tensors, metadata | {"blockscale.version": "2"}, "format version '2'")
    dequantize(tensors, None, "no tensor that `blockscale quantize` wrote")


def test_gemm_operands(weights):
    save_file({"x": normal(2, 64)}, "x")
    succeeds("quantize", "x", "-o", "xq", "--format", "mxfp8")
    succeeds("quantize", "in.safetensors", "-o", "q", "--format", "mxfp8")
    refused("gemm", "xq", "q", "-o", "out", naming="choose one, as in --b 'v'")
    refused("gemm", "xq", "q", "--b", "u", "-o", "out", naming="tensor called 'u'")
    refused("gemm", "xq", "q", "--b", "v", "-o", "out", naming="tensors 'x' and 'v': K differs")
