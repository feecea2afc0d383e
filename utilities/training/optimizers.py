"""Building the optimizer, and reaching into its state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from utilities.settings.groups import OptimizerSettings


def build_optimizer(
    module: nn.Module, settings: OptimizerSettings, undecayed: Iterable[nn.Parameter] = ()
) -> Optimizer:
    """SGD over all parameters. The loop sets the rate before every step."""
    exempt = set(undecayed)
    groups: list[dict[str, Any]] = [
        {"params": [p for p in module.parameters() if p not in exempt]},
        {"params": [p for p in module.parameters() if p in exempt], "weight_decay": 0.0},
    ]
    automatic = settings.nesterov == "auto" and settings.weight_decay > 0
    optimizer = torch.optim.SGD(
        [group for group in groups if group["params"]],
        lr=0.0,
        momentum=settings.momentum,
        weight_decay=settings.weight_decay,
        nesterov=settings.momentum > 0 and (automatic or settings.nesterov == "True"),
        fused=True,
    )
    if settings.momentum > 0:
        # Fused SGD leaves its own buffers uninitialised if loss scaling skips the first step.
        for parameter in module.parameters():
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate


def mask_state(optimizer: Optimizer, masked: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
    """Forget the momentum of each parameter where its mask is 0."""
    for parameter, mask in masked:
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                value.mul_(mask)


def gradient(parameter: nn.Parameter) -> Tensor:
    """The gradient, to read or edit; zeros if the forward pass did not use the parameter."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad
