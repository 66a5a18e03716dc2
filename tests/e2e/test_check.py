"""`blockscale check`, on sound checkpoints with one fault put in."""

import json
from pathlib import Path

import numpy as np
import pytest
from checkpoints import CT, INDEX, LAYOUTS, config_of, decode, llama, load, save, sqnr, weights_of
from conftest import blockscale, succeeds
from ml_dtypes import bfloat16

Q, K, V, O_PROJ = (f"model.layers.0.self_attn.{x}_proj" for x in "qkvo")
DOWN = "model.layers.0.mlp.down_proj"
SOURCE = llama(layers=1)


class Checkpoint:
    def __init__(self, format, layout, source=SOURCE, config=None):
        save("src", source, config)
        succeeds("convert", "src", "-o", "model", "--format", format, "--layout", layout)
        self.tensors = load("model")
        self.config = config_of("model")
        self.section = self.config["quantization_config"]

    def check(self, *flags):
        save("model", self.tensors, self.config, shards=3)
        return check(*flags)

    def faults(self, *flags):
        return faults_of(self.check(*flags))


def check(*flags):
    result = blockscale("check", "model", "--json", *flags)
    report = json.loads(result.stdout)
    assert result.returncode == (not report["ok"]) == bool(faults_of(report))
    assert all(finding["fix"] for finding in report["findings"])
    return report


def faults_of(report):
    return {(f["kind"], f["tensor"]) for f in report["findings"] if f["severity"] == "fault"}


@pytest.mark.parametrize(("format", "layout"), LAYOUTS)
def test_faults_of_tensors(format, layout):
    model = Checkpoint(format, layout)
    assert model.check()["findings"] == []
    codes, scales = LAYOUTS[format, layout][:2]
    tensors = model.tensors
    del tensors[f"{Q}.{scales}"]
    tensors[f"{K}.{scales}"] = tensors[f"{K}.{scales}"].T.copy()
    tensors[f"gone.{scales}"] = tensors[f"{V}.{scales}"].copy()
    nan = {"fp8-block": 0x7FC00000, "nvfp4": 0x7F}.get(format, 0xFF)
    tensors[f"{DOWN}.{scales}"].view("u4" if format == "fp8-block" else "u1")[1, 2] = nan
    tensors["model.norm.weight"][3] = np.inf
    expected = {
        ("missing-scale", f"{Q}.{scales}"),
        ("misshapen-scale", f"{K}.{scales}"),
        ("orphaned-scale", f"gone.{scales}"),
        ("bad-scale", f"{DOWN}.{scales}"),
        ("non-finite", "model.norm.weight"),
    }
    if "fp8" in format:
        tensors[f"{O_PROJ}.{codes}"].view("u1")[200, 5:7] = [0xFF, 0x7F]
        expected.add(("nan-codes", f"{O_PROJ}.{codes}"))
    assert model.faults() == expected
    text = blockscale("check", "model").stdout
    assert f"fault: '{DOWN}.{scales}': 1 of its scales are NaN" in text and "at [1,2]; " in text
    assert ("2 of its codes are NaN, the first at [200,5]" in text) == ("fp8" in format)
    refusal = blockscale("convert", "model", "-o", "back", "--format=bf16")
    assert refusal.returncode == 1 and f"'{K}.{scales}': it is " in refusal.stderr


@pytest.mark.parametrize(
    ("layout", "inputs"), [(CT, "input_global_scale"), ("modelopt", "input_scale")]
)
def test_global_and_activation_scales(layout, inputs):
    model = Checkpoint("nvfp4", layout)
    overall = LAYOUTS["nvfp4", layout][2]
    Path("model/hf_quant_config.json").unlink(missing_ok=True)
    model.section["quant_algo"] = "NVFP4"
    model.section["config_groups"]["group_0"]["input_activations"] = {"dynamic": "local"}
    for name in [name for name in SOURCE if name.endswith("_proj.weight") and DOWN not in name]:
        model.tensors[name.replace("weight", inputs)] = np.float32([3 if K in name else 2])
    model.tensors[f"{V}.{overall}"] *= 2
    model.tensors[f"{O_PROJ}.{overall}"] *= 0
    report = model.check()
    assert faults_of(report) == {
        ("missing-activation-scale", f"{DOWN}.{inputs}"),
        ("sibling-activation-scales", f"{Q}.{inputs}"),
        ("sibling-scales", f"{Q}.{overall}"),
        ("bad-scale", f"{O_PROJ}.{overall}"),
    }
    (problem,) = (f["problem"] for f in report["findings"] if f["kind"] == "sibling-scales")
    assert all(module in problem for module in (Q, K, V))


