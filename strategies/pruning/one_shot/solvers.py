"""Finding a layer's sparse weights from the sums of its calibration inputs.

All tensors have a leading axis of groups. W₀ is the dense weight, X₀ its inputs in the dense model,
and X those in the model as pruned so far.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from strategies.pruning.selection import all_but_smallest, block_norms, largest_of_runs

LEAST_DAMPING, MOST_DAMPING = 0.01, 2.0  # λ, as a share of the mean diagonal of XᵀX
FIRST_PENALTY, STEPS_PER_CHECK, MOST_CHECKS = 0.1, 3, 100
SETTLED = 1e-3  # the share of the support that may still change at the last check
MOST_REFIT_STEPS, REFIT_TOLERANCE = 30, 1e-4
COLUMNS_PER_BLOCK, COLUMNS_PER_PANEL = 128, 384


@dataclass(frozen=True)
class Budget:
    """A budget says which supports a layer may have."""

    allowed: Tensor  # False where a weight was pruned before
    n_kept: int
    ratio: tuple[int, int] | None = None  # N and M: the N best of each run stay, whatever `n_kept`
    block: int = 1  # the consecutive inputs that stay or go together

    def best(self, scores: Tensor) -> Tensor:
        """Return the support with the highest scores, which must not be negative."""
        scores = scores.masked_fill(~self.allowed, -1)
        if self.block > 1:
            norms = block_norms(scores, self.block)
            kept = Budget(norms >= 0, -(-self.n_kept // self.block)).best(norms)
            return kept.repeat_interleave(self.block, -1) & self.allowed
        if self.ratio:
            kept = largest_of_runs(scores, *self.ratio)
            kept &= self.allowed
            if not self.n_kept or self.n_kept <= int(kept.sum()):
                return kept
            scores = scores.masked_fill(kept, math.inf)
        return all_but_smallest(scores.flatten(), scores.numel() - self.n_kept).view(scores.shape)


class Problem:
    """Minimise ‖X Wᵀ − X₀ W₀ᵀ‖² + λ ‖W − W₀‖², which takes only sums over the batches."""

    def __init__(self, dense: Tensor) -> None:
        self.dense = dense.to(torch.promote_types(dense.dtype, torch.float32))
        n_groups, _, n_inputs = dense.shape
        self.products = self.dense.new_zeros(n_groups, n_inputs, n_inputs)  # XᵀX
        self.correlations = torch.zeros_like(self.dense)  # W₀ X₀ᵀ X
        self.energy = 0.0  # ‖X₀ W₀ᵀ‖²
        self.n_rows: float = 0

    def add(self, rows: Tensor, dense_rows: Tensor) -> None:
        rows = rows.to(self.dense.dtype)
        targets = dense_rows.to(rows.dtype) @ self.dense.mT
        self.add_inputs(rows)
        self.correlations.baddbmm_(targets.mT, rows)
        self.energy += float(targets.square().sum())

    def add_inputs(self, rows: Tensor) -> None:
        """XᵀX is symmetric, so only the panels from its diagonal on are multiplied out."""
        rows = rows.to(self.dense.dtype)
        self.n_rows += rows.shape[1]
        for first in range(0, rows.shape[2], COLUMNS_PER_PANEL):
            end = first + COLUMNS_PER_PANEL
            panel = rows[..., first:end].mT @ rows[..., first:]
            self.products[:, first:end, first:] += panel
            self.products[:, end:, first:end] += panel[..., COLUMNS_PER_PANEL:].mT

    def use_own_outputs(self) -> None:
        """Complete the sums after `add_inputs` alone, with X as X₀."""
        self.correlations = self.dense @ self.products
        self.energy = float((self.dense * self.correlations).sum())

    def normalised(self) -> tuple[Tensor, Tensor, Tensor]:
        """Scale the inputs to give H a unit diagonal. Return H, G and the factor on the weights."""
        hessian, target = self.damped()
        scale = hessian.diagonal(dim1=1, dim2=2).sqrt()[:, None]
        return hessian.div_(scale).div_(scale.mT), target / scale, scale

    def damped(self) -> tuple[Tensor, Tensor]:
        """Return H and G of the normal equations, W H = G. With fewer than ten rows an input, as a
        classifier's head has, the fit would learn the samples by heart, so λ grows.
        """
        inputs_per_row = self.dense.shape[2] / max(1, self.n_rows)
        share = min(max(LEAST_DAMPING, inputs_per_row**2), MOST_DAMPING)
        damping = share * self.products.diagonal(dim1=1, dim2=2).mean(1, keepdim=True)
        damping = damping.where(damping > 0, 1.0)  # inputs that are all zero leave W₀ as it is
        hessian = self.products.clone()
        hessian.diagonal(dim1=1, dim2=2).add_(damping)
        return hessian, self.correlations + damping[..., None] * self.dense

    def relative_error(self, weights: Tensor) -> float | None:
        """Return the squared error of the outputs, as a share of the dense outputs' energy."""
        change = (weights * (weights @ self.products - 2 * self.correlations)).double().sum()
        return max(0.0, 1 + float(change) / self.energy) if self.energy else None


Solver = Callable[[Problem, Budget], tuple[Tensor, Tensor]]  # gives the weights and their support


def magnitude(problem: Problem, budget: Budget) -> tuple[Tensor, Tensor]:
    support = budget.best(problem.dense.abs())
    return problem.dense * support, support


