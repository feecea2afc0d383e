"""Finding the quantizers that ruin a model even at 8 bits, and mending or leaving out each."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from torch import Tensor

from models.quantized.model import QuantizedModel
from models.structure.operators import Kind, activated, final_readers, kind, operands
from strategies.quantization.calibration_set import CalibrationSet
from strategies.quantization.damage import Damage
from strategies.quantization.equalisation import (
    balancing_factors,
    channel_peaks,
    equalise,
    layer_pairs,
)
from strategies.quantization.observers import Bounds
from utilities.errors import InputError
from utilities.names import listing

# One quantizer may move the outputs by 5%. A model that all together move by over 15% is ruined,
# and is repaired until they move it by 10%. Damages are the squares of such shares.
MOST_FOR_ONE, MOST_FOR_ALL, RUIN = 0.05**2, 0.1**2, 0.15**2
LEAST_LIMIT = MOST_FOR_ONE / 64
PREDATES_REPAIRS = (
    "This run predates the repairs of quantizers that ruin a model, so nothing has checked it for "
    "those. --force quantizes it anew, with them."
)


class Repair:
    def __init__(self, model: QuantizedModel, calibration: CalibrationSet) -> None:
        self.model, self.calibration, self.pairs = model, calibration, layer_pairs(model)
        self.is_done = False
        self.equalised: dict[str, Tensor] = {}  # the factors, by a pair's first layer
        self.widened: list[str] = []  # the quantizers that must not clip
        # Each with the relative error that it caused alone, or None if it saw only zeros.
        self.left_out: dict[str, float | None] = {}

    def run(self, damages: Sequence[Damage], calibrate: Callable[[], dict[str, Bounds]]) -> None:
        """`calibrate` starts again from the float weights, and returns the tensors' extremes."""
        extremes, model = calibrate(), self.model
        names, costs = list(model.all_quantizers()), _Costs(model, damages, self.left_out)
        self.left_out |= dict.fromkeys(self._around_unused_masks(extremes))
        limit = goal = MOST_FOR_ONE
        # Leaving a quantizer out costs speed, so short of ruin only a main culprit goes.
        if not (is_ruined := costs.of(names) > RUIN):
            limit = max(limit, costs.of(names) / 3)
        while limit >= LEAST_LIMIT and costs.of(names) > goal:
            harmful = list(costs.over(limit, names))
            if changed := self._equalise_around(harmful):
                extremes = calibrate()
                costs.forget(changed)
                continue
            for name in harmful:
                error = math.sqrt(costs.of([name]))
                if name in extremes and name not in self.widened:
                    model.all_quantizers()[name].cover(*extremes[name])
                    costs.forget({name})
                    if costs.of([name]) <= limit:
                        self.widened.append(name)
                        continue
                self.left_out[name] = error
            limit, goal = limit / 2, MOST_FOR_ALL if is_ruined else RUIN
        model.leave_out(self.left_out)
        model.project_grids()
        self.is_done = True
        if not any(layer.weight_quantizer.is_on for layer in model.quantized_layers().values()):
            raise InputError(
                "Each layer's weights ruin this model's outputs when they are rounded to 8 bits, "
                "so nothing can be quantized. Do its input features differ greatly in size?"
            )

    def summary(self) -> dict[str, Any]:
        return {
            "equalised": {name: self.pairs[name].second for name in self.equalised},
            "widened": [name for name in self.widened if name not in self.left_out],
            "left_out": self.left_out,
        }

    def notices(self) -> list[str]:
        summary = self.summary()
        lines = {
            "The channels' ranges were equalised after": list(summary["equalised"]),
            "The grid was widened, since clipping did harm, for": [
                self.model.rounded_by(name) for name in summary["widened"]
            ],
        }
        return [f"{text} {listing(names)}." for text, names in lines.items() if names]

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("is_done", "equalised", "widened", "left_out")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.model.leave_out(self.left_out)
        for name in self.equalised:
            self._apply_factors(name)

    def _equalise_around(self, harmful: Sequence[str]) -> set[str]:
        """Equalise the pairs that are still untried, and return the quantizers that it affects."""
        untried = (pair for name, pair in self.pairs.items() if name not in self.equalised)
        pairs = {pair.first: pair for pair in untried if pair.quantizers.intersection(harmful)}
        peaks = channel_peaks(self.calibration, pairs) if pairs else {}
        for name, pair in pairs.items():
            self.equalised[name] = balancing_factors(self.calibration, pair, peaks[name])
            self._apply_factors(name)
        return {name for pair in pairs.values() for name in pair.quantizers}

    def _apply_factors(self, name: str) -> None:
        for model in (self.model, self.calibration.reference):
            equalise(model, self.pairs[name], self.equalised[name])

    def _around_unused_masks(self, extremes: dict[str, Bounds]) -> Iterator[str]:
        """A padding mask that no calibration sample needs is all zeros. Nothing then shows its
        range, or that of the sum that it enters.
        """
        for node in self.model.traced_graph.nodes:
            is_zero = node.target in extremes and not any(extremes[node.target])
            if is_zero and kind(operands(node)[0]) is Kind.OTHER:
                for reader in (r for r in final_readers(node) if kind(r) is Kind.COMBINING):
                    around = (node, *activated(reader).users)
                    yield from (str(n.target) for n in around if n.target in extremes)


class _Costs:
    """The damage that groups of quantizers do on their own. Each measurement is a pass."""

    def __init__(
        self, model: QuantizedModel, damages: Sequence[Damage], left_out: Collection[str]
    ) -> None:
        self.model, self.damages, self.left_out = model, damages, left_out
        self.known: dict[frozenset[str], float] = {frozenset(): 0.0}

    def of(self, names: Sequence[str]) -> float:
        if (group := frozenset(names).difference(self.left_out)) not in self.known:
            self.model.leave_out(self.model.all_quantizers().keys() - group)
            self.known[group] = max(damage.of(self.model) for damage in self.damages)
            self.model.leave_out(self.left_out)
        return self.known[group]

    def over(self, limit: float, names: Sequence[str]) -> Iterator[str]:
        """Yield those that exceed the limit alone. A harmless group is not taken apart."""
        if self.of(names) <= limit:
            return
        if len(names) == 1:
            yield names[0]
            return
        yield from self.over(limit, names[: len(names) // 2])
        yield from self.over(limit, names[len(names) // 2 :])

    def forget(self, changed: set[str]) -> None:
        self.known = {group: cost for group, cost in self.known.items() if not group & changed}
