from contextlib import closing

import pytest
import torch
from scipy import stats

from strategies.quantization.adaquant import LayerData, adaquant
from strategies.quantization.settings import AdaQuantSettings
from tests.support.quantized import calibrated, changed, float_model, images
from utilities.seeding import generator_for
from utilities.tensors import cloned


def fit(model, calibration, names=None, data=None, **options):
    """Without `data`, each layer gets passes of its own."""
    options = {"adaquant": "parallel", "adaquant_steps": 30, "adaquant_weight_rate": 1e-3} | options
    settings, found = AdaQuantSettings(**{"adaquant_grid_rates": "relative"} | options), {}
    for name in names or model.layer_names:
        mask = calibration.reference.get_parameter(f"{name}.weight") != 0
        with closing(LayerData(model, calibration)) as own:
            found[name] = adaquant(data or own, name, mask, settings, generator_for(name))
    return found


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
def test_it_lowers_the_error_that_it_reports(placement):
    model, calibration = calibrated(3, placement)
    found = fit(model, calibration)
    ratios = sorted(f["error_after"] / f["error_before"] for f in found.values())
    assert ratios[2] < 0.9 and ratios[-1] <= 1

    source, layer = float_model(), model.quantized_layers()["inner.0"]
    with torch.no_grad():
        inputs = source.stem(images())
        wanted, own = source.inner(inputs), layer(layer.site.quantizer(inputs)).clamp(0, 6)
    error = (own - wanted).square().mean()
    expected = {
        "error_after": error,
        "snr": 10 * (wanted.square().mean() / error).log10(),
        "weight_kurtosis": stats.kurtosis(
            calibration.reference.get_parameter("inner.0.weight").detach().flatten(), fisher=False
        ),
    }
    for key, value in expected.items():
        assert found["inner.0"][key] == pytest.approx(float(value), rel=1e-3)


def test_a_layer_that_gets_worse_is_restored():
    model, calibration = calibrated()
    before = cloned(model.state_dict())
    found = fit(model, calibration, adaquant_weight_rate=10.0)
    assert all(f["error_after"] == f["error_before"] for f in found.values())
    assert not changed(before, model.state_dict())


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
def test_parallel_ignores_the_order_and_agrees_with_sequential_on_the_first_layer(placement):
    forward, backward, sequential = (calibrated(4, placement) for _ in range(3))
    fit(*forward, adaquant_steps=10)
    fit(*backward, adaquant_steps=10, names=backward[0].layer_names[::-1])
    fit(*sequential, adaquant_steps=10, adaquant="sequential")
    assert not changed(forward[0].state_dict(), backward[0].state_dict())
    differing = changed(forward[0].state_dict(), sequential[0].state_dict())
    assert not any(key.startswith(("stem", "activation_quantizers.0")) for key in differing)
    assert "head.weight" in differing


def test_sequential_takes_every_batch_from_the_quantized_model():
    model, calibration = calibrated(3, "inputs")
    layer = model.quantized_layers()["head"]
    inputs, targets = LayerData(model, calibration).of("head", is_sequential=True)
    assert torch.allclose(layer(layer.site.quantizer(inputs)), model(images()), atol=1e-5)
    assert torch.allclose(targets, float_model()(images()), atol=1e-4)
    assert not torch.equal(inputs, layer.site.quantizer(inputs))


def test_a_shared_quantizer_and_pruned_weights_stay_as_they_are():
    source = float_model()
    source.inner[0].weight.detach()[:, :, ::2] = 0
    model, calibration = calibrated(model=source)
    before = cloned(model.state_dict())
    fit(model, calibration, ["inner.0"])
    moved = {f"inner.0.{key}" for key in ("weight", "bias", "weight_quantizer.range")}
    assert changed(before, model.state_dict()) == moved
    assert not model.get_parameter("inner.0.weight")[:, :, ::2].any()


def test_ranges_only_moves_one_factor_for_all_channels():
    model, calibration = calibrated(3, "inputs")
    before = cloned(model.state_dict())
    found = fit(model, calibration, ["outer"], ranges_only=True, adaquant_steps=60)["outer"]
    assert found["error_after"] < found["error_before"]
    assert all("quantizer" in key for key in changed(before, model.state_dict()))
    factors = model.outer.weight_quantizer.range.detach() / before["outer.weight_quantizer.range"]
    assert factors.std() < 1e-6 < abs(factors.mean() - 1)


def test_a_failure_leaves_every_quantizer_on():
    model, calibration = calibrated()
    expected = model(images())
    failing = model.quantized_layers()["outer"].register_forward_pre_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        fit(model, calibration, ["head"], adaquant="sequential")
    assert torch.equal(model(images()), expected)


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
@pytest.mark.parametrize("mode", ["parallel", "sequential"])
def test_shared_layer_data_starts_one_pass_and_gives_the_same_model(placement, mode):
    apart, shared = (calibrated(4, placement) for _ in range(2))
    options, starts = {"adaquant": mode, "adaquant_steps": 4}, []
    fit(*apart, **options)
    for model in (shared[0], shared[1].reference):
        model.register_forward_pre_hook(lambda _model, inputs: starts.append(len(inputs[0])))
    fit(*shared, data=LayerData(*shared), **options)
    assert starts.count(32) == 3 * (2 if mode == "sequential" else 1)  # three batches
    assert not changed(apart[0].state_dict(), shared[0].state_dict())
