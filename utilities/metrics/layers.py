"""Which of a model's tensors are prunable, and how often an input meets each of them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

PRUNABLE_LAYERS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Linear)


def prunable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of all convolution and linear layers, by their `state_dict` key."""
    wanted = {id(layer.weight) for layer in model.modules() if isinstance(layer, PRUNABLE_LAYERS)}
    return {name: weight for name, weight in model.named_parameters() if id(weight) in wanted}


def layer_name(key: str) -> str:
    return key.removesuffix(".weight")


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    """After the block, each module is in the mode that it was in before."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    with restoring_modes(model), torch.no_grad():
        model.eval()
        yield


def output_positions(model: nn.Module, input_shape: Sequence[int]) -> dict[str, int]:
    """For each prunable weight, the multiply-adds that one of its entries costs per input."""
    weights = prunable_weights(model)
    keys = {id(weight): key for key, weight in weights.items()}
    positions = dict.fromkeys(weights, 0)

    def count(key: str, _layer: nn.Module, _inputs: object, output: Tensor) -> None:
        positions[key] += output.numel() // len(weights[key])

    with ExitStack() as hooks, evaluating(model):
        for layer in model.modules():
            if isinstance(layer, PRUNABLE_LAYERS):
                hooks.enter_context(
                    layer.register_forward_hook(partial(count, keys[id(layer.weight)]))
                )
        model(next(model.parameters()).new_zeros(1, *input_shape))
    return positions
