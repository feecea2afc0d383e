"""The multiply-adds that one input costs, and the sparsity and norms of a model's weights.

Products are counted where PyTorch executes them. Hooks on the layers would miss a weight that is
used without calling its layer, as attention does.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from models.structure.layers import (
    PRUNABLE_LAYERS,
    effective_weights,
    holds_experts,
    layer_name,
    prunable,
    weight_axes,
)
from models.structure.reparametrizations import plain_view
from utilities.calls import Arguments
from utilities.modes import evaluating, unfused_transformers
from utilities.nesting import tensors_in
from utilities.snapshots import Snapshot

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
    unprunable: int = 0  # products with parameters that no mask covers

    @property
    def flops(self) -> int:
        return sum(self.by_weight.values()) + self.unprunable


def measure_cost(model: nn.Module, example: Arguments) -> Cost:
    keys = {weight.name: key for key, weight in prunable(model).items()}
    model = plain_view(model)  # computing a weight is no part of an input's cost
    cost = Cost(dict.fromkeys(keys.values(), 0))
    counter = _Counter(cost, {tensor: keys.get(name) for name, tensor in model.named_parameters()})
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
        example(model)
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
        given = tensors_in(arguments)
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
        rows, *others = tensors_in((args, kwargs))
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
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return sum(size > 1 and step > 0 for size, step in axes) > 2


def _address(tensor: Tensor) -> int:
    """A weight shares its address with its transposes and slices."""
    return tensor.untyped_storage().data_ptr()


@contextmanager
def unfused_attention() -> Iterator[None]:
    with unfused_transformers(), sdpa_kernel(SDPBackend.MATH):
        yield


def n_to_prune(sparsity: float, n_weights: int) -> int:
    return round(sparsity * n_weights)


def l2_norm(tensors: Iterable[Tensor]) -> float:
    """A large tensor is read in parts, since its doubles and their squares take four times it."""
    parts = (p for t in tensors for p in torch.atleast_1d(t.detach()).chunk(t.numel() // 2**22 + 1))
    return math.sqrt(sum(float(part.double().square().sum()) for part in parts))


def parameter_norm(model: nn.Module) -> float:
    """A computed weight counts in place of the parameters that it is computed from."""
    return l2_norm(plain_view(model).parameters())


def weight_metrics(
    model: nn.Module,
    example: Arguments,
    goal_sparsity: float | None = None,
    stock_flops: int | None = None,
    stock_attention: int = 0,
) -> Snapshot:
    """`stock_flops` is what the architecture cost before any channel was removed. With
    `stock_attention`, the share that is left counts the products of attention too.
    """
    table = prunable(model)
    weights = {key: weight.form.value().detach() for key, weight in table.items()}
    nonzero = {key: int(weight.count_nonzero()) for key, weight in weights.items()}
    # A computed weight counts in place of the parameters that it is computed from.
    parameters = list(plain_view(model).parameters())
    n_total = sum(tensor.numel() for tensor in parameters)
    n_nonzero = sum(int(tensor.count_nonzero()) for tensor in parameters)
    n_prunable = sum(weight.numel() for weight in weights.values())
    n_zero = n_prunable - sum(nonzero.values())
    cost = measure_cost(model, example)
    nonzero_flops = sum(cost.by_weight[k] * nonzero[k] // w.numel() for k, w in weights.items())
    nonzero_flops += cost.unprunable
    norm = l2_norm(weights.values())

    snapshot: Snapshot = {
        "n_total_params": n_total,
        "n_nonzero_params": n_nonzero,
        "n_prunable_weights": n_prunable,
        "n_zero_weights": n_zero,
        "global_sparsity": 1 - n_nonzero / n_total,
        "modular_sparsity": n_zero / n_prunable,
        "layer_sparsity": {
            layer_name(table[key].name): 1 - nonzero[key] / weight.numel()
            for key, weight in weights.items()
        },
        "baseline_inference_flops": cost.flops,
        "nonzero_inference_flops": nonzero_flops,
        "distance_to_origin": norm,
    }
    if cost.attention:
        snapshot["attention_flops"] = cost.attention
    if stock_flops and stock_flops != cost.flops:
        attention = cost.attention if stock_attention else 0
        snapshot["flops_share"] = (cost.flops + attention) / (stock_flops + stock_attention)
    if nonzero_flops:
        snapshot["theoretical_speedup"] = (stock_flops or cost.flops) / nonzero_flops
    if goal_sparsity is not None:
        count = n_to_prune(goal_sparsity, n_prunable)
        distance = _norm_of_smallest_nonzero(weights.values(), count - n_zero)
        snapshot["distance_to_pruned"] = distance
        snapshot["rel_distance_to_pruned"] = distance / norm if norm else 0.0
    return snapshot


def _norm_of_smallest_nonzero(weights: Iterable[Tensor], count: int) -> float:
    if count <= 0:
        return 0.0
    magnitudes = as_array(torch.cat([weight.abs().flatten() for weight in weights]))
    magnitudes = magnitudes[magnitudes != 0]  # NumPy's partition is very slow among many ties
    return l2_norm([torch.from_numpy(np.partition(magnitudes, count - 1)[:count])])


def as_array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, all of whose values are float32 values too."""
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy()


def share_of_zeros(model: nn.Module) -> float:
    """Return the share of the prunable weights that are 0."""
    weights = effective_weights(model).values()
    return sum(int((w == 0).sum()) for w in weights) / max(1, sum(w.numel() for w in weights))
