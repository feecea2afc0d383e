"""Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer

TRUST_COEFFICIENT = 0.001


class LARS(Optimizer):
    """A group with `adapted` False takes plain momentum steps."""

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(
            groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0, "adapted": True}
        )

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            decay = group["weight_decay"]
            for weight in (p for p in group["params"] if p.grad is not None):
                update = weight.grad.add(weight, alpha=decay)
                if group["adapted"]:
                    weight_norm, gradient_norm = weight.norm(), weight.grad.norm()
                    trust = TRUST_COEFFICIENT * weight_norm / (gradient_norm + decay * weight_norm)
                    update.mul_(torch.where((weight_norm > 0) & (gradient_norm > 0), trust, 1.0))
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                weight.sub_(
                    state["velocity"].mul_(group["momentum"]).add_(update, alpha=group["lr"])
                )
