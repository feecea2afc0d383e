"""Muon (Jordan et al., 2024), for convolutions too and under masks.

PyTorch's own takes matrices only, and its updates would fill the zeros of a pruned weight.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from utilities.training import cpu_kernels

NEWTON_SCHULZ, N_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
SECOND_BETA = 0.99
# Steps are relative to a tensor's root mean square, so one that starts at 0 needs a floor.
LEAST_WEIGHT_SCALE, LEAST_VECTOR_SCALE = 1e-3, 2e-2


class Muon(Optimizer):
    """The rate is the share of its own norm by which a step moves a tensor, so one rate suits
    layers of any scale. A group with `orthogonal` False takes Adam's direction.

    A weight whose gradient and momentum are 0, as a masked one's are, does not move.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(
            groups, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0, "orthogonal": True}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the moments to the type of their parameters."""
        super().load_state_dict(state_dict)
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for number, state in state_dict["state"].items():
            weight = weights[number]
            moments = {key: value for key, value in state.items() if isinstance(value, Tensor)}
            self.state[weight] |= {k: v.to(weight.device, copy=True) for k, v in moments.items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            update = _orthogonal_update if group["orthogonal"] else _adam_update
            for weight in (p for p in group["params"] if p.grad is not None):
                # In float16, the squares of gradients would round to 0.
                dtype = torch.promote_types(weight.dtype, torch.float32)
                values, gradient = weight.to(dtype), weight.grad.to(dtype)
                change = update(values, gradient, self.state[weight], group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change, alpha=group["lr"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """With the same singular vectors, and all but the tiniest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    if cpu_kernels.KERNELS.get() == cpu_kernels.OWN and matrix.shape[1] >= 2 * matrix.shape[0]:
        return _through_gram(matrix)
    for _ in range(N_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def _through_gram(matrix: Tensor) -> Tensor:
    """The same iteration on the small Gram matrix, so that the wide one is multiplied only twice.
    Its factors are all symmetric, so `linear` may transpose them.
    """
    (linear, cubic, quintic), times = NEWTON_SCHULZ, cpu_kernels.linear
    gram, total = times(matrix, matrix), torch.eye(len(matrix), dtype=matrix.dtype)
    for n_left in reversed(range(N_ITERATIONS)):
        factor = times(gram, gram).mul_(quintic).add_(gram, alpha=cubic)
        factor.diagonal().add_(linear)
        total = times(factor, total.T)
        gram = times(times(factor, gram), factor) if n_left else gram
    return times(total, matrix.T)


def _orthogonal_update(
    weight: Tensor, gradient: Tensor, state: dict[str, Any], momentum: float
) -> Tensor:
    if not state:
        state["velocity"] = torch.zeros_like(weight)
    ahead = gradient.add(state["velocity"].mul_(momentum).add_(gradient), alpha=momentum)
    direction = orthogonalised(ahead.flatten(1)).reshape(weight.shape) * (ahead != 0)
    length = weight.norm().clamp(min=LEAST_WEIGHT_SCALE * math.sqrt(weight.numel()))
    return direction * (length / direction.norm().clamp(min=1e-20))


def _adam_update(
    weight: Tensor, gradient: Tensor, state: dict[str, Any], momentum: float
) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - momentum) / (1 - momentum ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - SECOND_BETA)
    spread = (square / (1 - SECOND_BETA ** state["step"])).sqrt_().add_(1e-8)
    scale = (weight.norm() / math.sqrt(weight.numel())).clamp(min=LEAST_VECTOR_SCALE)
    return mean.div_(spread).mul_(scale)
