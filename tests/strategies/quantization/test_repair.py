"""Default quantization of models that plain 8-bit grids would ruin, against their float selves."""

import itertools
import math
from unittest import mock

import pytest
import torch
from torch import nn

import prunelab
from runners.loop.trainer import Trainer
from tests.support.drills import drill
from tests.support.own_models import net, samples
from utilities.seeding import generator_for, seeded

BRIEFLY = {"adaquant_steps": 3, "tuning_steps": 3, "bn_tuning_passes": 1}
CALIBRATE = {"pipeline": "calibrate"}
UNITS = torch.tensor([3e4, 20, 1, 0.02])


def noise(seed, *shape):
    return torch.randn(shape, generator=generator_for(seed))


@torch.no_grad()
def error(model, source, inputs):
    wanted = source.eval()(inputs)
    return float((model(inputs) - wanted).norm() / wanted.norm())


def built(factory, *arguments):
    with seeded(0):
        return factory(*arguments).eval()


class Standardising(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 24), nn.Linear(24, 3)

    def forward(self, rows):
        return self.head(self.hidden(rows / UNITS).relu())


class Masking(nn.Module):
    def __init__(self, penalty):
        super().__init__()
        self.penalty, self.mix, self.head = penalty, nn.Linear(6, 48), nn.Linear(16, 3)
        self.mix.weight.data *= 3

    def forward(self, steps):
        queries, keys, values = self.mix(steps).chunk(3, 2)
        mask = torch.where(steps.abs().amax(2) == 0, self.penalty, 0.0)
        return self.head((queries @ keys.mT / 4 + mask.unsqueeze(1)).softmax(2) @ values)


def padded(seed, n=48):
    steps = noise(seed, n, 8, 6)
    steps[::3, 5:] = 0
    return steps


