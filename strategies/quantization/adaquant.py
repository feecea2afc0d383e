"""AdaQuant: fitting one layer, and its grids, to what it computes in the float model."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.kernels.choice import FusedPasses
from models.quantized.layers import QuantizedLayer, Quantizer
from models.quantized.model import QuantizedModel
from strategies.quantization.calibration import CalibrationSet, signal_to_noise
from strategies.quantization.settings import AdaQuantSettings
from utilities.calls import Arguments
from utilities.paused_passes import PausedPasses

BIAS_RATE, WEIGHT_GRID_RATE, INPUT_GRID_RATE = 1e-3, 1e-3, 1e-1
RELATIVE_GRID_RATE = 0.01
FIRST_SIMPLEX_SIDE = 0.2


class LayerData:
    """The inputs and the float outputs of one layer after another, on the calibration samples.

    While the layers are asked for in the order in which they run, the passes go on from where
    they stopped. Between two requests, only the layer that was last asked for may change.
    """

    def __init__(self, model: QuantizedModel, calibration: CalibrationSet) -> None:
        self.model, self.calibration = model, calibration
        self._passes: dict[QuantizedModel, PausedPasses] = {}
        self._last = -1  # the place of the layer that was last asked for

    @torch.no_grad()
    def of(self, name: str, is_sequential: bool) -> tuple[Tensor, Tensor]:
        """Return the layer's inputs before any quantizer of its own, and its activated outputs in
        the float model. `is_sequential` takes the inputs from the quantized model.
        """
        place, reference = self.model.layer_names.index(name), self.calibration.reference
        if place <= self._last:
            self.close()
        self._last, layer = place, self.model.quantized_layers()[name]
        site, float_layer = layer.site, reference.quantized_layers()[name]
        inputs = float_inputs = self._inputs_of(name, reference)
        if is_sequential:
            with _own_quantizers_inside_layers(self.model):
                inputs = self._inputs_of(name, self.model)
        elif not site.owns_quantizer:
            inputs = list(map(site.quantizer, inputs))
        axis = self._batch_axis(layer)
        size = sum(part.shape[axis] for part in inputs)
        targets = (site.activation(float_layer(part)) for part in float_inputs)
        captured = _joined(iter(inputs), axis, size), _joined(targets, axis, size)
        if name == self.model.layer_names[-1]:
            self.close()
        return captured

    def close(self) -> None:
        for passes in self._passes.values():
            passes.close()
        self._passes, self._last = {}, -1

    def _inputs_of(self, name: str, model: QuantizedModel) -> list[Tensor]:
        if model not in self._passes:
            batches = (Arguments((inputs,)) for inputs in self.calibration.batches())
            self._passes[model] = PausedPasses(model, batches, model.layer_names)
        passes = self._passes[model]
        passes.stop_only_at(model.layer_names[self._last :])
        calls = filter(None, passes.arguments_at(name))
        return [call.tensors[0] for call in calls]

    def _batch_axis(self, layer: QuantizedLayer) -> int:
        """Find the input's batch axis. Around a recurrent layer, the steps often come first."""
        if layer.channel_axis != -1:
            return 0
        name, sample = layer.site.input, next(self.calibration.batches())[:1]
        one, two = (
            dict(self.calibration.reference.values_at(inputs, {name}))[name].shape
            for inputs in (sample, torch.cat([sample, sample]))
        )
        return next((axis for axis in range(len(one) - 1) if one[axis] != two[axis]), 0)


@contextmanager
def _own_quantizers_inside_layers(model: QuantizedModel) -> Iterator[None]:
    """A quantizer that only one layer reads is fitted with that layer, so a pass that waits before
    the layer must not have gone through it yet.
    """
    with ExitStack() as restoring:
        for layer in model.quantized_layers().values():
            if layer.site.owns_quantizer and layer.site.quantizer.is_on:
                restoring.callback(setattr, layer.site.quantizer, "is_on", True)
                restoring.enter_context(layer.register_forward_pre_hook(_quantize_input))
                layer.site.quantizer.is_on = False
        yield


def _quantize_input(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    layer.site.quantizer.is_on = True
    quantized = layer.site.quantizer(inputs[0])
    layer.site.quantizer.is_on = False
    return quantized


def _joined(parts: Iterator[Tensor], axis: int, size: int) -> Tensor:
    """Join the parts along the batch axis one by one, so that they need not all exist at once."""
    first = next(parts).movedim(axis, 0)
    is_channels_last = first.dim() == 4 and not first.is_contiguous()
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    whole = torch.empty(size, *first.shape[1:], device=first.device, memory_format=layout)
    whole[: (n_rows := len(first))] = first
    for part in (part.movedim(axis, 0) for part in parts):
        whole[n_rows : (n_rows := n_rows + len(part))] = part
    return whole


def adaquant(
    data: LayerData, name: str, mask: Tensor, settings: AdaQuantSettings, generator: torch.Generator
) -> dict[str, Any]:
    """Fit the layer `name`, unless that raises its error, and return what was measured."""
    layer, batch_size = data.model.quantized_layers()[name], data.calibration.batch_size
    inputs, targets = data.of(name, is_sequential=settings.adaquant == "sequential")
    fit = _Fit(layer, inputs, targets, batch_size)
    before, start = fit.error(), copy.deepcopy(fit.state_dict())
    shapes = {
        "input_kurtosis": _kurtosis(inputs.split(batch_size)),
        "weight_kurtosis": _kurtosis([layer.weight[mask]]),
    }
    if settings.ranges_only:
        _search_ranges(fit, settings.adaquant_steps)
    else:
        _descend(fit, mask, settings, generator)
    after = fit.error()
    if not after < before:
        fit.load_state_dict(start)
        after = before
    power = _mean(part.square() for part in targets.split(batch_size))
    errors = {"error_before": before, "error_after": after, "snr": signal_to_noise(power, after)}
    return errors | shapes


class _Fit(nn.Module):
    """A layer between its input's quantizer and its activation, with the data to fit it on."""

    def __init__(
        self, layer: QuantizedLayer, inputs: Tensor, targets: Tensor, batch_size: int
    ) -> None:
        super().__init__()
        self.layer, self.inputs, self.targets, self.batch_size = layer, inputs, targets, batch_size
        # A quantizer that others read too stays fixed, and has been applied to `inputs`.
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
    """Search a factor on each quantizer's ranges, and a shift of its offsets in units of them."""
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


@torch.no_grad()
def _kurtosis(parts: Sequence[Tensor]) -> float | None:
    """Return 3 for a normal distribution, and more where a few large values stretch the grid."""
    size = sum(part.numel() for part in parts)
    mean = sum(part.sum(dtype=torch.float64) for part in parts) / max(size, 1)
    second, fourth = (sum(float((p.double() - mean).pow(n).sum()) for p in parts) for n in (2, 4))
    return size * fourth / second**2 if second else None
