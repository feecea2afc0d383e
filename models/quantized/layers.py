"""Convolutions and linear layers with quantized weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from models.quantized.quantizer import Form, Quantizer, by_channel, round_through
from utilities.metrics.layers import is_transposed_linear, weight_axes
from utilities.metrics.reparametrizations import plain_copy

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
    is_frozen = False

    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def channel_axis(self) -> int:
        """Of the output."""
        return 1 if isinstance(self, _ConvNd) else -1

    def along_outputs(self, factors: Tensor) -> Tensor:
        """One factor for each output channel, shaped to multiply the weight."""
        return by_channel(factors, self.weight, self.weight_quantizer.axis)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compute(inputs, *self.effective())

    def effective(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that it computes with."""
        if self.is_frozen:
            return self.weight, self.bias
        bias = self.bias
        if self.has_integer_bias and self.weight_quantizer.is_on:
            step = self.bias_step()
            bias = round_through(bias / step) * step
        return self.weight_quantizer(self.weight), bias

    @torch.no_grad()
    def freeze(self) -> None:
        """For inference: round the weight and the bias once, and not in every pass."""
        for parameter, value in zip((self.weight, self.bias), self.effective(), strict=True):
            parameter.copy_(value)
        self.is_frozen = True

    @torch.no_grad()
    def bias_step(self) -> Tensor:
        step = self.site.quantizer.step() * self.weight_quantizer.step()
        return step.repeat(len(self.bias) // len(step)) if step.dim() else step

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
            least = least_steps.view(-1, *quantizer.range.shape).amax(0)
            quantizer.range.clamp_(min=least * quantizer.n_steps)

    @torch.no_grad()
    def snap(self) -> None:
        """Replace the weights by the values that the layer computes with."""
        if (quantizer := self.weight_quantizer).is_on:
            self.weight.copy_(quantizer.decoded(quantizer.codes(self.weight)))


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


class _QuantizedTransposedConvolution(QuantizedLayer):
    """Its weight is inputs x outputs of a group, so the groups share the grids of that axis."""

    def compute(self: Any, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        convolve = getattr(functional, f"conv_transpose{len(self.kernel_size)}d")
        options = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
        return convolve(inputs, weight, bias, *options)

    def along_outputs(self: Any, factors: Tensor) -> Tensor:
        rows = factors.view(self.groups, -1).repeat_interleave(self.in_channels // self.groups, 0)
        return rows.view(*rows.shape, *[1] * len(self.kernel_size))


class QuantizedConvTranspose1d(_QuantizedTransposedConvolution, nn.ConvTranspose1d):  # type: ignore[misc]
    pass


class QuantizedConvTranspose2d(_QuantizedTransposedConvolution, nn.ConvTranspose2d):  # type: ignore[misc]
    pass


class QuantizedConvTranspose3d(_QuantizedTransposedConvolution, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


class Conv1D(QuantizedLayer):
    """For Hugging Face's linear layer of that name, by which the table of layers knows both."""

    def __init__(self, nx: int, nf: int) -> None:
        super().__init__()
        self.nx, self.nf = nx, nf

    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return inputs @ weight + bias


# By `forward`, since a subclass with its own may compute anything.
QUANTIZED_CLASSES: dict[object, Any] = {
    nn.Linear.forward: QuantizedLinear,
    nn.Conv1d.forward: QuantizedConv1d,
    nn.Conv2d.forward: QuantizedConv2d,
    nn.Conv3d.forward: QuantizedConv3d,
    nn.ConvTranspose1d.forward: QuantizedConvTranspose1d,
    nn.ConvTranspose2d.forward: QuantizedConvTranspose2d,
    nn.ConvTranspose3d.forward: QuantizedConvTranspose3d,
}


def quantized_class(layer: nn.Module) -> Any:
    """The class that computes the same with quantized weights, or None."""
    if is_transposed_linear(layer):
        original = next(base for base in type(layer).__mro__ if base.__name__ == "Conv1D")
        return Conv1D if type(layer).forward is vars(original).get("forward") else None
    return QUANTIZED_CLASSES.get(type(layer).forward)


def quantized_layer(plain: Any, is_deployed: bool, per_channel: bool) -> QuantizedLayer:
    """With a copy of the plain layer's effective weight and bias."""
    plain = plain_copy(plain)
    layer, (_, axis) = _empty_twin(plain), weight_axes(plain)["weight"]
    n_channels, bias = plain.weight.shape[axis], getattr(plain, "bias", None)
    if bias is None:
        bias = plain.weight.new_zeros(
            plain.out_channels if isinstance(plain, _ConvNd) else n_channels
        )
    layer.weight, layer.bias = nn.Parameter(plain.weight.detach()), nn.Parameter(bias.detach())
    form = Form.SYMMETRIC if is_deployed else Form.AFFINE
    layer.weight_quantizer = Quantizer(8, form, n_channels if per_channel else None, axis=axis)
    layer.has_integer_bias = is_deployed
    return layer


def _empty_twin(plain: Any) -> QuantizedLayer:
    if is_transposed_linear(plain):
        return Conv1D(*plain.weight.shape)
    names: tuple[str, ...] = ("in_features", "out_features")
    if isinstance(plain, _ConvNd):
        names = CONVOLUTION_OPTIONS + ("output_padding",) * plain.transposed
    return quantized_class(plain)(**{name: getattr(plain, name) for name in names}, device="meta")