def uneven(activation=nn.ReLU, groups=12):
    """The BatchNorm spreads the channels over a factor of 1,000, and the next layer undoes it."""
    model = nn.Sequential(
        *(nn.Conv2d(2, 12, 3, bias=False), nn.BatchNorm2d(12), activation(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(12, 12, 3, groups=groups, bias=False), nn.ReLU(), nn.Conv2d(12, 4, 1)),
    )
    model[1].weight.data = torch.logspace(0, 3, 12)
    model[4].weight.data /= (
        model[1].weight.data.view(groups, -1).repeat_interleave(12 // groups, 0)[..., None, None]
    )
    model[6].bias.data.zero_()
    return model


def pictures(seed, n=24):
    return noise(seed, n, 2, 9, 9)


def test_raw_inputs_are_rounded_only_after_the_model_has_prepared_them():
    model = built(Standardising)
    result = prunelab.quantize(model, noise(0, 200, 4) * UNITS, **BRIEFLY)
    assert error(result.model, model, noise(1, 50, 4) * UNITS) < 0.03
    assert not result.metrics["quantization"]["repairs"]["left_out"]


@pytest.mark.parametrize("penalty", [-1e4, -math.inf, torch.finfo().min])
@pytest.mark.parametrize("calibration", [padded(0), noise(0, 48, 8, 6)], ids=["padded", "full"])
def test_a_sum_with_a_mask_stays_in_float_and_is_named(penalty, calibration, capsys):
    model = built(Masking, penalty)
    result = prunelab.quantize(model, calibration, **BRIEFLY)
    assert error(result.model, model, padded(1)) < 0.06
    assert "the output of add" in result.metrics["quantization"]["left_in_float"]
    assert "8 bits would spoil the outputs" in capsys.readouterr().err
    layers = result.metrics["quantization"]["layers"].values()
    assert {(layer["weight_bits"], layer["activation_bits"]) for layer in layers} == {(8, 8)}


@pytest.mark.parametrize(("groups", "n_left_out"), [(12, 0), (3, 1), (1, 0)])
def test_uneven_channels_are_equalised_and_keep_their_zeros(groups, n_left_out, capsys):
    """With three groups, one quantizer still costs just over 5% of the outputs' deviation."""
    model = built(uneven, nn.ReLU, groups)
    model[4].weight.data[:, :, 0] = 0
    result = prunelab.quantize(model, pictures(0), **BRIEFLY)
    assert error(result.model, model, pictures(1)) < 0.05
    summary = result.metrics["quantization"]
    costs = summary["repairs"]["left_out"].values()
    assert (summary["repairs"]["equalised"]["0"], len(costs)) == ("4", n_left_out)
    assert all(cost < 0.06 for cost in costs)
    assert "equalised after 0" in capsys.readouterr().err
    assert not result.model.get_parameter("4.weight")[:, :, 0].any()
    assert error(result.model.in_float(), model, pictures(1)) < 0.05


def test_without_repair_the_damage_is_still_reported():
    model = built(uneven)
    result = prunelab.quantize(model, pictures(0), repair=False, **CALIBRATE)
    assert (
        min(result.metrics["quantization"]["relative_error"], 1)
        >= 0.9 * min(error(result.model, model, pictures(0)), 1)
        > 0.2
    )


def test_a_small_output_beside_a_large_one_is_kept():
    model = built(lambda: nn.Sequential(nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Conv2d(8, 2, 1)))
    for parameter in model[2].parameters():
        parameter.data[0] *= 1000
    quantized = prunelab.quantize(model, pictures(0), **CALIBRATE).model
    found, wanted = (m(pictures(1))[:, 1] for m in (quantized, model))
    assert (found - wanted).norm() / wanted.norm() < 0.05


def test_a_sum_over_a_free_axis_is_not_clipped_on_longer_inputs():
    class Counting(Standardising):
        def forward(self, steps):
            return self.head(self.hidden(steps).relu().sum(1))

    model = built(Counting)
    result = prunelab.quantize(model, noise(0, 64, 10, 4), **BRIEFLY)
    assert error(result.model, model, noise(1, 8, 100, 4)) < 0.03


def on_raw_features():
    model = nn.Sequential(nn.Linear(4, 24), nn.Tanh(), nn.Linear(24, 3))
    model[0].weight.data /= UNITS
    return model


@pytest.mark.parametrize(
    "name", ["a.compact.safetensors", pytest.param("a.onnx", marks=pytest.mark.drill)]
)
@pytest.mark.parametrize(
    ("factory", "inputs", "in_float"),
    [
        (on_raw_features, lambda seed: noise(seed, 64, 4) * UNITS, "0"),
        (lambda: uneven(nn.Hardswish), pictures, "the input of 4"),
        drill(lambda: Masking(-1e4), padded, "the output of add"),
    ],
)
def test_what_cannot_be_mended_is_left_out_in_the_files_too(factory, inputs, in_float, name):
    model = built(factory)
    result = prunelab.quantize(model, inputs(0), **BRIEFLY)
    assert in_float in result.export(name)["left_in_float"]
    loaded = prunelab.load(name, None if name.endswith("onnx") else model)
    assert max(error(m, model, inputs(1)) for m in (result.model, loaded)) < 0.08


def test_a_layer_in_float_counts_its_32_bits():
    model, rows = built(on_raw_features), noise(0, 64, 4) * UNITS
    summary = prunelab.quantize(model, rows, loss_budget=0.1, **CALIBRATE).metrics["quantization"]
    assert [layer["weight_bits"] for layer in summary["layers"].values()] == [32, 8]
    assert summary["allocation"]["cost_share"] == pytest.approx((96 * 32 + 72 * 8) / (168 * 32))
    with pytest.raises(prunelab.InputError, match="nothing can be quantized"):
        prunelab.quantize(model[:1], rows, **CALIBRATE)


@pytest.mark.parametrize("factory", [uneven, drill(lambda: uneven(nn.Hardswish))])
def test_a_repaired_run_resumes_to_the_same_weights(factory):
    def call(**options):
        return prunelab.quantize(built(factory), pictures(0), **BRIEFLY, **options)

    calls, original = itertools.count(1), Trainer._part

    def failing(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(Trainer, "_part", failing), pytest.raises(KeyboardInterrupt):
        call(out_dir="runs", checkpoint_minutes=0)
    resumed, unbroken = call(out_dir="runs").metrics, call().metrics
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert resumed["quantization"] == unbroken["quantization"]


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_sample_that_is_not_finite_changes_nothing(value, capsys):
    features = samples(300)[0]
    spoilt = torch.cat([features[:7], torch.full((1, 8), value), features[7:]])
    result = prunelab.quantize(net(), spoilt, **BRIEFLY)
    assert "leaves out 1 sample" in capsys.readouterr().err
    clean = prunelab.quantize(net(), features, **BRIEFLY)
    assert result.metrics["weights_sha256"] == clean.metrics["weights_sha256"]


@pytest.mark.parametrize(("rows", "factor"), [([7], 255), ([0, 9, 299], -1e4)])
def test_outliers_and_the_other_samples_both_stay_right(rows, factor, capsys):
    model, features = net(), samples(300)[0]
    features[rows] *= factor
    result = prunelab.quantize(model, features, **BRIEFLY)
    assert f"leave out {len(rows)} sample" in capsys.readouterr().err
    assert error(result.model, model, samples(100, 1)[0]) < 0.03
    assert error(result.model, model, features[rows]) < 0.03


def with_a_rare_class(seed):
    """The last class has 1.5% of the samples, and only its large first feature tells it."""
    rows = noise(seed, 400, 3)
    rows[:6, 0] += 70
    return rows


def rare_class_detector():
    model = nn.Sequential(nn.Linear(3, 3), nn.ReLU(), nn.Linear(3, 3, bias=False))
    model[0].weight.data = torch.tensor([[0.0, 1, 0], [0, -1, 0], [1, 0, 0]])
    model[0].bias.data, model[2].weight.data = torch.tensor([0.0, 0, -30]), torch.eye(3)
    return model


def test_a_rare_class_that_is_marked_by_a_large_feature_is_kept():
    model, unseen = rare_class_detector(), with_a_rare_class(1)
    quantized = prunelab.quantize(model, with_a_rare_class(0), **BRIEFLY).model
    assert quantized(unseen[:6]).argmax(1).tolist() == [2] * 6
    assert error(quantized, model, unseen[6:]) < 0.03


def test_a_stage_that_harms_only_the_outliers_is_undone():
    def erase_the_class(model, *_):
        model.get_parameter("0.weight").data[2] = 0

    with mock.patch("strategies.quantization.ptq.correct_biases", erase_the_class):
        result = prunelab.quantize(
            rare_class_detector(), with_a_rare_class(0), bias_correction="joint", **CALIBRATE
        )
    assert result.metrics["stages"][-1]["undone"]
    assert result.model(with_a_rare_class(1)[:6]).argmax(1).tolist() == [2] * 6


@pytest.mark.parametrize("shape", [(200, 4), (40, 5, 4)])
def test_an_offset_in_the_outputs_hides_no_damage(shape):
    model, unseen = built(on_raw_features), noise(1, *shape) * UNITS
    model[2].bias.data += torch.tensor([37.0, -122, 900])
    quantized = prunelab.quantize(model, noise(0, *shape) * UNITS, **BRIEFLY).model
    found, wanted = (m(unseen).flatten(0, -2) for m in (quantized, model))
    assert ((found - wanted).square().mean(0) / wanted.var(0)).max() < 0.01


def test_a_constant_output_needs_no_repair():
    model = net()
    model.head.weight.data[0] = 0
    result = prunelab.quantize(model, samples(200)[0], **CALIBRATE)
    assert not result.metrics["quantization"]["repairs"]["left_out"]


def test_a_slip_in_a_small_feature_is_an_outlier_too():
    rows = noise(0, 200, 4) * UNITS
    rows[3, 3] = 255 * UNITS[3]
    result = prunelab.quantize(built(Standardising), rows, **CALIBRATE)
    assert result.metrics["quantization"]["n_unfit_samples"] == 1


def test_many_large_samples_are_data_and_both_kinds_stay_right():
    model, features = net(), samples(300)[0]
    features[::5] *= 255
    result = prunelab.quantize(model, features, **CALIBRATE)
    assert result.metrics["quantization"]["n_unfit_samples"] == 0
    assert max(error(result.model, model, features[n::5]) for n in (0, 1)) < 0.1


def test_a_stored_run_from_before_the_repairs_says_so_until_it_is_redone(capsys):
    model, rows = built(on_raw_features), noise(0, 64, 4) * UNITS

    def call(**options):
        result = prunelab.quantize(model, rows, out_dir="runs", **CALIBRATE, **options)
        return error(result.model, model, rows), capsys.readouterr().err

    with mock.patch("strategies.quantization.ptq.NEWEST_VERSION", 2):
        call()
    damage, log = call()
    assert damage > 0.2 and "predates the repairs" in log and "force quantizes it anew" in log
    for damage, log in (call(force=True), call()):
        assert damage < 0.03 and "predates" not in log


def test_mostly_broken_data_is_refused():
    features = samples(20)[0]
    features[5:, 2] = math.nan
    with pytest.raises(prunelab.InputError, match="15 of the 20 calibration samples"):
        prunelab.quantize(net(), features, **CALIBRATE)
