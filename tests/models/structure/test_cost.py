import pytest
import timm
import torch
from torch import nn

from models.structure.cost import measure_cost, weight_metrics
from models.structure.inputs import example_image
from strategies.pruning.masks import Masks


class CrossAttention(nn.Module):
    def __init__(self, memory_width):
        super().__init__()
        self.width = memory_width
        self.attention = nn.MultiheadAttention(
            8, 2, kdim=memory_width, vdim=memory_width, batch_first=True
        )

    def forward(self, tokens):
        memory = tokens[:, :3, : self.width]
        return self.attention(tokens, memory, memory)[0]


def test_a_transformer_layer_counts_its_projections_although_it_never_calls_them():
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    cost = measure_cost(layer, example_image(layer, (5, 8)))
    assert cost.by_weight == {
        "self_attn.in_proj_weight": 5 * 8 * 24,
        "self_attn.out_proj.weight": 5 * 8 * 8,
        "linear1.weight": 5 * 8 * 12,
        "linear2.weight": 5 * 12 * 8,
    }
    assert cost.attention == 2 * 5 * 5 * 8
    assert Masks(layer).keys == list(cost.by_weight)


def test_keys_and_values_count_their_own_tokens():
    packed = measure_cost(CrossAttention(8), example_image(CrossAttention(8), (5, 8))).by_weight
    assert packed["attention.in_proj_weight"] == (5 + 3 + 3) * 8 * 8
    apart = measure_cost(CrossAttention(4), example_image(CrossAttention(4), (5, 8))).by_weight
    assert [apart[f"attention.{p}_proj_weight"] for p in "qkv"] == [5 * 64, 3 * 32, 3 * 32]


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv2d(6, 6, 3, padding=1, groups=6), 16 * 6 * 9),
        (nn.Conv2d(6, 4, 3, stride=2, padding=1, groups=2), 4 * 4 * 3 * 9),
        (nn.ConvTranspose2d(6, 2, 2, stride=2), 16 * 6 * 2 * 4),
        (timm.layers.StdConv2d(6, 5, 1), 16 * 6 * 5),
    ],
)
def test_convolutions_counted_by_hand(layer, expected):
    assert measure_cost(layer, example_image(layer, (6, 4, 4))).by_weight == {"weight": expected}


def test_a_tied_weight_is_stored_once_and_paid_twice():
    model = nn.Sequential(nn.Linear(4, 4, False), nn.Linear(4, 4, False), nn.Linear(4, 2, False))
    model[1].weight = model[0].weight
    with torch.no_grad():
        model[0].weight[0] = 0
    metrics = weight_metrics(model, example_image(model, (4,)))
    assert (metrics["n_prunable_weights"], metrics["n_zero_weights"]) == (24, 4)
    assert (metrics["baseline_inference_flops"], metrics["nonzero_inference_flops"]) == (40, 32)


def test_deit_tiny_has_its_published_cost():
    model = timm.create_model("deit_tiny_patch16_224")
    cost = measure_cost(model, example_image(model, (3, 224, 224)))
    assert cost.attention == 12 * 2 * 197 * 197 * 192
    assert round((cost.flops + cost.attention) / 1e9, 1) == 1.3
