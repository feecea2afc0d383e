"""AdaQuant: fitting one layer, and its grids, to what it computes in the float model."""

import copy
from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.kernels.choice import FusedPasses
from models.quantized.layers import QuantizedLayer, Quantizer
from models.quantized.model import QuantizedModel
from strategies.quantization.calibration_set import CalibrationSet
from strategies.quantization.capture import Capture
from strategies.quantization.noise import kurtosis, signal_to_noise
from strategies.quantization.settings import AdaQuantSettings

BIAS_RATE, WEIGHT_GRID_RATE, INPUT_GRID_RATE = 1e-3, 1e-3, 1e-1
RELATIVE_GRID_RATE = 0.01
FIRST_SIMPLEX_SIDE = 0.2


def adaquant(
    model: QuantizedModel,
    name: str,
    calibration: CalibrationSet,
    mask: Tensor,
    settings: AdaQuantSettings,
    generator: torch.Generator,
    capture: Capture | None = None,
) -> dict[str, Any]:
    """Fit the layer `name`, unless that raises its error. Returns what was measured. Layers that
    share a `capture` cost one pass over the samples between them.
    """
    layer, is_sequential = model.quantized_layers()[name], settings.adaquant == "sequential"
    with ExitStack() as own:
        capture = capture or own.enter_context(closing(Capture(model, calibration)))
        inputs, targets = capture.of(name, is_sequential)
    fit = _Fit(layer, inputs, targets, calibration.batch_size)
    before, start = fit.error(), copy.deepcopy(fit.state_dict())
    shapes = {
        "input_kurtosis": kurtosis(inputs.split(calibration.batch_size)),
        "weight_kurtosis": kurtosis([layer.weight[mask]]),
    }
    if settings.ranges_only:
        _search_ranges(fit, settings.adaquant_steps)
    else:
        _descend(fit, mask, settings, generator)
    after = fit.error()
    if not after < before:
        fit.load_state_dict(start)
        after = before
    power = _mean(part.square() for part in targets.split(calibration.batch_size))
    errors = {"error_before": before, "error_after": after, "snr": signal_to_noise(power, after)}
    return errors | shapes


class _Fit(nn.Module):
    """A layer between its input's quantizer and its activation, with the data to fit it on."""

    def __init__(
        self, layer: QuantizedLayer, inputs: Tensor, targets: Tensor, batch_size: int
    ) -> None:
        super().__init__()
        self.layer, self.inputs, self.targets, self.batch_size = layer, inputs, targets, batch_size
        # One that others read too stays fixed, and has been applied to `inputs`.
        self.quantizer = layer.site.quantizer if layer.site.owns_quantizer else None

    def grids(self) -> list[Quantizer]:
        return [self.layer.weight_quantizer, *filter(None, [self.quantizer])]

    def forward(self, inputs: Tensor) -> Tensor:
        quantized = self.quantizer(inputs) if self.quantizer else inputs
        return self.layer.site.activation(self.layer(quantized))

    @torch.no_grad()
    def error(self) -> float:
        pairs = zip(*(t.split(self.batch_size) for t in (self.inputs, self.targets)), strict=True)
        return _mean((self(inputs) - targets).square_() for inputs, targets in pairs)


def _descend(
    fit: _Fit, mask: Tensor, settings: AdaQuantSettings, generator: torch.Generator
) -> None:
    layer, size = fit.layer, min(settings.adaquant_batch_size, len(fit.inputs))
    groups = [
        {"params": [layer.weight], "lr": settings.adaquant_weight_rate},
        {"params": [layer.bias], "lr": BIAS_RATE},
    ]
    for grid, rate in zip(fit.grids(), (WEIGHT_GRID_RATE, INPUT_GRID_RATE), strict=False):
        if settings.adaquant_grid_rates == "relative":
            rate = RELATIVE_GRID_RATE * float(grid.range.detach().median())
        groups.append({"params": list(grid.parameters()), "lr": rate})
    optimizer, kept = torch.optim.Adam(groups, fused=True), mask.to(layer.weight)
    passes = FusedPasses(fit)
    for _ in range(settings.adaquant_steps):
        rows = torch.randperm(len(fit.inputs), generator=generator)[:size].to(mask.device)
        with passes.fusing():
            loss = functional.mse_loss(fit(fit.inputs[rows]), fit.targets[rows])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        layer.weight.detach().mul_(kept)
        layer.project()


def _search_ranges(fit: _Fit, most_evaluations: int) -> None:
    """Over a factor on each quantizer's ranges, and a shift of its offsets in units of them."""
    from scipy import optimize

    # Each variable moves one tensor from a base, in units of its quantizer's first ranges.
    variables: list[tuple[Tensor, Tensor | float, Tensor]] = []
    start = []
    for grid in fit.grids():
        unit = grid.range.detach().clone()
        variables.append((grid.range.detach(), 0.0, unit))
        start.append(1.0)
        if grid.offset is not None:
            variables.append((grid.offset.detach(), grid.offset.detach().clone(), unit))
            start.append(0.0)

    def error(point: np.ndarray) -> float:
        for (tensor, base, unit), value in zip(variables, point.tolist(), strict=True):
            tensor.copy_(base + value * unit)
        fit.layer.project()
        return fit.error()

    simplex = np.vstack([start, start - FIRST_SIMPLEX_SIDE * np.eye(len(start))])
    options = {
        "initial_simplex": simplex,
        "maxfev": most_evaluations,
        "xatol": 0.01,
        "fatol": np.inf,
    }
    error(optimize.minimize(error, start, method="Nelder-Mead", options=options).x)


def _mean(parts: Iterable[Tensor]) -> float:
    sums, sizes = zip(*((float(p.sum(dtype=torch.float64)), p.numel()) for p in parts), strict=True)
    return sum(sums) / sum(sizes)
