import re
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from models.export import compact, qdq
from tests.support import ROOT
from tests.support.cli import without_timings
from tests.support.drills import drill
from tests.support.quantized import as_onnx, calibrated, images
from utilities.errors import RunError

PRUNED = "--dataset digits --limit_train 100 --n_epochs 2 --strategy IMP --goal_sparsity 0.7"
PTQ = "--strategy PTQ --calibration_size 30 --adaquant_steps 3 --tuning_steps 2"


def quantized_run(cli, arch, flags):
    source = cli.json(f"{PRUNED} --arch {arch}")
    return cli.json(f"{PTQ} --checkpoint {source['run_dir']} {flags}")


@cache
def exported(bits, per_channel, int8_weights=False):
    return as_onnx(calibrated(bits, per_channel=per_channel)[0], int8_weights)


def optimised_operators(content):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = "optimised.onnx"
    onnxruntime.InferenceSession(content, options)
    return Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)


def dequantized_constants(content):
    """Each as the codes, and the values that DequantizeLinear's definition gives them."""
    graph = onnx.load_from_string(content).graph
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in arrays:
            codes, scale, zero = (arrays[name] for name in node.input)
            yield codes, ((codes.T.astype(np.float32) - zero) * scale).T


@pytest.mark.parametrize(
    ("arch", "flags", "dtypes"),
    [
        ("ResNet20", "--weight_bits 4 --activation_bits 4", {"uint8", "int8"}),
        ("SimpleCNN", "--weight_bits 3 --placement inputs", {"uint8"}),
    ],
)
@pytest.mark.usefixtures("export_without_source")
@pytest.mark.drill
def test_onnx_has_the_simulations_weights_and_predictions(cli, arch, flags, dtypes):
    result = quantized_run(cli, arch, flags)
    cli.json(f"export {result['run_dir']} --output small.onnx --no_latency")
    content = Path("small.onnx").read_bytes()
    onnx.checker.check_model(content, full_check=True)
    found = [(codes, values) for codes, values in dequantized_constants(content) if codes.ndim > 1]
    assert {codes.dtype.name for codes, _ in found} == dtypes
    stored = load_file(Path(result["run_dir"], "model.safetensors"))
    masks = load_file(Path(result["run_dir"], "masks.safetensors"))
    for name, (_, values) in zip(result["quantization"]["layers"], found, strict=True):
        assert np.array_equal(values, stored[f"{name}.weight"])
        assert not values[~masks[f"{name}.weight"].numpy()].any()

    measured, final = cli.json("evaluate --checkpoint small.onnx")["final"], result["final"]
    assert measured["test"]["n_correct"] == pytest.approx(final["test"]["n_correct"], abs=4)
    assert measured["modular_sparsity"] == final["modular_sparsity"]
    if arch == "ResNet20":
        operators = optimised_operators(content)
        assert (operators["QLinearConv"], operators["QLinearAdd"], operators["QGemm"]) == (19, 9, 1)
        assert not operators.keys() & {"Conv", "FusedConv"}


@pytest.mark.parametrize(("bits", "per_channel"), [(8, False), drill(3, True)])
def test_every_layer_is_fused_and_within_a_step_and_the_check_can_fail(bits, per_channel):
    model, _ = calibrated(bits, per_channel=per_channel)
    content, batch = exported(bits, per_channel), images().contiguous()
    operators = optimised_operators(content)
    assert (operators["QLinearConv"], operators["QGemm"]) == (3, 2)
    assert not operators.keys() & {"Conv", "FusedConv", "Gemm", "Relu"}
    qdq.check_steps(model, content, batch, 1e-4)

    model.head.bias.detach().add_(0.5)
    with pytest.raises(RunError, match="logits differ"):
        qdq.check_steps(model, content, batch, 1e-4)
    model.outer.bias.detach().add_(0.5)
    with pytest.raises(RunError, match="steps off the simulation at the output of outer") as error:
        qdq.check_steps(model, content, batch, 1e-4)
    assert "--" not in str(error.value)
    with pytest.raises(RunError, match="--int8_weights"):
        qdq.check_steps(model, content, batch, 1e-4, int8_weights=True)


@pytest.mark.drill
def test_int8_weights_are_the_same_codes():
    unsigned = dequantized_constants(exported(8, False))
    signed = dequantized_constants(exported(8, False, int8_weights=True))
    for (codes, values), (signed_codes, signed_values) in zip(unsigned, signed, strict=True):
        assert (codes.dtype.name, signed_codes.dtype.name) in [("uint8", "int8"), ("int32",) * 2]
        assert np.array_equal(values, signed_values)


@pytest.mark.parametrize(
    "flags", ["--weight_bits 4", "--weight_bits 3 --placement inputs --per_channel False"]
)
@pytest.mark.usefixtures("export_without_source")
def test_compact_is_exact_and_as_small_as_reported(cli, flags):
    result = quantized_run(cli, "SimpleCNN", flags)
    report = cli.json(f"export {result['run_dir']} --output a.compact.safetensors --no_latency")
    assert report["max_logit_difference"] == 0
    payload = sum(tensor.nbytes for tensor in load_file("a.compact.safetensors").values())
    assert payload == pytest.approx(result["quantization"]["stored_bytes"], rel=0.03)
    measured = cli.json("evaluate --checkpoint a.compact.safetensors --limit_train 100")
    assert measured["weights_sha256"] == result["weights_sha256"]
    assert without_timings(measured["final"]["test"]) == without_timings(result["final"]["test"])

    manual, page = {}, (ROOT / "docs/export.md").read_text().partition("## The compact format")[2]
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.S)), manual)
    read = manual["read_compact"](manual["unpack_codes"](load_file("a.compact.safetensors")))
    stored = load_file(Path(result["run_dir"], "model.safetensors"))
    for name, layer in result["quantization"]["layers"].items():
        decoded = manual["weight_of"](read, name, layer["weight_bits"])
        assert torch.equal(decoded, stored[f"{name}.weight"])


@given(st.integers(1, 8), st.integers(0, 3000), st.floats(0, 1))
def test_codes_of_any_width_pack_and_unpack(bits, size, density):
    generator = torch.Generator().manual_seed(size)
    codes = torch.randint(2**bits, (size, 3), generator=generator, dtype=torch.uint8)
    codes *= torch.rand(size, 3, generator=generator) < density
    entries = compact.packed({"w": codes})
    assert torch.equal(compact.unpacked(entries, Path())["w"], codes)
    n_bits = min(3 * size * bits, 3 * size + bits * int(codes.count_nonzero()))
    assert sum(entry.nbytes for entry in entries.values()) <= n_bits / 8 + compact.HEADER_BYTES + 26


def test_formats_that_do_not_fit_are_refused(cli):
    run = cli.json(
        "--dataset digits --limit_train 20 --n_epochs 1 --strategy PTQ --pipeline calibrate"
    )["run_dir"]
    assert "a state_dict would not say how" in cli.refusal(f"export {run} --format state_dict")
    assert "is for the onnx of a PTQ" in cli.refusal(
        f"export {run} --format compact --int8_weights"
    )
