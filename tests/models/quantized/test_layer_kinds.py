"""Layers whose weight is computed, transposed or left in float."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from models.quantized.model import (
    Quantization,
    QuantizedModel,
    decode_weights,
    float_parts,
    with_codes,
)
from strategies.quantization.adaquant import LayerData, adaquant
from strategies.quantization.settings import AdaQuantSettings
from strategies.quantization.tuning import tune_norms
from tests.support import hard_to_quantize as networks
from tests.support.quantized import (
    SHAPE,
    calibrated,
    changed,
    codes,
    float_model,
    images,
    quantized,
)


def reasons(model):
    return {part.name: part.reason for part in float_parts(model)}


def test_the_effective_weight_is_quantized_whatever_computes_it():
    source = float_model(networks.normalised)
    source(images(2))  # with gradients, after which a layer with a hook cannot be deep-copied
    model, _ = calibrated(8, model=source)
    assert model.layer_names == ["0", "2", "3", "4", "5", "6", "9", "13"]
    assert reasons(model) == {"7": "PadsItself has a forward of its own"}
    for name, layer in model.snap_weights().quantized_layers().items():
        effective = source.get_submodule(name).weight.detach().flatten(1)
        steps = effective.abs().amax(1, keepdim=True) / 127
        torch.testing.assert_close(layer.weight.flatten(1), (effective / steps).round() * steps)
    assert "3.weight_v" in source.state_dict()


@pytest.mark.parametrize("factory", [networks.Transposed, networks.OtherDimensions])
@pytest.mark.parametrize(("placement", "per_channel"), [("deploy", True), ("inputs", False)])
def test_transposed_and_other_convolutions_are_quantized(factory, placement, per_channel):
    source = float_model(factory)
    model, _ = calibrated(8, placement, per_channel, source, activation_observer="minmax")
    assert not reasons(model) and len(model.folded_norms) == 2
    expected = source(images())
    torch.testing.assert_close(model.in_float()(images()), expected)
    assert 0 < (model(images()) - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize("observer", ["minmax", "mse"])
def test_a_transposed_weight_has_a_grid_for_each_output(observer):
    source = float_model(networks.Transposed)
    source.vector.weight.detach().mul_(10.0 ** -torch.arange(12).remainder(3))
    model, _ = calibrated(3, model=source, weight_observer=observer)
    assert codes(model)["vector"].abs().amax(0).tolist() == [3] * 12
    assert codes(model)["up"].abs().amax((0, 2, 3)).tolist() == [3] * 6


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
def test_transposed_codes_survive_norm_tuning_and_packing(placement):
    model, _ = calibrated(3, placement, model=float_model(networks.Transposed))
    before = copy.deepcopy(model)
    tune_norms(model, [images()] * 3, model.folded_norms)
    assert not changed(codes(before), codes(model))
    moved = changed(before.state_dict(), model.state_dict())
    assert {"up.weight", "grouped.bias"} <= moved and "grouped.weight" not in moved
    packed = with_codes(model)
    before.load_state_dict(packed)
    decode_weights(before, packed)
    assert not changed(before.state_dict(), model.snap_weights().state_dict())


def test_a_model_that_the_first_release_stored_gives_its_logits():
    path = Path(__file__).with_name("released") / "transposed.safetensors"
    with safe_open(path, "pt") as file:
        plan = Quantization.model_validate_json(file.metadata()["quantization"])
    model, weights = QuantizedModel(networks.Transposed(), SHAPE, plan), load_file(path)
    logits = weights.pop("logits")
    model.load_state_dict(weights)
    torch.testing.assert_close(model(images(4)), logits)
    assert reasons(model).keys() == {"up", "norm", "grouped", "grouped_norm", "tokens", "vector"}


def test_everything_in_float_is_named_with_its_reason():
    model = quantized(float_model(networks.Sequence))
    assert model.layer_names == ["rows", "head"]
    expected = {
        **{f"lstm.weight_{kind}_l0": "LSTM is a recurrent" for kind in ("ih", "hh")},
        **{
            f"gru.weight_{kind}_l0{end}": "GRU is a recurrent"
            for kind in ("ih", "hh")
            for end in ("", "_reverse")
        },
        "attention.in_proj_weight": "MultiheadAttention",
        "attention.out_proj": "MultiheadAttention",
        "places": "an embedding",
        "offsets": "a bare parameter",
        "norm": "only vectors",
    }
    assert reasons(model).keys() == expected.keys()
    assert all(cause in reasons(model)[name] for name, cause in expected.items())
    sizes = {part.name: part.n_values for part in float_parts(model)}
    assert (sizes["lstm.weight_hh_l0"], sizes["places"], sizes["norm"]) == (4 * 12 * 12, 64, 16)


def test_a_subclass_that_computes_in_its_own_way_stays_in_float():
    class Centred(nn.Conv2d):
        def _conv_forward(self, x, weight, bias):
            return super()._conv_forward(x, weight - weight.mean(), bias)

    class Scaled(networks.Conv1D):
        def forward(self, x):
            return 2 * super().forward(x)

    model = quantized(networks.around(Centred(4, 6, 1), Scaled(4, 4)))
    assert reasons(model) == {
        "2": "Centred has a forward of its own",
        "3": "Scaled has a forward of its own",
    }


def test_adaquant_fits_a_layer_whose_input_has_the_steps_first():
    class StepsFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows, self.gru, self.head = nn.Linear(8, 6), nn.GRU(6, 6), nn.Linear(6, 10)

        def forward(self, x):
            return self.head(self.gru(self.rows(x[:, 0].transpose(0, 1)))[1][0])

    source = float_model(StepsFirst)
    model, calibration = calibrated(3, model=source, batch_size=40)
    settings, mask = AdaQuantSettings(adaquant="parallel", adaquant_steps=5), torch.ones(6, 8) > 0
    fit = adaquant(LayerData(model, calibration), "rows", mask, settings, torch.Generator())
    rows = images()[:, 0]
    error = (model.rows(model.rows.site.quantizer(rows)) - source.rows(rows)).square().mean()
    assert fit["error_after"] == pytest.approx(error.item(), rel=1e-4)
