"""One searchable dimension: its candidates, the scores of its units, and the bi-mask of both."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from strategies.vit_search.space import Shape, size

FIRST_LOGIT_SPREAD = 0.01
SHARPNESS_LIMITS = (0.05, 0.95)  # the tangent has poles at 0 and 1


class Dimension(nn.Module):
    """Units are groups by channels. The parameters keep their shapes while units die, and all else
    covers only the box of those that are alive.

    Where an axis is not searched, its units share one score.
    """

    def __init__(self, shapes: Sequence[Shape], unit_norms: Tensor, score_weight: float) -> None:
        """`unit_norms` has the full shape; the first scores follow its order."""
        super().__init__()
        self.shapes, self.full, self.score_weight = list(shapes), shapes[-1], score_weight
        shared = [axis for axis in (0, 1) if len({shape[axis] for shape in shapes}) == 1]
        norms = unit_norms.square().sum(shared, keepdim=True) if shared else unit_norms
        quantiles = (_ranks(-norms.flatten(), 0) + 0.5) / norms.numel()
        self.scores = nn.Parameter((2 + 0.2 * torch.special.ndtri(quantiles)).view(norms.shape))
        self.logits = nn.Parameter((FIRST_LOGIT_SPREAD * torch.rand(len(shapes))).to(norms))
        self.multipliers = nn.Parameter(torch.ones_like(norms))  # the gate, once it is finished
        self.live = list(range(len(shapes)))
        self._keep(*self._top(self.full, torch.ones_like(norms, dtype=torch.bool)))

    @property
    def is_finished(self) -> bool:
        return len(self.live) == 1

    def log_probabilities(self) -> Tensor:
        """Of the live candidates."""
        return self.logits.index_select(0, self._live).log_softmax(0)

    def expected_width(self) -> Tensor | int:
        if self.is_finished:
            return size(self.shape)
        return self.log_probabilities().exp() @ self._live_sizes

    def survival(self) -> Tensor:
        """For each alive unit, the probability of the candidates that keep its rank."""
        scores = self._of_alive(self.scores).detach()
        by_rank = (self.log_probabilities().exp().view(-1, 1, 1) * self._live_boxes).sum(0)
        return by_rank.index_select(0, _ranks(scores.sigmoid().sum(1), 0)).gather(
            1, _ranks(scores, 1)
        )

    def gate(self, blend: float) -> Tensor:
        """For each of `units`. `blend` is the scores' share."""
        if len(self.shapes) == 1:
            gate = torch.ones_like(self.scores)
        elif self.is_finished:
            gate = self._of_alive(self.multipliers)
        else:
            gate = blend * self._of_alive(self.scores).sigmoid() + (1 - blend) * self.survival()
        return gate.expand(self.shape).flatten()

    def penalty(self, terms: Collection[str]) -> Tensor:
        """The adaptive one-hot loss of an unfinished dimension."""
        log_p, n = self.log_probabilities(), len(self.live)
        sharpness = ((log_p.exp() - 1 / n).square().sum() / (1 - 1 / n)).clamp(*SHARPNESS_LIMITS)
        parts = {
            "entropy": -(log_p.exp() * log_p).sum(),
            "variance": torch.tan(math.pi * (0.5 - sharpness)) / n,
            "scores": self.score_weight * self._of_alive(self.scores).sigmoid().sum(),
        }
        return torch.stack([parts[term] for term in terms]).sum()

    @torch.no_grad()
    def restrict(self, live: Sequence[int], blend: float) -> None:
        """Leave these candidates, and the best units of the box around them.

        One candidate finishes the dimension. It may be a dead one, whose missing units then come
        back as they were when they died.
        """
        was_alive, was_finished = self._alive(), self.is_finished
        self.live = sorted(live)
        n_groups, n_channels = (max(self.shapes[k][axis] for k in live) for axis in (0, 1))
        self._keep(*self._top((n_groups, n_channels), was_alive))
        if self.is_finished and not was_finished:
            survival = was_alive & self._alive()
            self.multipliers.copy_(blend * self.scores.sigmoid() + (1 - blend) * survival)

    def importance(self, shape: Shape) -> float:
        """The mean importance of the units that widening to this shape would add."""
        alive = self._alive()
        rows, columns = self._top(shape, alive)
        is_new = ~alive[rows[:, None], columns]
        return float(self.scores.detach()[rows[:, None], columns][is_new].sigmoid().mean())

    def get_extra_state(self) -> dict[str, Any]:
        return {"live": self.live, "rows": self._rows, "columns": self._columns}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.live = state["live"]
        self._keep(*(state[key].to(self.scores.device) for key in ("rows", "columns")))

    def _alive(self) -> Tensor:
        alive = torch.zeros_like(self.scores, dtype=torch.bool)
        alive[self._rows[:, None], self._columns] = True
        return alive

    def _top(self, shape: Shape, alive: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and columns of the best scores. Dead ones rank last, and add to no group."""
        importance = self.scores.detach().sigmoid()
        n_rows, n_columns = map(min, shape, importance.shape)
        by_group = (importance * alive).sum(1).where(alive.any(1), importance.mean(1) - 1)
        rows = _best(by_group, n_rows)
        return rows, _best((importance - (~alive).float())[rows], n_columns)

    def _keep(self, rows: Tensor, columns: Tensor) -> None:
        """What a step needs is made here, so that no step waits for a copy to the device."""
        self._rows, self._columns, device = rows, columns, rows.device
        groups = rows if len(self.scores) > 1 else torch.arange(self.full[0], device=device)
        channels = (
            columns if self.scores.shape[1] > 1 else torch.arange(self.full[1], device=device)
        )
        units = groups[:, None] * self.full[1] + channels
        self.units = units.flatten()  # the alive ones, as positions in the full width
        self.shape = len(units), units.shape[1]
        self._live = torch.tensor(self.live, device=device)
        limits = torch.tensor([self.shapes[k] for k in self.live], device=device)
        self._live_sizes = limits.prod(1).float()
        row_ranks, column_ranks = (torch.arange(n, device=device) for n in columns.shape)
        is_kept = (row_ranks[:, None] < limits[:, :1, None]) & (column_ranks < limits[:, 1:, None])
        self._live_boxes = is_kept.float()

    def _of_alive(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._rows).gather(1, self._columns)


def _ranks(values: Tensor, axis: int) -> Tensor:
    """0 for the largest."""
    return values.argsort(dim=axis, descending=True, stable=True).argsort(dim=axis)


def _best(values: Tensor, count: int) -> Tensor:
    """Along the last axis, in their own order."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values
