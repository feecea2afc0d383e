"""One model for each candidate width, and models assembled from their layers."""

import math
from typing import Any

import numpy as np

from models.quantized.layers import FLOAT_BITS, FULL_BITS
from models.quantized.model import QuantizedModel
from models.structure.cost import measure_cost
from strategies.quantization.allocation import Budget, Choice, least, perturbed, total
from strategies.quantization.calibration_set import CalibrationSet
from strategies.quantization.settings import PTQSettings
from utilities.errors import InputError
from utilities.seeding import derive_seed
from utilities.tensors import Weights, cloned

LEAST_SENSITIVITY = 1e-6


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
    """The widest model is the base, in which each layer is tried at each other width."""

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

    def count_costs(self) -> None:
        """To be called again once quantizers have been left out."""
        self.budget, self.float_cost = self._budget()

    def keep(self, width: int, loss: float) -> None:
        """Take the model as it is now for the candidate of this width."""
        self.states[width] = cloned(self.model.state_dict())
        if width == self.settings.widths[0]:
            self.base_loss = loss

    def assemble(self, choice: Choice) -> None:
        """A quantizer comes from the model of its widest reader."""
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
        return (
            self.calibration.loss(self.model, self.settings.grids.calibration_loss) - self.base_loss
        )

    def measure_sensitivity(self, name: str) -> dict[int, float]:
        for width in self.settings.widths[1:]:
            added = self.added_loss(self.base | {name: width})
            self.sensitivities[name][width] = max(added, LEAST_SENSITIVITY)
        return self.sensitivities[name]

    def try_plan(self, number: int) -> dict[str, Any]:
        """Plan 0 is the program's own; the others answer to perturbed sensitivities."""
        rng = np.random.default_rng(derive_seed(self.settings.seed, "plan", number))
        noise = self.settings.budget.plan_noise if number else 0.0
        choice = self.budget.plan(perturbed(self.sensitivities, noise, rng))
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

    def _budget(self) -> tuple[Budget, float]:
        """With what the float model costs. A pruned weight costs nothing."""
        model, settings = self.model, self.settings
        counts_operations = settings.budget.budget_cost == "bit_operations"
        n_factors = 2 if counts_operations else 1  # the weights' width, and the input's
        multiply_adds = measure_cost(model, self.calibration.input_shape).by_weight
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
        if settings.budget.size_budget is None:
            return Budget(costs, most_loss=settings.budget.loss_budget), float_cost
        if (smallest := total(costs, least(costs))) > settings.budget.size_budget * float_cost:
            raise InputError(
                f"--size_budget {settings.budget.size_budget} cannot be met: the smallest "
                f"reachable size is {math.ceil(1e4 * smallest / float_cost) / 1e4} of float32. "
                f"Raise it, add narrower --candidate_bits"
                f"{', or pass --pin_ends False' if pinned else ''}."
            )
        return Budget(costs, most_cost=settings.budget.size_budget * float_cost), float_cost
