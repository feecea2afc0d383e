"""Calibration: the first grid of each quantizer, from what the float model's tensors hold."""

import copy
from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from models.quantized.layers import FULL_BITS, MOST_RANGE, Quantizer
from models.quantized.model import QuantizedModel
from strategies.quantization.calibration_set import CalibrationSet

N_DEVIATIONS = 6
SHRINK_FACTORS = [n / 100 for n in range(100, 0, -1)]
N_BINS = 2**14  # 64 to a step at 8 bits

Bounds = tuple[Tensor, Tensor]


class Observation:
    """Of values shaped (grids, samples, values), which may come a few samples at a time."""

    def __init__(self) -> None:
        self._per_sample: list[Tensor] = []

    def add(self, values: Tensor) -> None:
        variance, mean = torch.var_mean(values, 2, correction=0)
        self._per_sample.append(torch.stack([*values.aminmax(dim=2), mean, variance]).double())

    def bounds(self, observer: str) -> Bounds:
        """For `mse`, the extremes, from which its search starts."""
        lows, highs, means, variances = torch.cat(self._per_sample, 2)
        low, high = lows.amin(1), highs.amax(1)
        if observer == "mean_minmax":
            low, high = lows.mean(1), highs.mean(1)
        elif observer == "std":
            reach = N_DEVIATIONS * (variances.mean(1) + means.var(1, correction=0)).sqrt()
            low, high = low.maximum(means.mean(1) - reach), high.minimum(means.mean(1) + reach)
        return low.float().clamp(max=0), high.float().clamp(min=0)


@torch.no_grad()
def calibrate(
    model: QuantizedModel,
    calibration: CalibrationSet,
    activation_observer: str | None = None,
    weight_observer: str = "minmax",
    widened: Collection[str] = (),
) -> dict[str, Bounds]:
    """Lay every grid, and return each activation's extremes.

    Without an `activation_observer`, a tensor that one layer reads gets mean_minmax, and the others
    mse, since no later stage fits them to a layer. At 8 bits, the `widened` ones get minmax.
    """
    quantizers = model.tensor_quantizers()
    observers = {
        name: activation_observer or ("mean_minmax" if len(names) == 1 and names[0] else "mse")
        for name, names in zip(quantizers, model.quantizer_readers, strict=True)
    }
    observers |= {name: "minmax" for name in widened if quantizers[name].bits == FULL_BITS}
    observations = {name: Observation() for name in quantizers}
    for name, values in _activations(calibration):
        observations[name].add(values.reshape(1, len(values), -1))
    bounds = {name: observations[name].bounds(observers[name]) for name in quantizers}
    for name, quantizer in quantizers.items():
        quantizer.cover(*bounds[name])
    searched = {name: bounds[name] for name in quantizers if observers[name] == "mse"}
    for name, (centres, counts) in _histograms(calibration, searched).items():
        cover_with_least_error(quantizers[name], bounds[name], centres, counts)
    calibrate_weights(model, weight_observer)
    return {name: observations[name].bounds("minmax") for name in quantizers}


@torch.no_grad()
def calibrate_weights(model: QuantizedModel, weight_observer: str) -> None:
    for layer in model.quantized_layers().values():
        quantizer, observation = layer.weight_quantizer, Observation()
        rows = layer.weight.movedim(quantizer.axis, 0)
        values = rows.reshape(quantizer.range.numel(), -1, rows[0].numel())
        observation.add(values)
        quantizer.cover(*observation.bounds(weight_observer))
        if weight_observer == "mse":
            cover_with_least_error(quantizer, observation.bounds("mse"), values.flatten(1))
    model.project_grids()


@torch.no_grad()
def cover_with_least_error(
    quantizer: Quantizer, extremes: Bounds, values: Tensor, counts: Tensor | float = 1.0
) -> None:
    """`values` has a row for each grid, and `counts` says how often each occurs."""
    trial, (low, high), errors = copy.deepcopy(quantizer), extremes, []
    trial.axis = 0
    for factor in SHRINK_FACTORS:
        trial.cover(factor * low, factor * high)
        errors.append(((trial(values) - values).double().square() * counts).sum(1))
    best = low.new_tensor(SHRINK_FACTORS)[torch.stack(errors).argmin(0)]
    quantizer.cover(best * low, best * high)


def _activations(calibration: CalibrationSet) -> Iterator[tuple[str, Tensor]]:
    """Batch by batch, what each quantizer gets in the float model."""
    reference = calibration.reference
    quantizers = reference.tensor_quantizers()
    names = {n.name: n.target for n in reference.traced_graph.nodes if n.target in quantizers}
    for images in calibration.batches():
        for node, values in reference.values_at(images, names):
            # A mask may hold -inf, and no grid reaches beyond its largest range anyway.
            yield names[node], values.nan_to_num().clamp_(-MOST_RANGE, MOST_RANGE)


def _histograms(
    calibration: CalibrationSet, extremes: dict[str, Bounds]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Bin centres and counts: the search then costs one pass, and not one for each factor."""
    widths = {
        name: ((high - low) / N_BINS).clamp(min=1e-30) for name, (low, high) in extremes.items()
    }
    counts: dict[str, Tensor] = {}
    for name, values in _activations(calibration) if extremes else ():
        if name in extremes:
            bins = ((values - extremes[name][0]) / widths[name]).round_().clamp_(0, N_BINS).int()
            counts[name] = counts.get(name, 0) + bins.flatten().bincount(minlength=N_BINS + 1)
    return {
        name: ((low + widths[name] * torch.arange(N_BINS + 1).to(low))[None], counts[name])
        for name, (low, _) in extremes.items()
    }
