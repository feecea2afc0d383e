import copy

import numpy as np
import pytest
import torch

from strategies.quantization.tuning import (
    GridVector,
    correct_biases,
    mean_errors,
    measured_norms,
    powell_search,
    reconstructed_norms,
    tune_norms,
)
from tests.support.quantized import calibrated, changed, codes, float_model, images
from utilities.tensors import cloned


def has_hooks(model):
    return any(module._forward_hooks for module in model.modules())


def test_reconstruction_is_the_identity_and_leaves_no_hook():
    _, calibration = calibrated()
    model = calibration.reference
    expected = model(images())
    with pytest.raises(KeyError), reconstructed_norms(model, model.folded_norms) as norms:  # noqa: PT012
        assert has_hooks(model) and len(norms) == 4
        torch.testing.assert_close(model(images()), expected)
        raise KeyError
    assert not has_hooks(model)


def test_statistics_move_with_momentum():
    model, _ = calibrated(3)
    layer, folded = model.quantized_layers()["stem.0"], model.folded_norms["stem.0"]
    outputs = dict(model.values_at(images(), [layer.site.output]))[layer.site.output].detach()
    norm, share = tune_norms(model, [images()] * 5, model.folded_norms)["stem.0"], 1 - 0.9**5
    torch.testing.assert_close(norm.running_mean, folded.beta.lerp(outputs.mean((0, 2, 3)), share))
    variance = folded.gamma.square().lerp(outputs.var((0, 2, 3)), share)
    torch.testing.assert_close(norm.running_var, variance)


@pytest.mark.parametrize("per_channel", [True, False])
def test_folding_again_keeps_the_codes_and_gives_the_tuned_layers(per_channel):
    source = float_model()
    source.inner[0].weight.detach()[2] = 0
    model, _ = calibrated(3, "inputs", per_channel, source)
    before = copy.deepcopy(model)
    norms = tune_norms(model, [images()] * 30, model.folded_norms)
    assert not changed(codes(before), codes(model))
    for name, norm in norms.items():
        old, new = before.quantized_layers()[name], model.quantized_layers()[name]
        inputs = dict(before.values_at(images(), [old.site.input]))[old.site.input]
        torch.testing.assert_close(new(inputs), norm(old(inputs)), atol=1e-4, rtol=1e-4)
        assert not torch.equal(new.bias, old.bias)
        assert torch.equal(new.weight, old.weight) != per_channel
    for key in ("inner.0.bias", *["inner.0.weight_quantizer.range"] * per_channel):
        assert model.get_parameter(key)[2] == before.get_parameter(key)[2]


def test_measured_targets_leave_a_float_model_alone_even_if_its_statistics_are_stale():
    source = float_model()
    source.stem[1].running_mean += 0.3
    _, calibration = calibrated(model=source, batch_size=7)
    losses = []
    for targets in (measured_norms(calibration), calibration.reference.folded_norms):
        model = copy.deepcopy(calibration.reference)
        tune_norms(model, [images()] * 30, targets)
        losses.append(calibration.loss(model, "kl"))
    assert losses[0] < 1e-4 < 1e-2 < losses[1]


def test_mean_errors_are_over_samples_and_positions_at_any_batch_size():
    model, calibration = calibrated(3, batch_size=7)
    layer, source = model.quantized_layers()["stem.0"], float_model()
    difference = layer(layer.site.quantizer(images())) - source.stem[:2](images())
    found = mean_errors(model, calibration, ["stem.0"])["stem.0"]
    torch.testing.assert_close(found, difference.mean((0, 2, 3)))


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
def test_correction_in_order_leaves_no_mean_error(placement):
    model, calibration = calibrated(3, placement)
    assert mean_errors(model, calibration, ["head"])["head"].abs().max() > 0.02
    for name in model.layer_names:
        correct_biases(model, calibration, [name])
    for name, error in mean_errors(model, calibration, model.layer_names).items():
        half_step = model.quantized_layers()[name].bias_step() / 2 * (placement == "deploy")
        assert (error.abs() <= half_step + 1e-5).all()


def test_the_joint_correction_takes_a_share_of_errors_that_were_measured_at_once():
    model, calibration = calibrated(3, "inputs")
    before, errors = cloned(model.state_dict()), mean_errors(model, calibration, model.layer_names)
    correct_biases(model, calibration, model.layer_names, 0.1)
    for name, error in errors.items():
        torch.testing.assert_close(
            model.state_dict()[f"{name}.bias"], before[f"{name}.bias"] - error / 10
        )


@pytest.mark.parametrize(("with_weights", "length"), [(False, 8), (True, 8 + 6 + 8 + 6 + 12 + 10)])
def test_the_vector_of_grids(with_weights, length):
    model, _ = calibrated()
    vector, before = GridVector(model, with_weights), cloned(model.state_dict())
    values = vector.get()
    assert (values.dtype, len(values)) == (np.float64, length)
    assert values[0] == before["activation_quantizers.0.range"]
    vector.set(values)
    for wrong in (values[1:], np.where(np.arange(length) == 3, np.nan, values)):
        with pytest.raises(ValueError, match=f"{length} finite"):
            vector.set(wrong)
    assert not changed(before, model.state_dict())


@pytest.mark.parametrize(("kind", "n_evaluations"), [("kl", 40), ("kl", 2), ("error", 15)])
def test_powell_ends_at_the_best_that_it_saw(kind, n_evaluations):
    model, calibration = calibrated(3, activation_observer="minmax")
    vector, start = GridVector(model), calibration.loss(model, kind)
    first = vector.get()
    values = powell_search(vector, lambda: calibration.loss(model, kind), n_evaluations)
    assert len(values) == n_evaluations
    assert calibration.loss(model, kind) == min(start, *values)
    assert min(values) < 0.95 * start or n_evaluations < 40
    factors = (vector.get() / first)[first > 0]
    assert factors.min() >= 0.1 and factors.max() <= 2
    assert all(grid(torch.zeros(1)) == 0 for grid in vector.grids)
