import copy

import pytest
import torch
from torch import nn

from models.description import ModelDescription, build_model
from models.quantized.layers import Form
from models.quantized.model import Quantization, QuantizedModel
from tests.support.quantized import calibrated, changed, float_model, images, quantized
from utilities.errors import InputError


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.read_twice = nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4)
        self.second = nn.Conv2d(4, 4, 1)
        self.batch_only = nn.BatchNorm2d(4, track_running_stats=False)
        self.twice, self.up = nn.Conv2d(4, 4, 1), nn.ConvTranspose2d(4, 4, 1)
        self.on_rows, self.across = nn.Linear(64, 4), nn.BatchNorm1d(4)
        self.borrowed, self.head = nn.Linear(16, 16), nn.Linear(16, 10)

    def forward(self, x, mask=None):
        x = self.first(x)
        x = self.batch_only(self.second(self.read_twice(x) + x))
        x = self.across(self.on_rows(self.up(self.twice(self.twice(x))).flatten(2)))
        x = nn.functional.linear(x.flatten(1), self.borrowed.weight)
        return self.head(x if mask is None else x * mask)


@pytest.mark.parametrize("placement", ["deploy", "inputs"])
def test_folding_keeps_the_outputs_and_leaves_the_source_alone(placement):
    source = float_model().train()
    before = copy.deepcopy(source.state_dict())
    model = quantized(source, placement)
    assert source.training and source.stem[2].inplace and not changed(before, source.state_dict())
    assert (source.stem[1].weight < 0).any()
    assert list(model.folded_norms) == ["stem.0", "inner.0", "outer", "hidden.0"]
    assert not model.left_in_float
    expected = source.eval()(images())
    assert (model.in_float()(images()) - expected).abs().max() < 1e-5 * expected.abs().max()


def test_the_graph_decides_activations_readers_and_widths():
    model = quantized(float_model())
    layers = model.quantized_layers()
    activations = [type(layer.site.activation) for layer in layers.values()]
    assert activations == [nn.ReLU, nn.ReLU6, nn.Identity, nn.ReLU, nn.Identity]
    readers = [["stem.0"], ["inner.0", None], ["outer"], [None], ["hidden.0"], ["head"]]
    assert [sorted(r, key=lambda name: name is None) for r in model.quantizer_readers] == readers
    model.set_bits(dict.fromkeys(layers, (3, 5)))
    grids = list(model.tensor_quantizers().values())
    assert [grid.bits for grid in grids] == [5, 8, 5, 8, 5, 5]
    assert [grid.form is Form.AFFINE for grid in grids] == [True, False, False, True, False, False]
    assert [grid.ceiling == 6 for grid in grids] == [False, False, True, False, False, False]
    assert {layer.weight_quantizer.bits for layer in layers.values()} == {3}

    paper = quantized(float_model(), "inputs")
    assert paper.quantizer_readers == [[name] for name in layers]


def test_what_stays_in_float_is_named_with_the_reason():
    model = quantized(float_model(Awkward), version=1)
    assert model.layer_names == ["first", "second", "on_rows", "head"]
    reasons = {
        "twice": "used more than once",
        "up": "ConvTranspose2d",
        "borrowed": "without calling",
        "read_twice": "not the only reader of first",
        "batch_only": "no running statistics",
        "across": "another axis",
    }
    assert model.left_in_float.keys() == reasons.keys()
    assert all(reason in model.left_in_float[name] for name, reason in reasons.items())


def test_a_model_that_tracing_would_change_is_refused():
    class Branching(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) if x.sum() > 0 else x.flatten(1)

    with pytest.raises(InputError, match=r"Branching cannot be traced.*control flow"):
        quantized(Branching(64, 64))
    hooked = float_model()
    hooked.register_forward_hook(lambda _module, _inputs, logits: 2 * logits)
    with pytest.raises(InputError, match="other logits once it is traced"):
        quantized(hooked)
    with pytest.raises(InputError, match=r"No layer .* can be quantized \(0: ConvTranspose2d"):
        quantized(nn.Sequential(nn.ConvTranspose2d(1, 1, 1), nn.Flatten()), version=1)


@pytest.mark.parametrize(
    ("arch", "n_layers", "n_folded"),
    [("timm:mobilenetv2_035", 53, 52), ("timm:vit_tiny_patch16_224", 50, 0)],
)
@pytest.mark.drill
def test_models_from_timm(arch, n_layers, n_folded):
    shape, plan = (3, 32, 32), Quantization(placement="deploy", per_channel=True)
    description = ModelDescription(
        arch=arch, input_shape=shape, class_names=("a", "b"), mean=(0,) * 3, std=(1,) * 3
    )
    model = QuantizedModel(build_model(description), shape, plan)
    assert (len(model.layer_names), len(model.folded_norms)) == (n_layers, n_folded)
    assert not model.left_in_float


def test_a_deployed_layer_is_integer_arithmetic():
    model, _ = calibrated(bits=4)
    layer = model.quantized_layers()["hidden.0"]
    grid = layer.site.quantizer
    inputs = dict(model.values_at(images(), [layer.site.input]))[layer.site.input]
    scale = (grid.step() * layer.weight_quantizer.step()).detach().double()
    products = grid.codes(inputs).long() @ layer.weight_quantizer.codes(layer.weight).long().T
    accumulated = products + (layer.bias.double() / scale).round().long()
    assert torch.equal((layer(inputs).double() / scale).round().long(), accumulated)
    assert ((layer(inputs) / scale) - accumulated).abs().max() < 1e-2


def test_a_bias_always_fits_an_int32():
    source = float_model()
    source.head.weight.detach()[0] = 1e-12
    source.head.bias.detach()[0] = 50
    model, _ = calibrated(bits=8, model=source)
    assert (model.head.bias / model.head.bias_step()).abs().max() < 2**31
    assert model(images())[:, 0].tolist() == pytest.approx([50] * 96)


def test_it_has_no_training_mode_and_snapping_changes_no_output():
    model, _ = calibrated()
    expected = model(images())
    assert torch.equal(copy.deepcopy(model).train().snap_weights()(images()), expected)
    assert not any(module.training for module in model.train().modules())