def wanda(problem: Problem, budget: Budget) -> tuple[Tensor, Tensor]:
    """Rank each output's weights by |w| times the input's norm (Sun et al., arXiv 2306.11695)."""
    norms = problem.products.diagonal(dim1=1, dim2=2).sqrt()
    scores = (problem.dense.abs() * norms[:, None]).double().masked_fill(~budget.allowed, -1)
    ranks = scores.argsort(stable=True).argsort()
    # Where the outputs cannot all keep equally many, the scores decide which keep one more.
    support = budget.best(ranks + scores.clamp(min=0) / (2 * scores.max()).clamp(min=1e-300))
    return problem.dense * support, support


def sparsegpt(problem: Problem, budget: Budget) -> tuple[Tensor, Tensor]:
    """Prune column by column, and let the later columns make up for each (Frantar and Alistarh,
    arXiv 2301.00774). It fits the dense weight's outputs on X, and so mends no earlier error.
    """
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(problem.damped()[0].double()))
    factor = torch.linalg.cholesky(inverse, upper=True).to(problem.dense.dtype)
    weights, support = problem.dense.clone(), torch.zeros_like(budget.allowed)
    pivots, n_columns = factor.diagonal(dim1=1, dim2=2)[:, None], weights.shape[2]
    span = budget.ratio[1] if budget.ratio else COLUMNS_PER_BLOCK  # columns that compete
    block = span * max(1, COLUMNS_PER_BLOCK // span)
    for first in range(0, n_columns, block):
        end, errors = min(first + block, n_columns), []
        for column in range(first, end):
            if column % span == 0:
                competing = slice(column, column + span)
                scores = (weights[..., competing] / pivots[..., competing]).square()
                support[..., competing] = _share_of(budget, competing, support).best(scores)
            errors.append(weights[..., column] * ~support[..., column] / pivots[..., column])
            weights[..., column:end] -= errors[-1][..., None] * factor[:, None, column, column:end]
        weights[..., end:] -= torch.stack(errors, 2) @ factor[:, first:end, end:]
    return weights * support, support


def _share_of(budget: Budget, columns: slice, chosen: Tensor) -> Budget:
    """Give these columns their part of what the earlier columns have left."""
    allowed = budget.allowed[..., columns]
    if budget.ratio and not budget.n_kept:
        return Budget(allowed, 0, budget.ratio)
    n_left = max(0, budget.n_kept - int(chosen.sum()))
    n_open = max(1, int(budget.allowed[..., columns.start :].sum()))
    return replace(budget, allowed=allowed, n_kept=n_left * int(allowed.sum()) // n_open)


def alps(problem: Problem, budget: Budget) -> tuple[Tensor, Tensor]:
    """Choose the support by ADMM, and refit on it (Meng et al., arXiv 2406.07831)."""
    hessian, target, scale = problem.normalised()
    if budget.n_kept == int(budget.allowed.sum()):  # there is nothing to choose
        return refit(hessian, target, budget.allowed, problem.dense * scale) / scale, budget.allowed
    support = budget.best((problem.dense * scale).abs())
    sparse, dual, penalty = problem.dense * scale * support, torch.zeros_like(target), FIRST_PENALTY
    for _ in range(MOST_CHECKS):
        earlier, solve = support, _solver_of(hessian, penalty)
        for _ in range(STEPS_PER_CHECK):
            free = solve((target - dual).add_(sparse, alpha=penalty))
            shifted = free.add(dual, alpha=1 / penalty)
            support = budget.best(shifted.abs())
            sparse = shifted * support
            dual.add_(free.sub_(sparse), alpha=penalty)
        changed = float((support != earlier).sum() / support.sum().clamp(min=1))
        if changed <= SETTLED:
            break
        penalty *= 1.3 if changed > 0.1 else 1.2 if changed > 0.005 else 1.1
    return refit(hessian, target, support, sparse) / scale, support


def _solver_of(hessian: Tensor, penalty: float) -> Callable[[Tensor], Tensor]:
    """Return the function from B to B (H + ρI)⁻¹. A factor for each ρ costs less than
    diagonalising H once, and it halves the work of each solve.
    """
    shifted = hessian.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(penalty)
    factor = torch.linalg.cholesky(shifted.mT)  # LAPACK's layout, so that nothing is transposed

    def solve(right: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, right.mT, upper=False)
        return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT

    return solve


def refit(
    hessian: Tensor,
    target: Tensor,
    support: Tensor,
    start: Tensor,
    most_steps: int = MOST_REFIT_STEPS,
) -> Tensor:
    """Solve W H = G on the support, by conjugate gradients for all outputs at once."""
    weights = start * support
    direction = residual = (target - weights @ hessian) * support
    norms = residual.square().sum(2, keepdim=True)
    enough = REFIT_TOLERANCE**2 * (target * support).square().sum(2, keepdim=True)
    for _ in range(most_steps):
        if not (is_open := norms > enough).any():
            break
        curved = (direction @ hessian) * support
        length = (norms / (direction * curved).sum(2, keepdim=True)).where(is_open, 0)
        weights, residual = weights + length * direction, residual - length * curved
        earlier, norms = norms, residual.square().sum(2, keepdim=True)
        direction = residual + (norms / earlier).where(is_open, 0) * direction
    return weights


SOLVERS: dict[str, Solver] = {s.__name__: s for s in (alps, sparsegpt, wanda, magnitude)}
