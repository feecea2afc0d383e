"""Rows times matrices must be what the layer itself computes."""

import pytest
import torch
from torch import nn

from models.structure.layers import prunable
from strategies.pruning.one_shot.matrices import as_matrices, from_matrices, input_rows, site_of
from tests.support.weight_layers import Conv1D
from utilities.calls import Arguments


def product(layer, key, *inputs, most=10_000):
    """As (rows, outputs)."""
    weight = prunable(layer)[key]
    site = layer.get_submodule(site_of(layer, weight))
    matrices = as_matrices(weight, weight.form.value())
    assert from_matrices(weight, matrices).equal(weight.form.value())
    rows = input_rows(weight, site, Arguments(inputs), most, seed=0)
    return (rows @ matrices.mT).transpose(0, 1).flatten(1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv1d(4, 6, 3, stride=2, padding=2, dilation=2, groups=2), (2, 4, 9)),
        (nn.Conv2d(3, 3, (2, 3), padding="same", groups=3, padding_mode="reflect"), (2, 3, 5, 4)),
        (nn.Conv3d(2, 3, 2, stride=(1, 2, 1), padding=(0, 1, 1)), (1, 2, 3, 4, 3)),
        (nn.ConvTranspose1d(2, 3, 2, stride=3, padding=2), (2, 2, 5)),
        (nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), 1, (1, 2), groups=2, dilation=2), (2, 4, 3, 4)),
    ],
    ids=str,
)
def test_convolutions(layer, shape):
    images = torch.randn(shape)
    expected = layer(images).movedim(1, -1).flatten(0, -2) - layer.bias
    torch.testing.assert_close(product(layer, "weight", images), expected)
    some = product(layer, "weight", images, most=5)
    assert len(some) == 5 and torch.cdist(some, expected).amin(1).max() < 1e-2


@pytest.mark.parametrize(
    ("layer", "widths"),
    [(nn.Linear(3, 4), [3]), (Conv1D(4, 3), [3]), (nn.Bilinear(3, 2, 4), [3, 2])],
)
def test_linear_layers(layer, widths):
    inputs = [torch.randn(2, 5, width) for width in widths]
    expected = layer(*inputs).flatten(0, 1) - layer.bias
    torch.testing.assert_close(product(layer, "weight", *inputs), expected)


def test_attention():
    layer, inputs = nn.MultiheadAttention(4, 2), torch.randn(3, 5, 2, 4).unbind()
    expected = layer(*inputs)[0].flatten(0, 1) - layer.out_proj.bias
    torch.testing.assert_close(product(layer, "out_proj.weight", *inputs), expected)
    pairs = zip(inputs, layer.in_proj_weight.chunk(3), strict=True)
    projected = torch.cat([part.flatten(0, 1) @ weight.T for part, weight in pairs], 1)
    torch.testing.assert_close(product(layer, "in_proj_weight", *inputs), projected)


def test_a_recurrent_stack():
    layer, sequence = nn.LSTM(3, 4, 2, bidirectional=True), torch.randn(5, 2, 3)
    state = torch.randn(4, 2, 4), torch.randn(4, 2, 4)
    first = nn.LSTM(3, 4, bidirectional=True)
    first.load_state_dict(layer.state_dict(), strict=False)
    below = first(sequence, tuple(part[:2] for part in state))[0].flatten(0, 1)
    backward = layer(sequence, state)[0].flatten(0, 1)[:, 4:]
    for key, rows in {"weight_ih_l1": below, "weight_hh_l1_reverse": backward}.items():
        expected = rows @ layer.get_parameter(key).T
        torch.testing.assert_close(product(layer, key, sequence, state), expected)
