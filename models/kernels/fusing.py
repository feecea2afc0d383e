"""Running a plain model's own code on the training kernels, with no tracing.

Under `Fusing`, BatchNorm returns a promise of its output, and a sum and a ReLU add themselves to
that promise. A convolution then does all of it as it reads its input. Any other function gets the
real tensor, which is computed at that moment, in the layout that PyTorch would have given it.
"""

import weakref
from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from models.kernels.layer import Activation, Convolved, convolve, moments_of
from models.kernels.promise import SHAPE_QUERIES, NeedsPlainTensors, Origin, Promise, shape_of

CHANNELS_LAST = torch.channels_last
LEAST_VALUES = 2**13  # in a map that is worth the kernels' call
# Winograd pays from this many tiles, if outputs fill this share of them. With fewer tiles,
# transforming the weights costs more than it saves. A stride of 2 keeps a quarter of each tile, and
# a wide layer then has little to spare.
LEAST_TILES_AND_FILL, IF_STRIDED_AND_WIDE = (48, 0.5), (256, 0.85)


class Fusing(TorchFunctionMode):
    """Each handler returns None for a call that it leaves to PyTorch."""

    def __init__(self) -> None:
        super().__init__()
        self.origin, self.has_served = Origin(), False
        self.n_calls = self.n_multiply_adds = 0  # of all functions, and in Winograd's layers
        self.promises: list[weakref.ref[Promise]] = []  # those that may be pending
        self.latest: Convolved | None = None  # the latest convolution, while its moments hold

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self.origin.is_running = False
        if self.origin.refusal:
            raise NeedsPlainTensors(self.origin.refusal)
        if error[0] is None:
            self.settle()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.n_calls += 1
        obstacle = "takes or hooks gradients" if func in _GRADIENT_QUERIES else _obstacle()
        if obstacle and self.has_served:
            self.origin.refuse(obstacle)
        is_plain_mode = not (torch.is_autocast_enabled("cpu") or torch.is_inference_mode_enabled())
        if func in _HANDLERS and not obstacle and is_plain_mode:
            result = _HANDLERS[func](self, func, *args, **kwargs)
            if result is not None:
                return result
        # BatchNorm counts its batches in an integer, which no map depends on.
        if func not in _READERS and not (func is Tensor.add_ and args[0].dtype == torch.int64):
            self.settle()
        return func(*args, **kwargs)

    def settle(self) -> None:
        """Compute what is pending, before a function that might change its inputs in place."""
        for reference in self.promises:
            if (promise := reference()) is not None:
                promise.computed()
        self.promises, self.latest = [], None

    def promise(self, values: Activation | Tensor, layout: torch.memory_format) -> Tensor:
        if isinstance(values, Tensor) and layout == CHANNELS_LAST:
            return values
        self.has_served, promise = True, Promise.of(values, layout, self.origin)
        self.promises.append(weakref.ref(promise))
        return promise

    def conv2d(
        self,
        func: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor | None:
        if not (shape := _map_shape(input)) or not _is_plain(weight) or weight.dim() != 4:
            return None
        layout = CHANNELS_LAST if _layout_of(weight) == CHANNELS_LAST else _layout_of(input)
        step, margin = _for_both_axes(stride), _for_both_axes(padding)
        is_simple = groups == _for_both_axes(dilation) == 1 and step in (1, 2) and margin in (0, 1)
        fits = weight.shape[1:] == (shape[1], 3, 3) and _are_vectors(weight.shape[0], bias)
        suits = is_simple and fits and _suits_winograd(shape, weight.shape[0], step, margin)
        if suits and _is_learnt(weight):
            pending = _pending(input)
            if pending is None or (pending.skip is not None and margin == 0):
                pending = Activation(_channels_last(input))
            if not weight.is_contiguous():
                weight = weight.contiguous(memory_format=CHANNELS_LAST)
            self.has_served, self.latest = True, convolve(pending, weight, bias, step, margin)
            self.n_multiply_adds += self.latest.y.numel() * shape[1] * 9
            if isinstance(input, Promise) and self.latest.activation is not None:
                input.set(self.latest.activation)
            return self.promise(self.latest.y, layout)
        # An image's few channels are cheap to move last, and then all later layers have them so.
        is_last = _is_hidden(input) or layout == CHANNELS_LAST or shape[1] <= 4
        # PyTorch would move the weights' channels too, which for a small map costs more.
        if not is_last or (
            layout != CHANNELS_LAST
            and weight.shape[2:] != (1, 1)
            and weight.numel() > shape.numel()
        ):
            return func(input, weight, bias, stride, padding, dilation, groups)
        y = func(_channels_last(input), weight, bias, stride, padding, dilation, groups)
        return self.promise(y, layout)

    def batch_norm(
        self,
        _func: Any,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor | None:
        vectors = (running_mean, running_var, weight, bias)
        if not (shape := _map_shape(input)) or not _are_vectors(shape[1], *vectors) or not eps > 0:
            return None
        layout, n_pixels = _layout_of(input), shape.numel() // shape[1]
        is_last = layout == CHANNELS_LAST or _is_hidden(input)
        running = [vector for vector in vectors[:2] if vector is not None]
        tracks = len(running) == 2
        if not (is_last and n_pixels > 1 and (training or tracks)):
            return None
        x, owns_moments = _channels_last(input), False
        if not training:
            moments = torch.stack(running)
        elif self.latest is not None and self.latest.y is x:
            moments = self.latest.moments_in_use()
        else:
            moments, owns_moments = moments_of(x), True
        if training and tracks:
            mean, variance = moments.detach().unbind()
            # PyTorch's BatchNorm does not count this as a change in place either.
            running[0].data.lerp_(mean, momentum)
            running[1].data.lerp_(variance * (n_pixels / (n_pixels - 1)), momentum)
        return self.promise(
            Activation(x, moments, weight, bias, None, eps, False, owns_moments), layout
        )

    def relu(self, func: Any, input: Any, inplace: bool = False) -> Tensor | None:
        if (pending := _pending(input)) is None:
            return self.in_any_layout(func, input, **({"inplace": True} if inplace else {}))
        rectified = pending._replace(is_rectified=True)
        return self.extended(input, rectified, inplace or func in _IN_PLACE)

    def add(self, func: Any, *terms: Any, **options: Any) -> Tensor | None:
        if len(terms) == 2 and not options and _map_shape(terms[0]) == _map_shape(terms[1]):
            is_in_place = func in _IN_PLACE
            for first, second in (terms,) if is_in_place else (terms, terms[::-1]):
                pending = _pending(first)
                if pending is None or pending.skip is not None or pending.is_rectified:
                    continue
                if is_in_place or _layout_of(first) == _layout_of(second):
                    return self.extended(
                        first, pending._replace(skip=_channels_last(second)), is_in_place
                    )
        return self.in_any_layout(func, *terms, **options)

    def cat(self, func: Any, tensors: Any, *args: Any, **kwargs: Any) -> Tensor | None:
        if "out" in kwargs or not tensors or not all(map(_is_hidden, tensors)):
            return None
        layouts = {promise.promised_layout for promise in tensors}
        layout = CHANNELS_LAST if layouts == {CHANNELS_LAST} else torch.contiguous_format
        return self.promise(func([_real(promise) for promise in tensors], *args, **kwargs), layout)

    def extended(self, promise: Promise, values: Activation, is_in_place: bool) -> Tensor:
        return promise.set(values) if is_in_place else self.promise(values, promise.promised_layout)

    def in_any_layout(
        self, func: Any, input: Any = None, *args: Any, **kwargs: Any
    ) -> Tensor | None:
        """Keep the channels last through a function that needs no particular layout."""
        if not _is_hidden(input) or input.promised_layout == CHANNELS_LAST or "out" in kwargs:
            return None
        self.settle()
        real, *others = map(_real, (input, *args))
        result = func(real, *others, **kwargs)
        if result is real:
            return input.set(result)
        is_map = _is_plain(result) and result.dim() == 4
        return self.promise(result, input.promised_layout) if is_map else result.contiguous()


def _obstacle() -> str | None:
    # Activation checkpointing hooks the saved tensors, and would repeat the layers unfused.
    if torch._C._autograd._top_saved_tensors_default_hooks(True):
        return "uses activation checkpointing"
    return "uses torch.func" if torch._C._are_functorch_transforms_active() else None


def _suits_winograd(shape: torch.Size, n_outputs: int, stride: int, padding: int) -> bool:
    """The rule is fixed, since a choice by timing would make runs differ."""
    n_images, n_inputs, *sides = shape
    height, width = (max(side + 2 * padding - 2, 0) for side in sides)
    n_tiles = n_images * -(-height // 4) * -(-width // 4)
    is_costly = stride == 2 and n_inputs > 64
    least_tiles, least_fill = IF_STRIDED_AND_WIDE if is_costly else LEAST_TILES_AND_FILL
    fills_tiles = n_images * height * width >= least_fill * 16 * n_tiles
    # With few inputs, as in a first layer, the transforms cost more than the products save.
    is_deep = n_inputs >= 8 or (stride == 1 and n_outputs <= 16)
    return is_deep and fills_tiles and n_tiles >= min(least_tiles, max(n_inputs, n_outputs))


def _is_learnt(weight: Tensor) -> bool:
    """A fixed filter, such as one that counts a mask's pixels, may need exact sums and zeros."""
    return weight.requires_grad or len(weight[0].unique()) > 9


def _is_plain(value: Any) -> bool:
    is_tensor = type(value) is Tensor or type(value) is nn.Parameter
    return (
        is_tensor
        and value.dtype == torch.float32
        and value.is_cpu
        and value.layout == torch.strided
    )


def _are_vectors(size: int, *values: Any) -> bool:
    return all(
        v is None or (_is_plain(v) and v.shape == (size,) and v.is_contiguous()) for v in values
    )


def _is_hidden(value: Any) -> TypeGuard[Promise]:
    return isinstance(value, Promise) and not value.is_shown


def _map_shape(value: Any) -> torch.Size | None:
    """Return the shape of a batch of float maps that is worth the kernels' call."""
    if _is_hidden(value):
        return shape_of(value.content)
    value = _real(value)
    is_map = _is_plain(value) and value.dim() == 4
    return value.shape if is_map and value.numel() >= LEAST_VALUES else None


def _layout_of(tensor: Tensor) -> torch.memory_format:
    if _is_hidden(tensor):
        return tensor.promised_layout
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=CHANNELS_LAST)):
        return suggest_memory_format(tensor)  # which is too slow to ask for every map
    _, channel_step, *pixel_steps = tensor.stride()
    return CHANNELS_LAST if channel_step == 1 and pixel_steps != [1, 1] else torch.contiguous_format


def _pending(value: Any) -> Activation | None:
    """Return what a promise is still to compute, if it may be fused in this gradient mode."""
    if not isinstance(value, Promise) or not isinstance(value.content, Activation):
        return None
    value.check()
    return value.content if value.has_gradient == torch.is_grad_enabled() else None


def _real(value: Any) -> Any:
    if not isinstance(value, Promise):
        return value
    value.check()
    return value.computed()


def _channels_last(tensor: Tensor) -> Tensor:
    return _real(tensor).contiguous(memory_format=CHANNELS_LAST)


def _for_both_axes(value: Any) -> int:
    """Return a convolution's stride, padding or dilation, or -1 if the axes differ in it."""
    if isinstance(value, str):
        return {"valid": 0, "same": 1}.get(value, -1)
    values = set(value) if isinstance(value, tuple | list) else {value}
    return values.pop() if len(values) == 1 else -1


_IN_PLACE = {torch.relu_, Tensor.relu_, Tensor.add_}
_READERS = {*SHAPE_QUERIES, Tensor.__getitem__, functional.pad}
_GRADIENT_QUERIES = {
    *(torch.autograd.grad, torch.autograd.backward),
    *(Tensor.backward, Tensor.register_hook, Tensor.retain_grad),
}
_HANDLERS: dict[object, Callable[..., Tensor | None]] = {
    torch.conv2d: Fusing.conv2d,
    torch.cat: Fusing.cat,
    functional.batch_norm: Fusing.batch_norm,
    **dict.fromkeys(
        (functional.relu, torch.relu, torch.relu_, Tensor.relu, Tensor.relu_), Fusing.relu
    ),
    **dict.fromkeys((torch.add, Tensor.add, Tensor.add_), Fusing.add),
    **dict.fromkeys(
        (
            *(functional.max_pool2d, functional.avg_pool2d, functional.adaptive_avg_pool2d),
            *(functional.leaky_relu, functional.hardtanh, functional.hardswish, functional.relu6),
            *(functional.silu, functional.gelu, functional.dropout, Tensor.mul, Tensor.mean),
        ),
        Fusing.in_any_layout,
    ),
}
