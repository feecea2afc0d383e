"""The one quantizer, for weights and activations on every path."""

from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, nn

LEAST_RANGE, MOST_RANGE = 1e-6, 1e5
FLOAT_BITS = 32


class Form(Enum):
    AFFINE = auto()
    UNSIGNED = auto()  # affine with the offset fixed at 0, as after a ReLU
    SYMMETRIC = auto()


class Quantizer(nn.Module):
    """Rounds to `step * (code - zero_point)`. The zero point is a code, so 0 stays exactly 0."""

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
        """To be called after any update."""
        self.range.clamp_(LEAST_RANGE, self.ceiling)
        if self.offset is not None:
            self.offset.clamp_(max=0).clamp_(min=-self.range)

    def extra_repr(self) -> str:
        return f"{self.bits} bits, {self.form.name.lower()}{'' if self.is_on else ', off'}"

    def _grid(self, values: Tensor) -> tuple[Tensor, Tensor]:
        step, zero_point = self.step(), self.zero_point()
        return by_channel(step, values, self.axis), by_channel(zero_point, values, self.axis)


def by_channel(factors: Tensor, values: Tensor, axis: int = 0) -> Tensor:
    """`factors`, shaped to broadcast along that axis of `values`."""
    return factors.view(-1, *[1] * (values.dim() - 1 - axis)) if factors.dim() else factors


def round_through(values: Tensor) -> Tensor:
    """Halves go to the even integer, as in ONNX. The derivative is 1."""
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
