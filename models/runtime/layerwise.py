"""Single layers on the sparse kernels, inside a model that keeps its own Python code.

This needs no graph, so it serves a model that branches on its data or generates with a cache.
"""

import ctypes
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from ctypes import c_char_p, c_float, c_int64, c_void_p
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from models.kernels import build
from models.runtime.program import Axis, Program, Step
from models.runtime.watching import Snapshot


@functools.cache
def _library() -> tuple[Any, c_void_p]:
    """Return the kernels, and the function by which they use PyTorch's threads."""
    library = build.load("sparse")
    library.prunelab_load.argtypes = c_char_p, c_int64, c_void_p
    library.prunelab_load.restype = c_char_p
    library.prunelab_free.argtypes = (c_void_p,)
    library.prunelab_run_layer.argtypes = c_void_p, *[c_int64] * 3, *[c_void_p] * 5
    return library, ctypes.cast(build.load("threads").share, c_void_p)


class _Loaded:
    """A program of one step, in the kernels' memory, and the tensors that it was made from."""

    def __init__(self, program: Program, tensors: tuple[Tensor, ...]) -> None:
        self.source, self.address, (library, _) = Snapshot(tensors), c_void_p(), _library()
        self.program = replace(program, steps=[replace(program.steps[0], weight=None)])
        content = program.packed()
        self.error = library.prunelab_load(content, len(content), ctypes.byref(self.address))
        weakref.finalize(self, library.prunelab_free, self.address).atexit = False

    def __call__(self, inputs: Tensor) -> tuple[Tensor, float] | Literal[False] | None:
        """Return the output and the kernel's seconds, None for an input that the kernels do not
        take, or False for one that saturates.
        """
        (step,), n_axes = self.program.steps, self.program.n_axes
        axis = inputs.dim() - 1 - n_axes
        if self.error or axis < 0 or (n_axes and axis != 1) or not inputs.numel():
            return None
        batch, (n_channels, *sizes) = inputs.shape[:axis], inputs.shape[axis:]
        new_sizes = list(map(Axis.result_size, step.axes[2 - n_axes :], sizes))
        if n_channels != self.program.inputs[step.source] or min(new_sizes, default=1) < 1:
            return None
        inputs, seconds = inputs.resolve_neg().contiguous(), c_float()
        output = inputs.new_empty((*batch, step.n_channels, *new_sizes))
        library, share = _library()
        is_done = library.prunelab_run_layer(
            *(self.address, math.prod(batch), *(1, 1, *sizes)[-2:]),
            *(inputs.data_ptr(), output.data_ptr(), ctypes.byref(seconds)),
            *(share, torch.get_num_threads()),
        )
        return (output, seconds.value) if is_done else False


def _linear(input: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    return input, weight, bias, ()


def _addmm(input: Any, mat1: Any, mat2: Any) -> tuple[Any, ...]:
    return mat1, mat2, input, "transposed"


def _convolution(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> tuple[Any, ...]:
    form = (tuple(part) if isinstance(part, list) else part for part in (stride, padding, dilation))
    return input, weight, bias, (*form, groups)


# Each takes a function's arguments, and returns its input, weight and bias, and the layer's form.
READERS: dict[Any, Callable[..., tuple[Any, ...]]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    torch.conv1d: _convolution,
    torch.conv2d: _convolution,
}


def _program(weight: Tensor, bias: Tensor | None, form: Any) -> Program:
    axes, groups, n_axes = [Axis(), Axis()], 1, weight.dim() - 2
    if form == "transposed":
        weight = weight.T
    elif form:
        *parts, groups = form
        by_axis = (part if isinstance(part, tuple) else (part,) for part in parts)
        for window, stride, pad, dilation in zip(
            weight.shape[2:], *(p * n_axes for p in by_axis), strict=False
        ):
            total = (
                {"same": (window - 1) * dilation, "valid": 0}[pad]
                if isinstance(pad, str)
                else 2 * pad
            )
            axes.append(Axis(window, stride, dilation, total // 2, total - total // 2))
    # NumPy gets copies, since a snapshot has to compare all that NumPy has seen.
    kernel = weight.clone().numpy().reshape(*weight.shape[:2], axes[-2].window, axes[-1].window)
    shift = 0 if bias is None else bias.clone().numpy()
    step = Step(
        "input",
        "output",
        len(kernel),
        (axes[-2], axes[-1]),
        weight=kernel,
        bias=shift,
        groups=groups,
    )
    return Program([step], {step.source: kernel.shape[1] * groups}, [step.result], n_axes)


class LayerCall:
    """It stands in for a layer's `forward`, which it runs with the product on the kernels.

    With gradients on, under a tracer, or once the layer has other weights, PyTorch computes it.
    """

    def __init__(self, layer: nn.Module) -> None:
        self.layer: Any = layer
        self.is_calibrating, self.n_saturated, self.seconds = False, 0, math.inf
        self.ranges: dict[str, Any] = {}
        self.loaded: dict[Hashable, _Loaded] = {}  # A weight is packed when it is first used.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded": {}}

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        own = functools.partial(type(self.layer).forward, self.layer, *positional, **keywords)
        if torch.is_grad_enabled() or is_traced() or torch.is_autocast_enabled("cpu"):
            return own()
        with _Intercepting(self):
            return own()

    def product(self, inputs: Any, weight: Any, bias: Any, form: Hashable) -> Tensor | None:
        tensors = (weight,) if bias is None else (weight, bias)
        is_own_weight = weight is self.layer.weight
        is_own_bias = bias is None or (bias is self.layer.bias and bias.dim() == 1)
        if not (is_own_weight and is_own_bias and type(inputs) is Tensor) or inputs.is_nested:
            return None
        if any(
            (t.dtype, t.is_cpu, t.layout) != (torch.float32, True, torch.strided)
            for t in (inputs, *tensors)
        ):
            return None
        if self.is_calibrating:
            program = _program(weight, bias, form)
            program.ranges = self.ranges
            if not program.n_axes or inputs.dim() == weight.dim():
                program.calibrate([inputs])
            self.loaded = {}
            return None
        if not (loaded := self.loaded.get(form)):
            program = _program(weight, bias, form)
            program.ranges = self.ranges
            self.loaded = {form: (loaded := _Loaded(program, tensors))}
        if list(map(id, tensors)) != list(map(id, loaded.source.tensors)):
            return None
        if loaded.source.has_changed():
            return None
        if not (done := loaded(inputs)):
            self.n_saturated += done is False
            return None
        self.seconds = min(self.seconds, done[1])
        return done[0]


class _Intercepting(TorchFunctionMode):
    def __init__(self, call: LayerCall) -> None:
        super().__init__()
        self.call = call

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = func in READERS and kwargs.keys().isdisjoint(("alpha", "beta", "out"))
        output = self.call.product(*READERS[func](*args, **kwargs)) if is_product else None
        return func(*args, **kwargs) if output is None else output


def is_traced() -> bool:
    return bool(torch.jit.is_tracing() or torch.compiler.is_compiling())
