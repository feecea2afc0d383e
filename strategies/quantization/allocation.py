"""Giving each layer one of the candidate widths, by an integer program on its sensitivities."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from models.quantized.layers import FLOAT_BITS, FULL_BITS
from models.quantized.model import QuantizedModel
from models.structure.cost import measure_cost
from models.structure.inputs import example_image
from strategies.quantization.calibration import CalibrationSet
from strategies.quantization.settings import PTQSettings
from utilities.errors import InputError
from utilities.seeding import derive_seed
from utilities.tensors import Weights, cloned

# By layer, and then by width. A pinned layer has one width.
Table = Mapping[str, Mapping[int, float]]
Choice = dict[str, int]

# The solver lets a constraint be broken by about 1e-6. Where it has, the bound is moved in.
MARGINS = (0.0, 1e-9, 2e-6, 1e-5, 1e-4)
LEAST_SENSITIVITY = 1e-6


def total(table: Table, choice: Choice) -> float:
    return float(sum(table[name][width] for name, width in choice.items()))


def least(table: Table) -> Choice:
    return {name: min(row, key=row.__getitem__) for name, row in table.items()}


def solve(minimised: Table, limited: Table, limit: float) -> Choice:
    """Find the choice with the least total of one table, within `limit` in the other."""
    from scipy import optimize, sparse

    if total(limited, least(limited)) > limit:
        raise ValueError("No choice is within the limit.")
    pairs = [(name, width) for name, row in limited.items() for width in row]
    goal, usage = (np.array([t[name][w] for name, w in pairs]) for t in (minimised, limited))
    rows = np.repeat(np.arange(len(limited)), [len(row) for row in limited.values()])
    one_each = sparse.csr_array((np.ones(len(pairs)), (rows, np.arange(len(pairs)))))
    # The solver's tolerances are absolute: with tiny entries it takes any plan for the best.
    goal_unit, unit = goal.max() or 1.0, usage.max() or 1.0
    for margin in MARGINS:
        constraints = [
            optimize.LinearConstraint(one_each, 1, 1),
            optimize.LinearConstraint(usage / unit, ub=limit / unit - margin),
        ]
        found = optimize.milp(
            goal / goal_unit,
            constraints=constraints,
            integrality=np.ones(len(pairs)),
            bounds=optimize.Bounds(0, 1),
            options={"mip_rel_gap": 0},
        )
        if found.x is None:
            break
        choice = dict(pair for pair, x in zip(pairs, found.x, strict=True) if round(x))
        if total(limited, choice) <= limit:
            return choice
    return least(limited)


@dataclass(frozen=True)
class Budget:
    """Either the most that a plan may cost, or the most that it may add to the loss."""

    costs: Table
    most_cost: float | None = None
    most_loss: float | None = None

    def plan(self, losses: Table) -> Choice:
        if self.most_cost is not None:
            return solve(losses, self.costs, self.most_cost)
        assert self.most_loss is not None
        return solve(self.costs, losses, self.most_loss)

    def merit(self, choice: Choice, added_loss: float) -> tuple[float, ...]:
        """Rank a plan whose loss was measured. Lower is better."""
        if self.most_loss is None:
            return (added_loss,)
        return max(added_loss, self.most_loss), total(self.costs, choice)


def layer_bits(model: QuantizedModel, settings: PTQSettings, choice: Choice) -> dict[str, Any]:
    pinned = pinned_layers(model, settings)
    return {
        name: (FULL_BITS,) * 2
        if name in pinned
        else (width, settings.grids.activation_bits or width)
        for name, width in choice.items()
    }


def pinned_layers(model: QuantizedModel, settings: PTQSettings) -> list[str]:
    ends = (model.layer_names[0], model.layer_names[-1])
    return list(dict.fromkeys(ends)) if settings.grids.pin_ends else []


class Candidates:
    """One model for each candidate width, and models that are assembled from their layers.

    The widest model is the base, in which each layer is tried at each other width.
    """

    def __init__(
        self, model: QuantizedModel, settings: PTQSettings, calibration: CalibrationSet
    ) -> None:
        self.model, self.settings, self.calibration = model, settings, calibration
        self.base = dict.fromkeys(model.layer_names, settings.widths[0])
        self.count_costs()
        self.states: dict[int, Weights] = {}
        self.base_loss = 0.0
        self.sensitivities = {name: {width: 0.0} for name, width in self.base.items()}
        self.plans: list[dict[str, Any]] = []

    def keep(self, width: int, loss: float) -> None:
        """Take the model as it is now for the candidate of this width."""
        self.states[width] = cloned(self.model.state_dict())
        if width == self.settings.widths[0]:
            self.base_loss = loss

    def assemble(self, choice: Choice) -> None:
        """Take each layer from its width's candidate, and a quantizer from its widest reader's."""
        model, widest = self.model, self.settings.widths[0]
        origins = dict(choice)
        for name, readers in zip(model.tensor_quantizers(), model.quantizer_readers, strict=True):
            origins[name] = max(choice[reader] if reader else widest for reader in readers)
        state = dict(self.states[widest])
        for name, width in origins.items():
            keys = model.get_submodule(name).state_dict(prefix=f"{name}.")
            state |= {key: self.states[width][key] for key in keys}
        model.load_state_dict(state)
        model.set_bits(layer_bits(model, self.settings, choice))
        model.project_grids()

    def added_loss(self, choice: Choice) -> float:
        self.assemble(choice)
        loss = self.calibration.loss(self.model, self.settings.grids.calibration_loss)
        return loss - self.base_loss

    def measure_sensitivity(self, name: str) -> dict[str, Any]:
        narrower, row = self.settings.widths[1:], self.sensitivities[name]
        for width in narrower:
            row[width] = max(self.added_loss(self.base | {name: width}), LEAST_SENSITIVITY)
        return {"layer": name} | {f"added_loss_at_{width}": row[width] for width in narrower}

    def try_plan(self, number: int) -> dict[str, Any]:
        """Plan 0 is for the measured sensitivities. Those add up only roughly, so the other plans
        are for perturbed ones, and may measure better.
        """
        rng = np.random.default_rng(derive_seed(self.settings.seed, "plan", number))
        noise = self.settings.budget.plan_noise if number else 0.0
        perturbed = {
            name: {width: loss * max(0.0, rng.normal(1, noise)) for width, loss in row.items()}
            for name, row in self.sensitivities.items()
        }
        choice = self.budget.plan(perturbed)
        known = [plan["measured_loss"] for plan in self.plans if plan["widths"] == choice]
        measures = {
            "cost_share": total(self.budget.costs, choice) / self.float_cost,
            "predicted_loss": self.base_loss + total(self.sensitivities, choice),
            "measured_loss": known[0] if known else self.base_loss + self.added_loss(choice),
        }
        self.plans.append(measures | {"widths": choice})
        return measures

    def adopt_best_plan(self) -> dict[str, Any]:
        best = min(
            self.plans,
            key=lambda p: self.budget.merit(p["widths"], p["measured_loss"] - self.base_loss),
        )
        self.assemble(best["widths"])
        return {"base_loss": self.base_loss, **best, "sensitivities": self.sensitivities}

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("states", "base_loss", "sensitivities", "plans")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def count_costs(self) -> None:
        """Count again whenever quantizers are left out. A pruned weight costs nothing."""
        model, settings = self.model, self.settings
        counts_operations = settings.budget.budget_cost == "bit_operations"
        n_factors = 2 if counts_operations else 1  # the weights' width, and the input's
        example = example_image(model, self.calibration.input_shape)
        multiply_adds = measure_cost(model, example).by_weight
        pinned, costs, float_cost = pinned_layers(model, settings), {}, 0.0
        for name, layer in model.quantized_layers().items():
            amount = float(layer.weight.count_nonzero())
            if counts_operations:
                amount *= multiply_adds[f"{name}.weight"] / layer.weight.numel()
            widths = settings.widths[:1] if name in pinned else settings.widths
            bits = {width: layer_bits(model, settings, {name: width})[name] for width in widths}
            grids = (layer.weight_quantizer, layer.site.quantizer)[:n_factors]
            costs[name] = {
                width: amount
                * math.prod(b if q.is_on else FLOAT_BITS for b, q in zip(pair, grids, strict=False))
                for width, pair in bits.items()
            }
            float_cost += amount * FLOAT_BITS**n_factors
        share = settings.budget.size_budget
        most_cost = None if share is None else share * float_cost
        if most_cost is not None and (smallest := total(costs, least(costs))) > most_cost:
            raise InputError(
                f"--size_budget {share} cannot be met: the smallest "
                f"reachable size is {math.ceil(1e4 * smallest / float_cost) / 1e4} of float32. "
                f"Raise it, add narrower --candidate_bits"
                f"{', or pass --pin_ends False' if pinned else ''}."
            )
        self.budget = Budget(costs, most_cost, settings.budget.loss_budget)
        self.float_cost = float_cost
