"""Models that do more in training than in evaluation: side heads, and several outputs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from utilities.calls import Inputs, copied, feed
from utilities.metrics.layers import restoring_modes
from utilities.seeding import forked


def execution_order(
    model: nn.Module, images: Inputs, is_wanted: Callable[[nn.Module], object]
) -> list[str]:
    """The names of the wanted modules, one for each call, as the model runs in its present mode."""
    names = {layer: name for name, layer in model.named_modules() if is_wanted(layer)}
    order: list[str] = []
    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: order.append(names[m])))
        feed(model, images)
    return order


def training_only_layers(model: nn.Module, images: Inputs) -> list[str]:
    """The modules with parameters that evaluation skips. Pass a copy: BatchNorm learns from it."""
    with restoring_modes(model), forked():
        evaluation, training = (
            execution_order(model.train(mode), copied(images), lambda m: list(m.parameters(False)))
            for mode in (False, True)
        )
    return [name for name in dict.fromkeys(training) if name not in evaluation]


def return_first_output(model: nn.Module) -> None:
    """From a tuple, a named tuple, a list or a dict. The model keeps its class."""
    model.register_forward_hook(_first_output)


def return_all_outputs(model: nn.Module) -> None:
    """Undo `return_first_output`, if it was called."""
    for number, hook in list(model._forward_hooks.items()):
        if hook is _first_output:
            del model._forward_hooks[number]


def _first_output(_model: nn.Module, _inputs: object, output: Any) -> Any:
    return next(iter(tree_leaves(output)), output)
