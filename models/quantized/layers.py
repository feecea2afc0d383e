"""The one quantizer, for weights and activations, and the layers with quantized weights."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from models.structure.layers import is_transposed_linear, weight_axes
from models.structure.reparametrizations import plain_copy

FULL_BITS, FLOAT_BITS = 8, 32
LEAST_RANGE, MOST_RANGE = 1e-6, 1e5
# Half of int32's reach, since the products are added to the bias.
MOST_BIAS_CODE = 2**30
CONVOLUTION_OPTIONS = (
    *("in_channels", "out_channels", "kernel_size", "stride"),
    *("padding", "dilation", "groups", "padding_mode"),
)


class Form(Enum):
    AFFINE = auto()
    UNSIGNED = auto()  # affine with the offset fixed at 0, as after a ReLU
    SYMMETRIC = auto()


class Quantizer(nn.Module):
    """A grid of the values `step * (code - zero_point)`. The zero point is a code: 0 is exact."""

    def __init__(
        self,
        bits: int,
        form: Form,
        n_channels: int | None = None,
        ceiling: float = MOST_RANGE,
        axis: int = 0,
    ) -> None:
        """With `n_channels`, each index of `axis` has its own grid."""
        super().__init__()
        self.bits, self.form, self.ceiling, self.axis = bits, form, ceiling, axis
        self.is_on = True
        shape = () if n_channels is None else (n_channels,)
        self.range = nn.Parameter(torch.ones(shape))
        self.offset = nn.Parameter(torch.zeros(shape)) if form is Form.AFFINE else None

    @property
    def code_limits(self) -> tuple[int, int]:
        if self.form is Form.SYMMETRIC:
            return 1 - 2 ** (self.bits - 1), 2 ** (self.bits - 1) - 1
        return 0, 2**self.bits - 1

    @property
    def stored_bits(self) -> int:
        return self.bits if self.is_on else FLOAT_BITS

    @property
    def n_steps(self) -> int:
        lowest, highest = self.code_limits
        return highest - lowest

    def step(self) -> Tensor:
        return self.range / self.n_steps

    def zero_point(self) -> Tensor:
        if self.offset is None:
            return torch.zeros_like(self.range)
        exact = -self.offset / self.step()
        # PyTorch's clamp has no gradient at its limits, where an offset of 0 would be stuck.
        return exact.detach().round().clamp(*self.code_limits) + (exact - exact.detach())

    def forward(self, values: Tensor) -> Tensor:
        if not self.is_on:
            return values
        return _Snap.apply(values.float(), *self._grid(values), *self.code_limits)

    @torch.no_grad()
    def codes(self, values: Tensor) -> Tensor:
        step, zero_point = self._grid(values)
        return ((values / step).round() + zero_point).clamp(*self.code_limits)

    @torch.no_grad()
    def decoded(self, codes: Tensor) -> Tensor:
        step, zero_point = self._grid(codes)
        return (codes.float() - zero_point + 0.0) * step  # adding 0 turns -0 into 0

    @torch.no_grad()
    def cover(self, low: Tensor, high: Tensor) -> None:
        """Lay the grid over these bounds, widened to include 0."""
        low, high = low.clamp(max=0).view_as(self.range), high.clamp(min=0).view_as(self.range)
        span = 2 * torch.maximum(-low, high) if self.form is Form.SYMMETRIC else high - low
        self.range.copy_(span.where(span > 0, 1))
        if self.offset is not None:
            self.offset.copy_(low)
        self.project()

    @torch.no_grad()
    def project(self) -> None:
        """Bring the grid back within its limits. Call this after any update."""
        self.range.clamp_(LEAST_RANGE, self.ceiling)
        if self.offset is not None:
            self.offset.clamp_(max=0).clamp_(min=-self.range)

    def extra_repr(self) -> str:
        return f"{self.bits} bits, {self.form.name.lower()}{'' if self.is_on else ', off'}"

    def _grid(self, values: Tensor) -> tuple[Tensor, Tensor]:
        step, zero_point = self.step(), self.zero_point()
        return by_channel(step, values, self.axis), by_channel(zero_point, values, self.axis)


def by_channel(factors: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """Shape `factors` to broadcast along that axis of `values`."""
    return factors.view(-1, *[1] * (values.dim() - 1 - axis)) if factors.dim() else factors


def round_through(values: Tensor) -> Tensor:
    """Round with a derivative of 1. Halves go to the even integer, as in ONNX."""
    return values.detach().round() + (values - values.detach())


class _Snap(torch.autograd.Function):
    """The straight-through gradients of round and clamp, in fewer passes than autograd takes."""

    @staticmethod
    def forward(
        context: Any, values: Tensor, step: Tensor, zero_point: Tensor, lowest: int, highest: int
    ) -> Tensor:
        rounded = (values / step).round_()
        limits = (lowest - zero_point, highest - zero_point)
        if not any(context.needs_input_grad):
            return rounded.clamp_(*limits).mul_(step)
        levels = rounded.clamp(*limits)
        is_inside = rounded.eq_(levels)  # as floats, since a CPU multiplies by booleans slowly
        context.save_for_backward(values, step, levels, is_inside)
        return levels * step

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        values, step, levels, is_inside = context.saved_tensors
        passed, of_step, of_zero_point = gradient * is_inside, None, None
        if context.needs_input_grad[1]:
            of_step = (gradient * levels).addcmul_(passed, values / -step).sum_to_size(step.shape)
        if context.needs_input_grad[2]:
            of_zero_point = (passed - gradient).sum_to_size(step.shape) * step
        return passed, of_step, of_zero_point, None, None


@dataclass(frozen=True)
class Site:
    """A layer's place in the graph. The strings are names of nodes."""

    input: str
    output: str
    activated: str  # the ReLU or ReLU6 that alone reads the output; or else the output
    activation: nn.Module
    quantizer: Quantizer  # of the input
    owns_quantizer: bool  # nothing else reads it, so it can be tuned for this layer


