"""Equalising the channels' ranges between two layers, which changes no output of the float model.

The idea is that of Nagel, van Baalen, Blankevoort and Welling, "Data-Free Quantization Through
Weight Equalization and Bias Correction" (arXiv 1906.04721). They balance the two layers' weights.
Here those have a grid for each channel already, so the measured activations are balanced against
the second layer's weights, as in SmoothQuant (Xiao et al., arXiv 2211.10438).
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from models.quantized.layers import Quantizer
from models.quantized.model import QuantizedModel
from models.structure.operators import Kind, called_module, kind, readers
from strategies.quantization.calibration_set import CalibrationSet

# A positive factor on a channel passes through these, and through a ReLU.
HOMOGENEOUS = (Quantizer, nn.LeakyReLU, nn.PReLU)
READERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
LEAST_WEIGHT = 1e-6  # as a share of the largest, for a channel that pruning has cut off


@dataclass(frozen=True)
class Pair:
    """A layer, and the layer that alone reads its output."""

    first: str
    second: str
    quantizers: frozenset[str]  # those that uneven channels harm


def layer_pairs(model: QuantizedModel) -> dict[str, Pair]:
    """Return the pairs by their first layer."""
    pairs, layers = {}, model.quantized_layers()
    for start in (node for node in model.traced_graph.nodes if kind(node) is Kind.LAYER):
        first, node, between = layers[start.target], start, []
        while len(users := readers(node)) == 1 and _keeps_factors(model, users[0], first):
            between.append(str((node := users[0]).target))
        if len(users) == 1 and kind(users[0]) is Kind.LAYER:
            second = layers[name := str(users[0].target)]
            if isinstance(second, READERS) and second.channel_axis == first.channel_axis:
                weights = (f"{layer}.weight_quantizer" for layer in (start.target, name))
                pairs[start.target] = Pair(start.target, name, frozenset([*between, *weights]))
    return pairs


@torch.no_grad()
def balancing_factors(calibration: CalibrationSet, pair: Pair, peaks: Tensor) -> Tensor:
    """`peaks` are the largest sizes of the first layer's channels."""
    second: Any = calibration.reference.get_submodule(pair.second)
    sizes = second.weight.abs()[..., None].flatten(2).amax(2)
    has_own_grids = bool(second.weight_quantizer.range.dim())
    if has_own_grids:
        sizes = (sizes / sizes.amax(1, keepdim=True)).nan_to_num()
    sizes = sizes.view(getattr(second, "groups", 1), -1, sizes.shape[1]).amax(1).flatten()
    factors = (peaks / sizes.clamp(min=LEAST_WEIGHT * sizes.max())).sqrt()
    if has_own_grids and second.weight.shape[1] == 1:  # a depthwise layer takes any factor for free
        factors = peaks
    factors = factors / factors.max()
    return factors.where(factors > 0, 1)


@torch.no_grad()
def channel_peaks(calibration: CalibrationSet, names: Collection[str]) -> dict[str, Tensor]:
    """They are taken before the activation, where even a rarely active channel shows its size."""
    layers, peaks = calibration.reference.quantized_layers(), dict[str, Tensor]()
    by_node = {layers[name].site.output: name for name in names}
    for images in calibration.batches():
        for node, outputs in calibration.reference.values_at(images, by_node):
            if name := by_node.get(node):
                own = outputs.abs().movedim(layers[name].channel_axis, 0)[..., None].flatten(1)
                peaks[name] = own.amax(1).maximum(peaks.get(name, own.new_zeros(())))
    return peaks


@torch.no_grad()
def equalise(model: QuantizedModel, pair: Pair, factors: Tensor) -> None:
    """Divide the first layer's outputs by `factors`, and let the second make up for it."""
    first, second = (model.quantized_layers()[name] for name in (pair.first, pair.second))
    factors, groups = factors.to(first.bias), getattr(second, "groups", 1)
    first.fold(1 / factors)
    rows = factors.view(groups, -1).repeat_interleave(len(second.weight) // groups, 0)
    second.weight.mul_(rows.view(*rows.shape, *[1] * (second.weight.dim() - 2)))
    if norm := model.folded_norms.get(pair.first):
        gamma, beta = (tensor / factors.to(tensor) for tensor in (norm.gamma, norm.beta))
        model.folded_norms[pair.first] = replace(norm, gamma=gamma, beta=beta)


def _keeps_factors(model: QuantizedModel, node: fx.Node, first: Any) -> bool:
    module = called_module(model, node)
    name = str(type(module).__name__ if module else getattr(node.target, "__name__", ""))
    n_axes = len(getattr(first, "kernel_size", ()))
    pools = kind(node) in (Kind.MOVING, Kind.AVERAGING) and f"pool{n_axes}d" in name.lower()
    is_relu = kind(node) is Kind.RELU or node.target is functional.leaky_relu
    return pools or is_relu or type(module) in HOMOGENEOUS
