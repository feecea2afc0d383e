import pytest
import torch

from models.quantized.layers import Form, Quantizer
from tests.support.quantized import calibrated, float_model, images


def bounds(quantizer):
    return quantizer.offset.detach(), (quantizer.offset + quantizer.range).detach()


def test_each_observer_against_its_formula():
    x = images().flatten(1)
    expected = {
        "minmax": (x.min(), x.max()),
        "mean_minmax": (x.amin(1).mean(), x.amax(1).mean()),
    }
    for observer, limits in expected.items():
        model, _ = calibrated(activation_observer=observer)
        torch.testing.assert_close(
            bounds(model.quantized_layers()["stem.0"].site.quantizer), limits
        )


def test_std_cuts_an_outlier_off_but_never_reaches_past_the_extremes():
    source = float_model()
    source.head.weight.detach()[0, 0] = 40
    model, _ = calibrated(
        placement="inputs", per_channel=False, model=source, weight_observer="std"
    )
    weight = source.head.weight.detach()
    limits = (weight.min(), weight.mean() + 6 * weight.std(correction=0))
    assert limits[1] < 40
    torch.testing.assert_close(bounds(model.head.weight_quantizer), limits)


def test_mse_finds_the_factor_that_an_exact_search_finds():
    model, calibration = calibrated(3, "inputs", activation_observer="mse", weight_observer="mse")
    layer = model.quantized_layers()["hidden.0"]
    inputs = dict(calibration.reference.values_at(images(), [layer.site.input]))[layer.site.input]

    @torch.no_grad()
    def least_error(values):
        errors, trial = [], Quantizer(3, Form.AFFINE)
        for n in range(1, 101):
            trial.cover(n / 100 * values.min(), n / 100 * values.max())
            errors.append(float((trial(values) - values).square().mean()))
        return min(errors)

    error = (layer.site.quantizer(inputs) - inputs).square().mean().item()
    assert error == pytest.approx(least_error(inputs), rel=1e-3)
    assert layer.site.quantizer.range < 0.9 * inputs.max()
    errors = (layer.weight_quantizer(layer.weight) - layer.weight).square().mean(1).tolist()
    assert errors[:3] == pytest.approx(list(map(least_error, layer.weight[:3])), rel=1e-4)


@pytest.mark.parametrize("observer", [None, "minmax", "std", "mse"])
def test_the_batch_size_does_not_matter(observer):
    models = [calibrated(batch_size=n, activation_observer=observer)[0] for n in (7, 96)]
    torch.testing.assert_close(*(model.state_dict() for model in models))


def test_relu6_caps_its_range():
    source = float_model()
    source.inner[1].weight.detach().mul_(30)
    model, _ = calibrated(model=source, activation_observer="minmax")
    grid = model.quantized_layers()["outer"].site.quantizer
    grid.range.detach().add_(1)
    model.project_grids()
    assert grid.range.item() == 6
