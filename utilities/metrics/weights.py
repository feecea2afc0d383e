"""Sparsity, cost and norms of a model's weights."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from utilities.metrics.layers import layer_name, output_positions, prunable_weights
from utilities.metrics.snapshots import Snapshot

# A sparsity is near a goal if the count of remaining weights is off by at most this share.
AIM_TOLERANCE = 0.1


def miss(sparsity: float, goal: float) -> float:
    """How far the count of remaining weights is from the goal's, as a share of that."""
    return abs(sparsity - goal) / (1 - goal)


def n_to_prune(sparsity: float, n_weights: int) -> int:
    return round(sparsity * n_weights)


def l2_norm(tensors: Iterable[Tensor]) -> float:
    return math.sqrt(sum(float(tensor.detach().double().square().sum()) for tensor in tensors))


def weight_metrics(
    model: nn.Module, input_shape: Sequence[int], goal_sparsity: float | None = None
) -> Snapshot:
    weights = prunable_weights(model)
    nonzero = {key: int(tensor.count_nonzero()) for key, tensor in model.named_parameters()}
    n_total = sum(tensor.numel() for tensor in model.parameters())
    n_prunable = sum(weight.numel() for weight in weights.values())
    n_zero = n_prunable - sum(nonzero[key] for key in weights)
    positions = output_positions(model, input_shape)
    baseline_flops = sum(weight.numel() * positions[key] for key, weight in weights.items())
    nonzero_flops = sum(nonzero[key] * positions[key] for key in weights)
    norm = l2_norm(weights.values())

    snapshot: Snapshot = {
        "n_total_params": n_total,
        "n_nonzero_params": sum(nonzero.values()),
        "n_prunable_weights": n_prunable,
        "n_zero_weights": n_zero,
        "global_sparsity": 1 - sum(nonzero.values()) / n_total,
        "modular_sparsity": n_zero / n_prunable,
        "layer_sparsity": {
            layer_name(key): 1 - nonzero[key] / weight.numel() for key, weight in weights.items()
        },
        "baseline_inference_flops": baseline_flops,
        "nonzero_inference_flops": nonzero_flops,
        "distance_to_origin": norm,
    }
    if nonzero_flops:
        snapshot["theoretical_speedup"] = baseline_flops / nonzero_flops
    if goal_sparsity is not None:
        count = n_to_prune(goal_sparsity, n_prunable)
        distance = _norm_of_smallest(weights.values(), count) if count > n_zero else 0.0
        snapshot["distance_to_pruned"] = distance
        snapshot["rel_distance_to_pruned"] = distance / norm if norm else 0.0
    return snapshot


def _norm_of_smallest(weights: Iterable[Tensor], count: int) -> float:
    magnitudes = torch.cat([weight.detach().abs().flatten() for weight in weights]).cpu().numpy()
    return l2_norm([torch.from_numpy(np.partition(magnitudes, count - 1)[:count])])
