"""Measuring how a quantized model's layers differ from the float model's."""

import math
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from models.quantized.model import QuantizedModel
from strategies.quantization.calibration_set import CalibrationSet


def signal_to_noise(power: float, error: float) -> float | None:
    """In decibels; None if there is no signal or no noise."""
    return 10 * math.log10(power / error) if power and error else None


@torch.no_grad()
def kurtosis(parts: Sequence[Tensor]) -> float | None:
    """3 for a normal distribution, and more where a few large values stretch the grid."""
    size = sum(part.numel() for part in parts)
    mean = sum(part.sum(dtype=torch.float64) for part in parts) / max(size, 1)
    second, fourth = (sum(float((p.double() - mean).pow(n).sum()) for p in parts) for n in (2, 4))
    return size * fourth / second**2 if second else None


@torch.no_grad()
def layer_errors(
    model: QuantizedModel, calibration: CalibrationSet
) -> dict[str, dict[str, float | None]]:
    """Of each layer's activated output in the whole model, so with the error that reaches it."""
    names = {layer.site.activated: name for name, layer in model.quantized_layers().items()}
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in names.values()}
    for node, own, wanted in _side_by_side(model, calibration, names):
        squares = (float(t.square().sum(dtype=torch.float64)) for t in (own - wanted, wanted))
        sums[names[node]] += torch.tensor([*squares, own.numel()], dtype=torch.float64)
    means = {name: (totals[:2] / totals[2]).tolist() for name, totals in sums.items()}
    return {
        name: {"error": error, "snr": signal_to_noise(power, error)}
        for name, (error, power) in means.items()
    }


@torch.no_grad()
def mean_errors(
    model: QuantizedModel, calibration: CalibrationSet, names: Collection[str]
) -> dict[str, Tensor]:
    """Of each output channel of these layers, over samples and positions, before the activation."""
    layers = model.quantized_layers()
    by_node = {layers[name].site.output: name for name in names}
    sums: dict[str, Tensor] = {}
    counts = dict.fromkeys(names, 0)
    for node, own, wanted in _side_by_side(model, calibration, by_node):
        name = by_node[node]
        rows = (
            (own - wanted)
            .movedim(layers[name].channel_axis, -1)
            .reshape(-1, len(layers[name].bias))
        )
        sums[name] = sums.get(name, 0) + rows.sum(0, dtype=torch.float64)
        counts[name] += len(rows)
    return {name: (sums[name] / counts[name]).float() for name in names}


def _side_by_side(
    model: QuantizedModel, calibration: CalibrationSet, nodes: Collection[str]
) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Batch by batch, each node's value in both models. They stop after the last node."""
    reference = calibration.reference
    for images in calibration.batches():
        both = zip(model.values_at(images, nodes), reference.values_at(images, nodes), strict=True)
        for (node, own), (_, wanted) in both:
            yield node, own, wanted