@pytest.mark.parametrize(
    ("layout", "key", "head", "catching"),
    [
        ("hf", "ignored_layers", "head", ["self_attn.o_proj", "model.layers.*.self_attn.o_proj"]),
        (CT, "ignore", "re:.*head", [O_PROJ, "re:.*o_pr"]),
        ("modelopt", "ignore", "lm_h*", ["attn.o_p", "model.layers.?.*o_proj"]),
    ],
)
def test_skip_lists_match_as_in_their_loaders(layout, key, head, catching):
    model = Checkpoint("mxfp8", layout)
    model.section[key] = [head, "model.layers.0.self", "absent"] if layout != "modelopt" else [head]
    assert model.faults() == set()
    for entry in catching:
        model.section[key] = [entry]
        assert model.faults() == {
            ("skip-list", f"{O_PROJ}.weight"),
            ("skip-list", "lm_head.weight"),
        }


def test_an_unlisted_tied_head_and_a_half_quantized_group():
    model = Checkpoint("mxfp8", CT, config={"tie_word_embeddings": True})
    del model.tensors["lm_head.weight"], model.tensors[f"{K}.weight_scale"]
    model.tensors[f"{K}.weight"] = SOURCE[f"{K}.weight"]
    model.section["ignore"] = [K]
    assert model.faults() == {("skip-list", "lm_head.weight"), ("mixed-siblings", f"{K}.weight")}


def test_a_publishers_config_without_a_skip_list():
    model = Checkpoint("fp8-block", "hf", SOURCE | weights_of({"l.0.mlp.gate.weight": (8, 256)}))
    del model.section["ignored_layers"], model.section["modules_to_not_convert"]
    assert model.check()["findings"] == []


def test_scales_that_the_config_calls_powers_of_two():
    model = Checkpoint("fp8-block", "hf", weights_of({"a.weight": (8, 8), "b.weight": (8, 8)}))
    model.section["scale_fmt"] = "ue8m0"
    model.tensors["a.weight_scale_inv"][...] = 0.25
    assert model.faults() == {("config", "b.weight_scale_inv")}


def test_a_part_of_a_model_has_warnings_only():
    experts = {f"l.experts.{e}.w{w}.weight": (8, 32) for e, w in ["01", "02", "11"]}
    model = Checkpoint("nvfp4", CT, SOURCE | weights_of(experts), {"num_hidden_layers": 2})
    model.config["vocab_size"] = 65
    model.tensors = {name: array for name, array in model.tensors.items() if K not in name}
    report = model.check()
    assert report["ok"]
    expected = {"config.json", f"{K}.weight", "l.experts.1.w2"}
    expected |= {"lm_head.weight", "model.embed_tokens.weight"}
    assert {finding["tensor"] for finding in report["findings"]} == expected
    model.tensors[f"{DOWN}.weight_scale"][...] = 0
    assert model.faults() == {("bad-scale", f"{DOWN}.weight_packed")}
    save("model", {})
    Path("model/config.json").unlink()
    assert [finding["tensor"] for finding in check()["findings"]] == ["config.json", "model"]


def test_several_formats_in_one_model():
    fp8 = Checkpoint("mxfp8", CT)
    Path("model").rename("fp8")
    model = Checkpoint("nvfp4", CT)
    model.tensors = {name: array for name, array in model.tensors.items() if DOWN not in name}
    model.tensors |= {name: array for name, array in fp8.tensors.items() if DOWN in name}
    assert model.faults() == {("config", f"{DOWN}.weight")}
    group = fp8.section["config_groups"]["group_0"] | {"targets": ["re:.*down_proj"]}
    model.section["config_groups"]["group_1"] = group
    assert model.faults() == {("config-conflict", "config.json")}
    model.section["format"] = "mixed-precision"
    assert model.faults("--against", "src") == set()
    plan = json.loads(succeeds("convert", "model", "-o", "x", "--format=nvfp4", "--json"))[
        "tensors"
    ]
    assert [plan[f"{module}.weight"]["action"] for module in (Q, DOWN)] == ["relayout", "quantize"]


