"""Searching all grids at once, with Powell's method on the whole model's loss."""

from collections.abc import Callable

import numpy as np
import torch

from models.quantized.model import QuantizedModel

LEAST_FACTOR, MOST_FACTOR = 0.1, 2.0
# Of a line search, in units of the starting range. It then takes about eight evaluations.
TOLERANCE = 0.05


class GridVector:
    """Every range and offset as one vector, in execution order."""

    def __init__(self, model: QuantizedModel, with_weights: bool = False) -> None:
        self.model = model
        wanted = model.all_quantizers() if with_weights else model.tensor_quantizers()
        self.grids = [grid for grid in wanted.values() if grid.is_on]
        self.parts = [part for grid in self.grids for part in grid.parameters()]

    def get(self) -> np.ndarray:
        return torch.cat([part.detach().flatten() for part in self.parts]).double().cpu().numpy()

    @torch.no_grad()
    def set(self, vector: np.ndarray) -> None:
        sizes = [part.numel() for part in self.parts]
        if np.shape(vector) != (sum(sizes),) or not np.isfinite(vector).all():
            raise ValueError(f"The grids take {sum(sizes)} finite values.")
        for part, values in zip(self.parts, torch.tensor(vector).split(sizes), strict=True):
            part.copy_(values.view(part.shape))
        self.model.project_grids()

    def units(self) -> tuple[np.ndarray, np.ndarray]:
        """For each entry: its quantizer's range, and whether it is that range."""
        spans, is_range = [], []
        for grid in self.grids:
            for part in grid.parameters():
                spans += grid.range.detach().flatten().tolist()
                is_range += [part is grid.range] * part.numel()
        return np.array(spans), np.array(is_range)


def powell_search(
    vector: GridVector, objective: Callable[[], float], most_evaluations: int
) -> list[float]:
    """Leaves the best vector that was seen in the model. Returns each evaluation's value."""
    from scipy import optimize

    if not vector.grids:
        return []
    start, (spans, is_range) = vector.get(), vector.units()
    values, best = [objective()], start

    def evaluate(point: np.ndarray) -> float:
        nonlocal best
        vector.set(point * spans)
        value = objective()
        best = point * spans if value < min(values) else best
        values.append(value)
        return value

    bounds = optimize.Bounds(
        np.where(is_range, LEAST_FACTOR, -1), np.where(is_range, MOST_FACTOR, 0)
    )
    options = {"maxfev": most_evaluations, "xtol": TOLERANCE}
    try:
        optimize.minimize(evaluate, start / spans, method="Powell", bounds=bounds, options=options)
    finally:
        vector.set(best)
    return values[1:]
