"""Convolutions and linear layers with quantized weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.quantized.quantizer import Form, Quantizer, round_through

# Half of int32's reach, since the products are added to the bias.
MOST_BIAS_CODE = 2**30
CONVOLUTION_OPTIONS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)


@dataclass(frozen=True)
class Site:
    """A layer's place in the graph. The strings name nodes."""

    input: str
    output: str
    activated: str  # the ReLU or ReLU6 that alone reads the output; or else the output
    activation: nn.Module
    quantizer: Quantizer  # of the input
    owns_quantizer: bool  # nothing else reads it, so it can be tuned for this layer


class QuantizedLayer(nn.Module):
    """Its input arrives quantized. It always has a bias, for the tuning stages to move."""

    weight: Tensor
    bias: Any
    weight_quantizer: Quantizer
    has_integer_bias: bool
    site: Site

    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def channel_axis(self) -> int:
        """Of the output."""
        return -1 if isinstance(self, nn.Linear) else 1

    def forward(self, inputs: Tensor) -> Tensor:
        bias = self.bias
        if self.has_integer_bias and self.weight_quantizer.is_on:
            step = self.bias_step()
            bias = round_through(bias / step) * step
        return self.compute(inputs, self.weight_quantizer(self.weight), bias)

    @torch.no_grad()
    def bias_step(self) -> Tensor:
        return self.site.quantizer.step() * self.weight_quantizer.step()

    @torch.no_grad()
    def project(self) -> None:
        """To be called after any update. A channel of tiny weights gets a step at which its bias
        still fits an int32.
        """
        quantizer = self.weight_quantizer
        self.site.quantizer.project()
        quantizer.project()
        if self.has_integer_bias:
            least_steps = self.bias.abs() / (MOST_BIAS_CODE * self.site.quantizer.step())
            least = least_steps if quantizer.range.dim() else least_steps.max()
            quantizer.range.clamp_(min=least * quantizer.n_steps)

    @torch.no_grad()
    def snap(self) -> None:
        """Replace the weights by the values that the layer computes with."""
        self.weight.copy_(self.weight_quantizer.decoded(self.weight_quantizer.codes(self.weight)))


class QuantizedLinear(QuantizedLayer, nn.Linear):
    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear(inputs, weight, bias)


class _QuantizedConvolution(QuantizedLayer):
    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return self._conv_forward(inputs, weight, bias)  # type: ignore[operator]


class QuantizedConv1d(_QuantizedConvolution, nn.Conv1d):
    pass


class QuantizedConv2d(_QuantizedConvolution, nn.Conv2d):
    pass


class QuantizedConv3d(_QuantizedConvolution, nn.Conv3d):
    pass


# By `forward`, since a subclass with its own may compute anything.
QUANTIZED_CLASSES: dict[object, Any] = {
    nn.Linear.forward: QuantizedLinear,
    nn.Conv1d.forward: QuantizedConv1d,
    nn.Conv2d.forward: QuantizedConv2d,
    nn.Conv3d.forward: QuantizedConv3d,
}


def quantized_layer(plain: Any, is_deployed: bool, per_channel: bool) -> QuantizedLayer:
    """It takes over the plain layer's tensors."""
    is_linear = isinstance(plain, nn.Linear)
    names = ("in_features", "out_features") if is_linear else CONVOLUTION_OPTIONS
    options = {name: getattr(plain, name) for name in names}
    layer: QuantizedLayer = QUANTIZED_CLASSES[type(plain).forward](**options, device="meta")
    n_channels = len(plain.weight)
    bias = plain.weight.new_zeros(n_channels) if plain.bias is None else plain.bias
    layer.weight, layer.bias = nn.Parameter(plain.weight.detach()), nn.Parameter(bias.detach())
    form = Form.SYMMETRIC if is_deployed else Form.AFFINE
    layer.weight_quantizer = Quantizer(8, form, n_channels if per_channel else None)
    layer.has_integer_bias = is_deployed
    return layer
