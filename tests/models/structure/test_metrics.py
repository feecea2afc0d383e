import math

import pytest
import torch
from torch import nn

from models.structure.cost import weight_metrics
from models.structure.inputs import example_image


def test_weight_metrics_of_a_network_small_enough_to_count_by_hand():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 1, groups=2, bias=False),
        nn.BatchNorm2d(2),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(2, 2),
    )
    model[0].weight.data = torch.tensor([0.0, 3.0]).view(2, 1, 1, 1)
    model[4].weight.data = torch.tensor([[1.0, -2.0], [0.0, 4.0]])
    metrics = weight_metrics(model, example_image(model, (2, 2, 2)), goal_sparsity=0.66)
    assert metrics.pop("layer_sparsity") == {"0": 0.5, "4": 0.25}
    assert metrics == pytest.approx(
        {
            "n_total_params": 12,
            "n_nonzero_params": 8,  # BatchNorm's biases start at 0
            "n_prunable_weights": 6,
            "n_zero_weights": 2,
            "global_sparsity": 4 / 12,
            "modular_sparsity": 2 / 6,
            "baseline_inference_flops": 2 * 4 + 4,
            "nonzero_inference_flops": 1 * 4 + 3,
            "theoretical_speedup": 12 / 7,
            "distance_to_origin": math.sqrt(30),
            "distance_to_pruned": math.sqrt(5),
            "rel_distance_to_pruned": math.sqrt(5 / 30),
        }
    )


def test_an_empty_model_has_no_speed_up():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.weight)
    metrics = weight_metrics(layer, example_image(layer, (3,)), goal_sparsity=0.5)
    assert "theoretical_speedup" not in metrics
    assert metrics["rel_distance_to_pruned"] == 0
