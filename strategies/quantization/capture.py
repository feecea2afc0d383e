"""The inputs and the float outputs of one layer after another, on the calibration samples."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from strategies.quantization.calibration_set import CalibrationSet
from utilities.nesting import tensors_in
from utilities.paused_passes import PausedPasses


class Capture:
    """While the layers are asked for in the order in which they run, the passes go on from where
    they stopped. Between two requests, only the layer that was last asked for may change.
    """

    def __init__(self, model: QuantizedModel, calibration: CalibrationSet) -> None:
        self.model, self.calibration = model, calibration
        self._passes: dict[QuantizedModel, PausedPasses] = {}
        self._last = -1  # the place of the layer that was last asked for

    @torch.no_grad()
    def of(self, name: str, is_sequential: bool) -> tuple[Tensor, Tensor]:
        """The layer's inputs before any quantizer of its own, and its activated outputs in the
        float model. `is_sequential` takes the inputs from the quantized model.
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
            self._passes[model] = PausedPasses(model, self.calibration.batches(), model.layer_names)
        passes = self._passes[model]
        passes.stop_only_at(model.layer_names[self._last :])
        calls = filter(None, passes.arguments_at(name))
        return [tensors_in((call.positional, call.keywords))[0] for call in calls]

    def _batch_axis(self, layer: QuantizedLayer) -> int:
        """Of the input. Around a recurrent layer, a linear one often gets the steps first."""
        if layer.channel_axis != -1:
            return 0
        name, image = layer.site.input, next(self.calibration.batches())[:1]
        one, two = (
            dict(self.calibration.reference.values_at(images, {name}))[name].shape
            for images in (image, torch.cat([image, image]))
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
    """Filled part by part, so that the parts need not all exist at once."""
    first = next(parts).movedim(axis, 0)
    is_channels_last = first.dim() == 4 and not first.is_contiguous()
    layout = torch.channels_last if is_channels_last else torch.contiguous_format
    whole = torch.empty(size, *first.shape[1:], device=first.device, memory_format=layout)
    whole[: (n_rows := len(first))] = first
    for part in (part.movedim(axis, 0) for part in parts):
        whole[n_rows : (n_rows := n_rows + len(part))] = part
    return whole
