"""Which kernels a run uses, and stand-ins for a few of PyTorch's that need no C.

The stand-ins act only inside training steps, so every measurement runs on the stock kernels.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from utilities.devices import device_name
from utilities.seeding import CPU

# Below these, the call's own cost outweighs the gain.
LEAST_DROPOUT_VALUES = 2**15
LEAST_MULTIPLY_ADDS = 2**24

OWN, PYTORCH = "prunelab", "pytorch"  # as a run records them
KERNELS = ContextVar("kernels", default=PYTORCH)  # those of the run that is training


@contextmanager
def using_kernels(name: str) -> Iterator[None]:
    token = KERNELS.set(name)
    try:
        yield
    finally:
        KERNELS.reset(token)


def fast_kernels(device: torch.device) -> AbstractContextManager[Any]:
    """Speed up dropout and linear layers on a CPU. Use this for the built-in models alone:
    activation checkpointing, for one, would repeat a dropout with the stock kernel's draws.
    """
    return _StandIns(_FAST) if device.type == "cpu" else nullcontext()


def repeatable_pooling(device: torch.device) -> AbstractContextManager[Any]:
    """Make adaptive pooling of slices, since CUDA has no deterministic gradient for PyTorch's."""
    is_needed = device.type == "cuda" and torch.are_deterministic_algorithms_enabled()
    return _StandIns(_POOLINGS) if is_needed else nullcontext()


class _StandIns(TorchFunctionMode):
    def __init__(self, table: dict[object, Callable[..., Tensor]]) -> None:
        super().__init__()
        self.table = table

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.table.get(func, func)(*args, **(kwargs or {}))


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Take four 16-bit draws from each random number, where PyTorch takes one; so p is rounded
    to a multiple of 1/65536.
    """
    n_dropped, size = round(p * 2**16), input.numel()
    if not training or inplace or size < LEAST_DROPOUT_VALUES or not 0 < n_dropped < 2**16:
        return functional.dropout(input, p, training, inplace)
    numbers = torch.empty((size + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
    draws = numbers.view(torch.int16)[:size].view(input.shape)
    if KERNELS.get() == OWN and input.dim() == 4 and not input.is_contiguous():
        # A product is several times as fast if both factors have their channels last.
        draws = draws.view(input.movedim(1, 3).shape).movedim(3, 1)
    factors = draws.float().ge_(n_dropped - 2**15).mul_(2**16 / (2**16 - n_dropped))
    return input * factors.to(input.dtype)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    is_large = weight.dim() == 2 and input.numel() * len(weight) >= LEAST_MULTIPLY_ADDS
    is_float32 = input.dtype == weight.dtype == torch.float32
    if is_large and is_float32 and prefers_onednn() and not torch.is_autocast_enabled("cpu"):
        return _OneDnnLinear.apply(input, weight, bias)
    return functional.linear(input, weight, bias)


@functools.cache
def prefers_onednn() -> bool:
    """PyTorch multiplies matrices with MKL, which runs at half oneDNN's speed on these CPUs."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return has_avx512 and "AMD" in device_name(CPU) and torch.backends.mkldnn.is_available()


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs, weight)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), needed = context.saved_tensors, context.needs_input_grad
        rows = gradient.reshape(-1, len(weight))
        return (
            _product(gradient, weight.T) if needed[0] else None,
            _product(rows.T, inputs.reshape(len(rows), -1).T) if needed[1] else None,
            rows.sum(0) if needed[2] else None,
        )


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left · rightᵀ + bias. oneDNN is fast only if `right` is dense by rows or columns."""
    right = right if right.T.is_contiguous() else right.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _pooled(
    n_dims: int,
    reduce: Callable[[Tensor, int], Tensor],
    input: Tensor,
    output_size: int | Sequence[int | None],
    return_indices: bool = False,  # with True, PyTorch dispatches another function
) -> Tensor:
    """A mean or maximum over a box is that over each of its sides in turn."""
    sizes = [output_size] * n_dims if isinstance(output_size, int) else output_size
    for dim, size in zip(range(-n_dims, 0), sizes, strict=True):
        length = input.shape[dim]
        if size is not None and size != length:
            bounds = [(n * length // size, -(-(n + 1) * length // size)) for n in range(size)]
            windows = [input.narrow(dim, first, end - first) for first, end in bounds]
            input = torch.stack([reduce(window, dim) for window in windows], dim)
    return input


def _maximum(window: Tensor, dim: int) -> Tensor:
    return window.max(dim).values  # unlike `amax`, it gives the gradient to one of equal values


_FAST: dict[object, Callable[..., Tensor]] = {
    functional.dropout: dropout,
    functional.linear: linear,
}
_POOLINGS: dict[object, Callable[..., Tensor]] = {
    getattr(functional, f"adaptive_{kind}_pool{n_dims}d"): functools.partial(
        _pooled, n_dims, reduce
    )
    for kind, reduce in (("avg", torch.mean), ("max", _maximum))
    for n_dims in (1, 2, 3)
}
