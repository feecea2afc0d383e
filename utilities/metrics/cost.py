"""The multiply-adds that one input costs, counted where PyTorch executes them.

Hooks on the layers would miss a weight that is used without calling its layer, as attention does.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from utilities.calls import Arguments, Example, feed
from utilities.metrics.layers import (
    PRUNABLE_LAYERS,
    evaluating,
    holds_experts,
    prunable,
    unfused_transformers,
    weight_axes,
)
from utilities.metrics.reparametrizations import plain_view

aten = torch.ops.aten
# Where the two factors stand among a product's arguments.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1, aten._grouped_mm: 0}
# A product with what these make of a stack of matrices is still a product with a parameter.
COPIES = {aten.clone, aten._to_copy, aten.index, aten.index_select}
# These use each of their weights once for each row of their first input. Which kernels they run
# depends on the device, so they are counted as a whole.
ONCE_A_ROW = {
    *(torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu, torch.bilinear),
    *(torch.lstm_cell, torch.gru_cell, torch.rnn_tanh_cell, torch.rnn_relu_cell),
}


@dataclass
class Cost:
    by_weight: dict[str, int]  # a tied weight counts at each use
    attention: int = 0  # products of two activations, which no mask makes cheaper
    unprunable: int = 0  # products with other parameters, which none does either

    @property
    def flops(self) -> int:
        return sum(self.by_weight.values()) + self.unprunable


def measure_cost(model: nn.Module, input_shape: Example) -> Cost:
    keys = {weight.name: key for key, weight in prunable(model).items()}
    model = plain_view(model)  # computing a weight is no part of an input's cost
    cost = Cost(dict.fromkeys(keys.values(), 0))
    counter = _Counter(cost, {tensor: keys.get(name) for name, tensor in model.named_parameters()})
    zeros = next(model.parameters()).new_zeros
    inputs = input_shape if isinstance(input_shape, Arguments) else zeros(1, *input_shape)
    with ExitStack() as hooks, evaluating(model), unfused_attention(), counter, _Rows(counter):
        for layer in model.modules():
            if isinstance(layer, PRUNABLE_LAYERS):
                hooks.enter_context(layer.register_forward_pre_hook(counter.enter_layer))
                hooks.enter_context(layer.register_forward_hook(counter.leave_layer))
            elif holds_experts(layer):
                hooks.enter_context(
                    layer.register_forward_pre_hook(counter.enter_experts, with_kwargs=True)
                )
                hooks.enter_context(layer.register_forward_hook(counter.leave_experts))
        feed(model, inputs)
    return cost


class _Counter(TorchDispatchMode):
    def __init__(self, cost: Cost, keys: dict[Tensor, str | None]) -> None:
        """`keys` has every parameter, with None for those that are not prunable."""
        super().__init__()
        self.cost, self.keys = cost, keys
        self.by_address = {_address(parameter): key for parameter, key in keys.items()}
        self.running: list[Any] = []
        self.is_paused = False
        self._copies: list[Tensor] = []  # kept, so that no activation gets one's address

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Hiding this class from the compiler would import it, which takes seconds."""
        return False

    def enter_layer(self, layer: nn.Module, _inputs: object) -> None:
        self.running.append(layer.weight)

    def leave_layer(self, *_call: object) -> None:
        self.running.pop()

    def enter_experts(self, layer: nn.Module, *arguments: Any) -> None:
        """Experts that get each token's choices are counted by those, whatever their kernel."""
        given = (leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))
        choices = next((t for t in given if t.dim() == 2 and not t.is_floating_point()), None)
        if choices is not None:
            self.is_paused = True
            for stack in (getattr(layer, name) for name in weight_axes(layer)):
                self.add(self.keys[stack], choices.numel() * stack.numel() // len(stack))

    def leave_experts(self, *_call: object) -> None:
        self.is_paused = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if self.is_paused:
            return output
        if func.overloadpacket is aten.convolution:
            image, weight, is_transposed = args[0], args[1], args[6]
            n_values = (image if is_transposed else output).numel()
            self._add_product([weight], n_values * math.prod(weight.shape[1:]))
        elif (first := PRODUCTS.get(func.overloadpacket)) is not None:
            self._add_product(args[first : first + 2], output.numel() * args[first].shape[-1])
        elif (
            func.overloadpacket in COPIES
            and _is_stack(args[0])
            and _address(args[0]) in self.by_address
        ):
            self.by_address[_address(output)] = self.by_address[_address(args[0])]
            self._copies.append(output)
        return output

    def add(self, key: str | None, count: int) -> None:
        if key is None:
            self.cost.unprunable += count
        else:
            self.cost.by_weight[key] += count

    def _add_product(self, factors: Sequence[Tensor], count: int) -> None:
        """A layer that standardises its weight multiplies with a copy, so it is asked last."""
        addresses = map(_address, (*factors, *self.running[-1:]))
        if keys := [self.by_address[place] for place in addresses if place in self.by_address]:
            self.add(next(filter(None, keys), None), count)
        else:
            self.cost.attention += count


class _Rows(TorchFunctionMode):
    """Counts the functions of `ONCE_A_ROW` in place of their kernels."""

    def __init__(self, counter: _Counter) -> None:
        super().__init__()
        self.counter = counter

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in ONCE_A_ROW:
            return func(*args, **(kwargs or {}))
        rows, *others = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        # By identity, since cuDNN keeps all the weights of a recurrent layer in one storage.
        for tensor in others:
            if tensor in self.counter.keys and tensor.dim() > 1:
                count = math.prod(rows.shape[:-1]) * tensor.numel()
                self.counter.add(self.counter.keys[tensor], count)
        self.counter.is_paused = True
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self.counter.is_paused = False


def _is_stack(tensor: Tensor) -> bool:
    """A learnt token or position has no more than two axes of its own, and is an activation."""
    if tensor.layout != torch.strided:
        return False
    return (
        sum(size > 1 and step > 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        > 2
    )


def _address(tensor: Tensor) -> int:
    """Equal for a weight and its transposes and slices."""
    return tensor.untyped_storage().data_ptr()


@contextmanager
def unfused_attention() -> Iterator[None]:
    with unfused_transformers(), sdpa_kernel(SDPBackend.MATH):
        yield
