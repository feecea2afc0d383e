"""A tensor that stands for a map which is not computed yet, or which is held in another layout."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from models.kernels.layer import Activation
from utilities.seeding import CPU

SHAPE_QUERIES = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
}


CUSTOM_FUNCTION = "passes its maps to a custom autograd function or a backward hook"


class NeedsPlainTensors(Exception):
    """The model does what promises cannot serve, so the pass must be run again without them."""


@dataclass
class Origin:
    """The forward pass that made a promise."""

    is_running: bool = True
    # The refusal is kept, since TorchScript or the model's own code may catch the exception.
    refusal: str | None = None

    def refuse(self, reason: str) -> NoReturn:
        self.refusal = reason
        raise NeedsPlainTensors(reason)


class Promise(Tensor):
    """Any function that is called on a promise gets the real tensor, in the promised layout."""

    content: Activation | Tensor
    promised_layout: torch.memory_format
    is_shown = False  # whether the model has the real tensor, and so may have changed it
    has_gradient = False
    origin: Origin

    @staticmethod
    def of(values: Activation | Tensor, layout: torch.memory_format, origin: Origin) -> "Promise":
        shape = shape_of(values)
        _, n_channels, height, width = shape
        row = width * n_channels
        strides = (height * row, 1, row, n_channels) if layout == torch.channels_last else None
        promise: Promise = Tensor._make_wrapper_subclass(
            Promise, shape, strides, dtype=torch.float32, device=CPU
        )
        promise.promised_layout, promise.origin = layout, origin
        return promise.set(values)

    def set(self, values: Activation | Tensor) -> "Promise":
        self.content = values
        inputs = values.tensors if isinstance(values, Activation) else (values,)
        wants_gradient = any(t is not None and t.requires_grad for t in inputs)
        if wants_gradient and torch.is_grad_enabled() and not self.has_gradient:
            self.has_gradient = True
            refuse = self.origin.refuse
            with torch._C.DisableTorchFunction():
                self.requires_grad_().register_hook(lambda _: refuse(CUSTOM_FUNCTION))
        return self

    def computed(self) -> Tensor:
        """Return the real tensor in whichever layout it has."""
        if isinstance(self.content, Activation):
            with torch.inference_mode(False), torch.set_grad_enabled(self.has_gradient):
                self.content = self.content.computed()
        return self.content

    def shown(self) -> Tensor:
        self.check()
        if not self.is_shown:
            with torch.inference_mode(False), torch.set_grad_enabled(self.has_gradient):
                self.content = self.computed().contiguous(memory_format=self.promised_layout)
            self.is_shown = True
        return self.computed()

    def check(self) -> None:
        """A custom autograd function would cut the gradient, since it takes a promise for a leaf.
        Unlike `no_grad`, such a function also turns forward gradients off. It gives its outputs a
        `grad_fn`.
        """
        with torch._C.DisableTorchFunction():
            is_output = self.grad_fn is not None
        in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        is_input = in_function and self.origin.is_running and self._wants_gradient()
        if is_input or is_output:
            self.origin.refuse(CUSTOM_FUNCTION)

    def _wants_gradient(self) -> bool:
        """A tensor that the model has changed in place may have gained a gradient."""
        return self.has_gradient or (self.is_shown and self.computed().requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SHAPE_QUERIES and not args[0].is_shown:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(Promise, Promise.shown, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Only code that is not Python gets here, and it is too late to record a gradient."""
        for argument in tree_leaves((args, kwargs)):
            if isinstance(argument, Promise) and argument._wants_gradient():
                argument.origin.refuse("passes its maps to compiled code")
        return cls.__torch_function__(func, types, args, kwargs)


def shape_of(values: Activation | Tensor) -> torch.Size:
    return values.x.shape if isinstance(values, Activation) else values.shape
