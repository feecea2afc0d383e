"""Running a model in a chosen mode without changing it, and seeing what runs in each mode."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from utilities.calls import Arguments
from utilities.nesting import leaves
from utilities.seeding import forked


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


@contextmanager
def unfused_transformers() -> Iterator[None]:
    """In evaluation, PyTorch's fused transformer layers skip hooks or give them nested tensors."""
    was_fused = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)


@contextmanager
def eagerly() -> Iterator[None]:
    """Switch `torch.compile` off. Compiled code ignores new hooks, and no tracer can enter it."""
    with ExitStack() as restoring:
        if "torch._dynamo" in sys.modules:  # importing the compiler takes seconds
            restoring.enter_context(torch.compiler.set_stance("force_eager"))
            restoring.enter_context(torch._dynamo.config.patch(error_on_nested_fx_trace=False))
        yield


def save_buffers(model: nn.Module) -> Callable[[], None]:
    """Return a function that puts the buffers, such as BatchNorm's statistics, back as they are."""
    saved = [(buffer, buffer.clone()) for buffer in model.buffers()]

    def restore() -> None:
        for buffer, values in saved:
            buffer.data.copy_(values)

    return restore


def execution_order(
    model: nn.Module, inputs: Arguments, is_wanted: Callable[[nn.Module], object]
) -> list[str]:
    """Name the wanted modules, once for each call, as the model runs in its present mode."""
    names = {layer: name for name, layer in model.named_modules() if is_wanted(layer)}
    order: list[str] = []
    with ExitStack() as hooks, torch.no_grad():
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: order.append(names[m])))
        inputs(model)
    return order


def training_only_layers(model: nn.Module, inputs: Arguments) -> list[str]:
    """Name the modules with parameters that evaluation skips. Pass a copy: BatchNorm learns."""
    with restoring_modes(model), forked():
        evaluation, training = (
            execution_order(model.train(mode), inputs.copy(), lambda m: list(m.parameters(False)))
            for mode in (False, True)
        )
    return [name for name in dict.fromkeys(training) if name not in evaluation]


def return_first_output(model: nn.Module) -> None:
    """Make a model with side heads return only its first output. It keeps its class."""
    model.register_forward_hook(_first_output)


def return_all_outputs(model: nn.Module) -> None:
    """Undo `return_first_output`, if it was called."""
    for number, hook in list(model._forward_hooks.items()):
        if hook is _first_output:
            del model._forward_hooks[number]


def _first_output(_model: nn.Module, _inputs: object, output: Any) -> Any:
    return next(iter(leaves(output)), output)
