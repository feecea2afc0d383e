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
from torch.utils._python_dispatch import TorchDispatchMode

from utilities.metrics.layers import PRUNABLE_LAYERS, evaluating, prunable_weights

aten = torch.ops.aten
# Where the two factors stand among a product's arguments.
PRODUCTS = {aten.mm: 0, aten.bmm: 0, aten.addmm: 1, aten.baddbmm: 1}


@dataclass
class Cost:
    by_weight: dict[str, int]  # a tied weight counts at each use
    attention: int = 0  # products of two activations, which no mask makes cheaper

    @property
    def flops(self) -> int:
        return sum(self.by_weight.values())


def measure_cost(model: nn.Module, input_shape: Sequence[int]) -> Cost:
    counter = _Counter(prunable_weights(model))
    image = next(model.parameters()).new_zeros(1, *input_shape)
    with ExitStack() as hooks, evaluating(model), _unfused_attention(), counter:
        for layer in model.modules():
            if isinstance(layer, PRUNABLE_LAYERS):
                hooks.enter_context(layer.register_forward_pre_hook(counter.enter_layer))
                hooks.enter_context(layer.register_forward_hook(counter.leave_layer))
        model(image)
    return counter.cost


class _Counter(TorchDispatchMode):
    def __init__(self, weights: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.cost = Cost(dict.fromkeys(weights, 0))
        self.keys = {_address(weight): key for key, weight in weights.items()}
        self.running: list[Any] = []

    def enter_layer(self, layer: nn.Module, _inputs: object) -> None:
        self.running.append(layer.weight)

    def leave_layer(self, *_call: object) -> None:
        self.running.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.overloadpacket is aten.convolution:
            image, weight, is_transposed = args[0], args[1], args[6]
            n_values = (image if is_transposed else output).numel()
            self._add([weight], n_values * math.prod(weight.shape[1:]))
        elif (first := PRODUCTS.get(func.overloadpacket)) is not None:
            self._add(args[first : first + 2], output.numel() * args[first].shape[-1])
        return output

    def _add(self, factors: Sequence[Tensor], count: int) -> None:
        """A layer that standardises its weight multiplies with a copy, so it is asked last."""
        for address in map(_address, (*factors, *self.running[-1:])):
            if address in self.keys:
                self.cost.by_weight[self.keys[address]] += count
                return
        self.cost.attention += count


def _address(tensor: Tensor) -> int:
    """Equal for a weight and its transposes and slices."""
    return tensor.untyped_storage().data_ptr()


@contextmanager
def _unfused_attention() -> Iterator[None]:
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