def test_configs_that_disagree_with_the_tensors_or_each_other():
    model = Checkpoint("nvfp4", "modelopt")
    model.section["quant_algo"] = "NVFP4"
    assert ("config-conflict", "hf_quant_config.json") in model.faults()
    del model.config["quantization_config"]
    assert model.faults() == set()
    Path("model/hf_quant_config.json").unlink()
    findings = model.check()["findings"]
    assert len(findings) == 7
    assert "nvfp4 (modelopt), but config.json has no quantization_config" in findings[0]["problem"]


def test_the_index_against_the_shards():
    save("model", SOURCE, shards=3)
    index = json.loads(Path("model", INDEX).read_text())
    places = index["weight_map"]
    places["ghost"] = places["lm_head.weight"] = places.pop("model.embed_tokens.weight")
    Path("model", INDEX).write_text(json.dumps({"weight_map": places}))
    assert faults_of(check()) == {
        ("index", "ghost"),
        ("index", "lm_head.weight"),
        ("incomplete-index", "model.embed_tokens.weight"),
        ("incomplete-index", INDEX),
    }


def test_tensor_parallel_splits():
    config = {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = Checkpoint("fp8-block", "hf", config=config)
    assert model.faults("--tensor-parallel", 1) == set()
    mlp = {f"model.layers.0.mlp.{x}_proj.weight" for x in ("gate", "up", "down")}
    assert model.faults("--tensor-parallel", 2) == {("cut-block", name) for name in mlp}
    findings = model.check("--tensor-parallel", 4)["findings"]
    fixes = {finding["tensor"]: finding["fix"] for finding in findings}
    assert fixes.keys() == mlp | {f"{Q}.weight", f"{O_PROJ}.weight"}
    assert "tensor-parallel size of 2" in fixes[f"{Q}.weight"]
    Path("model").rename("fp8")
    model = Checkpoint("mxfp4", CT)
    assert model.faults("--tensor-parallel", 4) == set()
    assert model.faults("--tensor-parallel", 8) == {("cut-block", f"{DOWN}.weight_packed")}


@pytest.mark.parametrize("layout", [CT, "modelopt"])
def test_against_the_source(layout, server):
    model = Checkpoint("nvfp4", layout)
    codes, _, overall = LAYOUTS["nvfp4", layout]
    rows = model.check("--against", "src", "--server", server.address)["sqnr"]
    assert [row["equal"] for row in rows] == [False] * 7 + [True] * 4
    measured = [row["sqnr_db"] for row in rows[:7]]
    assert measured == sorted(measured)
    for row in rows[:7]:
        decoded = decode(model.tensors, row["tensor"].removesuffix(".weight"), "nvfp4", layout)
        assert row["sqnr_db"] == pytest.approx(sqnr(SOURCE[row["tensor"]], decoded), abs=1e-6)

    model.tensors[f"{DOWN}.{overall}"] **= -1
    packed = model.tensors[f"{O_PROJ}.{codes}"]
    packed[...] = packed << 4 | packed >> 4
    del model.tensors["model.norm.weight"]
    model.tensors["lm_head.weight"] = np.zeros((3, 256), bfloat16)
    assert [finding["kind"] for finding in model.check()["findings"]] == ["inverted-scale"]
    report = model.check("--against", "src")
    assert report["sqnr"][0]["tensor"] == f"{DOWN}.weight"
    assert faults_of(report) == {
        ("inverted-scale", f"{DOWN}.{overall}"),
        ("low-sqnr", f"{O_PROJ}.{codes}"),
        ("missing-tensor", "model.norm.weight"),
        ("misshapen-weight", "lm_head.weight"),
    }


def test_names_and_patterns_stay_text():
    model = Checkpoint("mxfp8", CT)
    model.section["ignore"] += ["re:(a+)+$b", "re:(?!x)", "re:((a{1000}){1000}){1000}"]
    model.tensors["a" * 900 + "\x1b[2J\n.weight_scale"] = np.zeros((2**40, 0), np.uint8)
    report = model.check()
    assert [finding["kind"] for finding in report["findings"]] == ["orphaned-scale"] + [
        "skip-list"
    ] * 2
    assert "\x1b" not in blockscale("check", "model").stdout
