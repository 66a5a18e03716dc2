"""numpy arrays as programs have them, and the mistakes that they make."""

import dataclasses
import pickle

import ml_dtypes
import numpy as np
import pytest
from blockscale import InvalidArgumentError, Maxima, QuantizedTensor, Recipe, Shard

from .support import BF16, same, varied


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


VIEWS = {
    "transposed": lambda x: x[0].T,
    "permuted": lambda x: x.transpose(1, 0, 2),
    "stepped": lambda x: x[:, ::2, 1::3],
    "reversed": lambda x: x[1, ::-1, ::-1],
    "broadcast": lambda x: np.broadcast_to(x[0, 0], (70, 200)),
    "fortran": np.asfortranarray,
    "read-only and unaligned": unaligned,
    "big-endian": lambda x: x.view(f"u{x.itemsize}").byteswap().view(x.dtype.newbyteorder(">")),
    "numpy scalar": lambda x: x[0, 0, 0],
}


@pytest.mark.parametrize("dtype", [BF16, np.float16, np.float32])
def test_a_view_gives_the_bytes_of_its_copy(banded, client, dtype):
    whole = varied(2, 70, 200, dtype=dtype)
    for name, view_of in VIEWS.items():
        view = view_of(whole)
        copy = whole if name == "big-endian" else np.array(view, order="C")
        expected = client.quantize(copy, "nvfp4")
        assert same(banded.quantize(view, "nvfp4"), expected), name
        assert same(client.quantize(view, "nvfp4"), expected), name
        resident = banded.upload(view)
        assert same(banded.download(resident), copy), name
        banded.release(resident)
        shard = Shard(copy.shape, 0, "fp16")
        assert same(*(banded.shard_amax(x, shard, "mxfp8").block_amax for x in (view, copy))), name


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
@pytest.mark.parametrize("format", ["mxfp8", "fp8-block"])
def test_parts_have_types_that_numpy_decodes_as_the_server_does(client, format, element):
    result = client.quantize(varied(4, 256), Recipe(format, element=element))
    scales = result.scales.astype(np.float32).repeat(32 if format == "mxfp8" else 128, 1)
    assert same(result.data.astype(np.float32) * scales, client.dequantize(result, np.float32))


def test_fp4_codes_are_bytes(client):
    result = client.quantize(varied(4, 33), "nvfp4")
    assert (result.data.dtype, result.data.shape) == (np.uint8, (4, 17))
    assert (result.scales.dtype, result.dtype) == (ml_dtypes.float8_e4m3fn, "bf16")
    assert same(pickle.loads(pickle.dumps(result)), result)


def test_a_tensor_can_be_put_together_from_stored_parts(banded):
    recipe = Recipe("fp8-block", scale_type="fp32")
    result = banded.quantize(varied(70, 300), recipe)
    data = np.asfortranarray(result.data.view(np.uint8))
    rebuilt = QuantizedTensor(recipe, [70, 300], data, result.scales.astype(">f4"))
    assert same(banded.dequantize(rebuilt), banded.dequantize(result))
    for parts, message in [
        ({"scales": result.scales.T}, r"scales is float32 \[3, 70\]; .* float32 \[70, 3\]"),
        ({"scales": result.scales.astype(np.int32)}, "scales is int32"),
        ({"data": result.data.view(ml_dtypes.float8_e5m2)}, "data is float8_e5m2"),
        ({"data": result.data[1:]}, r"data is float8_e4m3fn \[69, 300\]"),
        ({"scales": None}, "has no scales"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            banded.dequantize(dataclasses.replace(result, **parts))


def test_out_may_be_any_writable_view(banded):
    tensor = varied(70, 200, dtype=np.float32)
    result = banded.quantize(tensor, "mxfp8")
    expected = banded.dequantize(result)
    frame = np.zeros((70, 400), np.float32)
    for out in (frame[::-1, ::2], np.empty((70, 200), ">f4"), np.empty((70, 200), np.float32)):
        assert banded.dequantize(result, out=out) is out
        assert np.array_equal(out, expected)
    assert not frame[:, 1::2].any()
    again = banded.quantize(-tensor, "mxfp8", out=result)
    assert again.data is result.data
    assert same(banded.dequantize(result), -expected)


def test_out_may_lie_over_the_input(banded):
    tensor = varied(70, 200)
    expected = banded.quantize(tensor, "mxfp8")
    tail = tensor.reshape(-1).view(np.uint8)[-tensor.size :].reshape(tensor.shape)
    out = dataclasses.replace(expected, data=tail, scales=np.empty_like(expected.scales))
    banded.quantize(tensor, "mxfp8", out=out)
    assert same(tail, expected.data.view(np.uint8))


def test_a_wrong_out_is_refused(client):
    tensor = varied(4, 32)
    result = client.quantize(tensor, "mxfp8")
    with pytest.raises(InvalidArgumentError, match=r"out is bf16 \[32, 4\]; the result is"):
        client.dequantize(result, out=tensor.T)
    with pytest.raises(InvalidArgumentError, match=r"out is bf16 .* the result is fp32"):
        client.dequantize(result, "fp32", out=tensor)
    with pytest.raises(InvalidArgumentError, match="read-only"):
        client.dequantize(result, out=unaligned(tensor))
    with pytest.raises(InvalidArgumentError, match="out is Recipe"):
        client.quantize(tensor, Recipe("mxfp8", scale_rounding="floor"), out=result)


@pytest.mark.parametrize(
    "dtype", [np.float64, np.int32, np.uint16, bool, np.complex64, object, ml_dtypes.float8_e4m3fn]
)
def test_other_types_are_refused_not_cast(client, dtype):
    with pytest.raises(InvalidArgumentError, match=r"input is .*; it must be bfloat16, float16 or"):
        client.quantize(np.zeros((2, 32), dtype), "mxfp8")


def test_mistakes_are_named(client):
    tensor = varied(4, 32)
    with pytest.raises(TypeError, match="input is a list"):
        client.quantize([1.0], "mxfp8")
    with pytest.raises(ValueError, match="format is 'fp8', which is none of mxfp8, mxfp4, nvfp4"):
        client.quantize(tensor, "fp8")
    with pytest.raises(ValueError, match="stochastic_seed is -1"):
        Recipe("mxfp8", stochastic_seed=-1)
    with pytest.raises(InvalidArgumentError, match="rht") as refusal:
        client.quantize(tensor, Recipe("mxfp8", rht=True))
    assert pickle.loads(pickle.dumps(refusal.value)).code == "INVALID_ARGUMENT"
    with pytest.raises(InvalidArgumentError, match="input is not quantized"):
        client.dequantize(tensor)
    result = client.quantize(tensor, "mxfp8")
    assert QuantizedTensor("mxfp8", result.shape, **result.parts).recipe == Recipe("mxfp8")
    with pytest.raises(TypeError, match="maxima is a float; pass Maxima"):
        client.quantize(tensor, "nvfp4", maxima=4.0)
    with pytest.raises(InvalidArgumentError, match="global scales cannot be reduced"):
        Maxima.reduce([Maxima(1, as_global_scale=True)])
    with pytest.raises(InvalidArgumentError, match="quantized already"):
        client.quantize(result, "mxfp8")
    with pytest.raises(InvalidArgumentError, match="no columnwise data"):
        client.dequantize(result, direction="columnwise")
    with pytest.raises(InvalidArgumentError, match="dtype is float64"):
        client.dequantize(result, float)
    with pytest.raises(InvalidArgumentError, match="rank 17"):
        client.quantize(np.zeros((1,) * 17, np.float32), "mxfp8")