class QuantizedLayer(nn.Module):
    """A layer whose input arrives quantized. It always has a bias, for the later stages to move."""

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
        """The axis of the output that holds the channels."""
        return 1 if isinstance(self, _ConvNd) else -1

    def along_outputs(self, factors: Tensor) -> Tensor:
        """Shape one factor for each output channel to multiply the weight."""
        return by_channel(factors, self.weight, self.weight_quantizer.axis)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compute(inputs, *self.effective())

    def effective(self) -> tuple[Tensor, Tensor]:
        """Return the weight and the bias that the layer computes with."""
        if self.is_frozen:
            return self.weight, self.bias
        bias = self.bias
        if self.has_integer_bias and self.weight_quantizer.is_on:
            step = self.bias_step()
            bias = round_through(bias / step) * step
        return self.weight_quantizer(self.weight), bias

    @torch.no_grad()
    def freeze(self) -> None:
        """Round the weight and the bias once for inference, and not in every pass."""
        for parameter, value in zip((self.weight, self.bias), self.effective(), strict=True):
            parameter.copy_(value)
        self.is_frozen = True

    @torch.no_grad()
    def bias_step(self) -> Tensor:
        step = self.site.quantizer.step() * self.weight_quantizer.step()
        return step.repeat(len(self.bias) // len(step)) if step.dim() else step

    @torch.no_grad()
    def project(self) -> None:
        """Bring the grids back within their limits, after any update. A channel of tiny weights
        gets a step at which its bias still fits an int32.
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

    @torch.no_grad()
    def fold(self, factors: Tensor, mean: Tensor | float = 0, shift: Tensor | float = 0) -> None:
        """Make the layer compute `factors * (output - mean) + shift`."""
        self.weight.mul_(self.along_outputs(factors))
        self.bias.copy_(factors * (self.bias - mean) + shift)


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
    """The weight is inputs x outputs of a group, so the groups share the grids of that axis."""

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
    """Hugging Face's linear layer, quantized. The table of layers knows both by this name."""

    def __init__(self, nx: int, nf: int) -> None:
        super().__init__()
        self.nx, self.nf = nx, nf

    def compute(self, inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return inputs @ weight + bias


# The key is `forward`, since a subclass with its own may compute anything.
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
    """Return the class that computes the same with quantized weights, or None."""
    if is_transposed_linear(layer):
        original = next(base for base in type(layer).__mro__ if base.__name__ == "Conv1D")
        return Conv1D if type(layer).forward is vars(original).get("forward") else None
    return QUANTIZED_CLASSES.get(type(layer).forward)


def quantized_layer(plain: Any, is_deployed: bool, per_channel: bool) -> QuantizedLayer:
    """Make a quantized layer with a copy of the plain layer's effective weight and bias."""
    plain = plain_copy(plain)
    layer, (_, axis) = _without_weights(plain), weight_axes(plain)["weight"]
    n_channels, bias = plain.weight.shape[axis], getattr(plain, "bias", None)
    if bias is None:
        n_outputs = plain.out_channels if isinstance(plain, _ConvNd) else n_channels
        bias = plain.weight.new_zeros(n_outputs)
    layer.weight, layer.bias = nn.Parameter(plain.weight.detach()), nn.Parameter(bias.detach())
    form = Form.SYMMETRIC if is_deployed else Form.AFFINE
    n_grids = n_channels if per_channel else None
    layer.weight_quantizer = Quantizer(FULL_BITS, form, n_grids, axis=axis)
    layer.has_integer_bias = is_deployed
    return layer


def _without_weights(plain: Any) -> QuantizedLayer:
    if is_transposed_linear(plain):
        return Conv1D(*plain.weight.shape)
    names: tuple[str, ...] = ("in_features", "out_features")
    if isinstance(plain, _ConvNd):
        names = CONVOLUTION_OPTIONS + ("output_padding",) * plain.transposed
    return quantized_class(plain)(**{name: getattr(plain, name) for name in names}, device="meta")
