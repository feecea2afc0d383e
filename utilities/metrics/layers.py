"""Which of a model's tensors are prunable, and running it without changing it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.modules.conv import _ConvNd

PRUNABLE_LAYERS = (_ConvNd, nn.Linear)
# nn.MultiheadAttention holds these itself; only its output projection is a Linear.
PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")


def prunable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of all convolution and linear layers, by their `state_dict` key.

    A tied weight appears once, under its first key.
    """
    wanted = {id(layer.weight) for layer in model.modules() if isinstance(layer, PRUNABLE_LAYERS)}
    for layer in model.modules():
        if isinstance(layer, nn.MultiheadAttention):
            wanted.update(id(getattr(layer, name)) for name in PROJECTIONS)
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
