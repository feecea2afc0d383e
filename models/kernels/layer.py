"""The training kernels as one differentiable layer: BatchNorm, sum, ReLU and a 3 × 3 convolution.

A convolution also measures the moments of its output, and returns them as a tensor with a gradient.
The next layer normalises by them as it reads its input. So BatchNorm needs no pass of its own, and
the chain rule through the moments gives its gradient.
"""

import ctypes
import functools
from ctypes import c_double, c_int64, c_void_p
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.kernels import build

_OF_ACTIVATION = ("x", "moments", "gamma", "beta", "skip")
_INPUTS = (*_OF_ACTIVATION, "weight", "bias")
_GRADIENTS = (*_OF_ACTIVATION, "weight")  # those that the kernels compute
_SCRATCH = build.Scratch()


class Activation(NamedTuple):
    """ReLU(BatchNorm(x) + skip), where each step is optional. Maps have their channels last."""

    x: Tensor
    moments: Tensor | None = None  # a row of means, and one of variances
    gamma: Tensor | None = None
    beta: Tensor | None = None
    skip: Tensor | None = None
    epsilon: float = 0.0
    is_rectified: bool = False
    owns_moments: bool = False  # whether they come from `moments_of(x)`, and have no gradient

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.x, self.moments, self.gamma, self.beta, self.skip

    def computed(self) -> Tensor:
        return _Layer.apply(*self.tensors, None, None, self, 1, 0, None)[0]


class Convolved(NamedTuple):
    activation: Tensor | None  # only that of a sum, since the next sum will need it
    y: Tensor
    moments: Tensor
    keeper: Tensor  # an empty tensor that the layer has saved for its backward pass

    def moments_in_use(self) -> Tensor:
        """The gradient through the moments needs y, so the saved `keeper` now takes its values.
        Saving y at once would keep it alive in models that have no BatchNorm after it.
        """
        self.keeper.data = self.y.data
        return self.moments


def convolve(
    source: Activation, weight: Tensor, bias: Tensor | None, stride: int, padding: int
) -> Convolved:
    """The stride is 1 or 2. The padding is 1, or else 0 for a source without a skip."""
    keeper = torch.empty(0)
    arguments = (*source.tensors, weight, bias, source, stride, padding, keeper)
    activation, y, moments = _Layer.apply(*arguments)
    return Convolved(activation, y, moments, keeper)


def moments_of(x: Tensor) -> Tensor:
    moments = x.new_empty(2, x.shape[1])
    _call(library().measure, _describe(Activation(x), None, 1, 0), x=x, y_moments=moments)
    return moments


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        *inputs, source, stride, padding, keeper = arguments
        x, moments, gamma, beta, skip, weight, _ = inputs
        activation = y = y_moments = None
        if weight is None or skip is not None:
            activation = _new_map(*x.shape)
        if weight is not None:
            sizes = ((size + 2 * padding - 3) // stride + 1 for size in x.shape[2:])
            y = _new_map(x.shape[0], weight.shape[0], *sizes)
            y_moments = x.new_empty(2, weight.shape[0])
        context.layer = _describe(source, weight, stride, padding)
        tensors = dict(zip(_INPUTS, inputs, strict=True))
        _call(
            library().forward,
            context.layer,
            **tensors,
            activation=activation,
            y=y,
            y_moments=y_moments,
        )
        # Only what PyTorch's own layers keep is kept, so a model may change the rest in place.
        is_needed = skip is not None and (source.is_rectified or weight is not None)
        kept = activation if is_needed else None
        context.save_for_backward(x, moments, gamma, beta, kept, weight, keeper, y_moments)
        context.set_materialize_grads(False)
        return activation, y, y_moments

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        x, moments, gamma, beta, activation, weight, y, y_moments = context.saved_tensors
        d_activation, d_y, d_y_moments = gradients
        if d_y is None and d_activation is None:
            return (None,) * len(context.needs_input_grad)
        needed = dict(zip(_INPUTS, context.needs_input_grad, strict=False))
        found = {}
        if any(needed[name] for name in _OF_ACTIVATION):
            found["x"] = _new_map(*x.shape)
            if moments is not None:
                found["moments"] = torch.empty_like(moments)
                found["gamma"], found["beta"] = x.new_empty(x.shape[1]), x.new_empty(x.shape[1])
            if needed["skip"]:
                found["skip"] = _new_map(*x.shape)
        if d_y is not None and needed["weight"]:
            found["weight"] = torch.empty_like(weight)
        _call(
            library().backward,
            context.layer,
            x=x,
            moments=moments,
            gamma=gamma,
            beta=beta,
            skip=None,
            activation=activation,
            y=y,
            y_moments=y_moments,
            weight=None if d_y is None else weight,
            d_y=_channels_last(d_y),
            d_y_moments=d_y_moments,
            d_activation=_channels_last(d_activation),
            **{f"d_{name}": found.get(name) for name in _GRADIENTS},
        )
        if d_y is not None and needed["bias"]:
            found["bias"] = d_y.sum((0, 2, 3)) + (0 if d_y_moments is None else d_y_moments[0])
        return (
            *(found.get(name) if needed[name] else None for name in _INPUTS),
            None,
            None,
            None,
            None,
        )


def _new_map(n_images: int, n_channels: int, height: int, width: int) -> Tensor:
    """NumPy allocates it, since glibc does not reuse PyTorch's aligned blocks for the next of the
    same size. That would grow the heap by a third, and NumPy also asks for huge pages.
    """
    values = build.aligned(4 * n_images * n_channels * height * width).view(np.float32)
    return torch.from_numpy(
        values.reshape(n_images, height, width, n_channels).transpose(0, 3, 1, 2)
    )


def _channels_last(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.contiguous(memory_format=torch.channels_last)


class _Description(ctypes.Structure):
    """The `Layer` of `training/layer.h`."""

    _fields_ = (
        *((name, c_int64) for name in ("n_threads", "n_images", "height", "width", "n_inputs")),
        *((name, c_int64) for name in ("is_rectified", "owns_moments")),
        ("epsilon", c_double),
        *((name, c_void_p) for name in ("x", "moments", "gamma", "beta", "skip", "activation")),
        *((name, c_int64) for name in ("n_outputs", "padding", "stride")),
        ("weight_strides", c_int64 * 4),
        *((name, c_void_p) for name in ("weight", "bias", "y", "y_moments")),
        *((name, c_void_p) for name in ("d_y", "d_y_moments", "d_activation")),
        *((f"d_{name}", c_void_p) for name in _GRADIENTS),
    )


def _describe(source: Activation, weight: Tensor | None, stride: int, padding: int) -> _Description:
    n_images, n_inputs, height, width = source.x.shape
    layer = _Description(
        *(torch.get_num_threads(), n_images, height, width, n_inputs),
        *(source.is_rectified, source.owns_moments, source.epsilon),
    )
    if weight is not None:
        layer.n_outputs, layer.weight_strides = weight.shape[0], weight.stride()
        layer.stride, layer.padding = stride, padding
    return layer


def _call(kernel: Any, layer: _Description, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        setattr(layer, name, None if tensor is None else tensor.data_ptr())
    kernel(layer, _SCRATCH.address(kernel(layer, None)))


@functools.cache
def library() -> ctypes.CDLL:
    loaded = build.load("training", build.processor_flags())
    assert c_int64.in_dll(loaded, "layer_size").value == ctypes.sizeof(_Description)
    for kernel in (loaded.measure, loaded.forward, loaded.backward):
        kernel.argtypes, kernel.restype = (ctypes.POINTER(_Description), c_void_p), c_int64
    return loaded
