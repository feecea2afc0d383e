"""Finding what would ruin a model even at 8 bits: single quantizers, and outlying samples."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from models.quantized.layers import Quantizer
from models.quantized.model import QuantizedModel
from models.structure.operators import (
    Kind,
    activated,
    called_module,
    final_readers,
    kind,
    operands,
    readers,
)
from strategies.quantization.calibration import Bounds, CalibrationSet, floats_in
from utilities.data.splits import Split
from utilities.errors import InputError
from utilities.modes import evaluating
from utilities.names import listing
from utilities.tensors import Weights

# One quantizer may move the outputs by 5%. A model that all together move by over 15% is ruined,
# and is repaired until they move it by 10%. Damages are the squares of such shares.
MOST_FOR_ONE, MOST_FOR_ALL, RUIN = 0.05**2, 0.1**2, 0.15**2
LEAST_LIMIT = MOST_FOR_ONE / 64
PREDATES_REPAIRS = (
    "This run predates the repairs of quantizers that ruin a model, so nothing has checked it for "
    "those. --force quantizes it anew, with them."
)
LEAST_SAMPLES, MOST_SAMPLES, MOST_VALUES = 32, 256, 2**22
ENLARGED_STRIDE = 8
LEAST_VARIATION = 1e-5  # of a channel's size; any less is the noise of float32
# Samples are outliers if there are so few of them, and all are this much larger than any other.
MOST_OUTLIERS, OUTLIER_FACTOR = 0.02, 10
LEAST_TO_JUDGE = 10  # samples
# A positive factor on a channel passes through these, and through a ReLU.
HOMOGENEOUS = (Quantizer, nn.LeakyReLU, nn.PReLU)
READERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
LEAST_WEIGHT = 1e-6  # as a share of the largest, for a channel that pruning has cut off


class Damage:
    """The squared error against the user's own float model, as a share of the signal, in the output
    that suffers most. It needs no labels, and does not depend on which loss judges the stages.
    """

    def __init__(
        self, source: nn.Module, samples: Tensor, batch_size: int, usual: Self | None = None
    ) -> None:
        """A few unusual samples do not show how much a channel varies, so the `usual` ones do."""
        self.source, self.samples, self.batch_size = source, samples, batch_size
        self.wanted = self._outputs(source)
        self.usual: list[tuple[Tensor, ...]] = (usual or self).wanted

    def when_enlarged(self, graph: nn.Module) -> Self | None:
        """Repeat a few samples along each axis that may grow. A sum over such an axis then leaves
        the range that calibration saw. Return None if the model or its graph takes no larger input.
        """
        samples = self.samples[::ENLARGED_STRIDE]
        for axis in range(1, samples.dim()):
            larger = torch.cat([samples, samples], axis)
            with suppress(Exception), evaluating(self.source):  # its own checks can raise anything
                for model in (graph, self.source):
                    model(larger[:1].clone())
                samples = larger
        if samples.shape[1:] == self.samples.shape[1:]:
            return None
        return type(self)(self.source, samples, math.ceil(self.batch_size / ENLARGED_STRIDE), self)

    def of(self, model: nn.Module) -> float:
        return max(map(share_of_signal, self._outputs(model), self.wanted, self.usual))

    def _outputs(self, model: nn.Module) -> list[tuple[Tensor, ...]]:
        """Return each float output in its batches."""
        with evaluating(model):
            batches = self.samples.split(self.batch_size)
            outputs = [floats_in(model(inputs.clone())) for inputs in batches]
        return list(zip(*outputs, strict=True))


def share_of_signal(
    found: Sequence[Tensor], wanted: Sequence[Tensor], usual: Sequence[Tensor]
) -> float:
    """A few large samples or channels must not hide the ruin of the others. So the error is taken
    sample by sample and channel by channel, and the larger mean counts.
    """
    if [part.shape for part in found] != [part.shape for part in wanted]:
        return math.inf
    own, target = _joined(found), _joined(wanted)
    if not target.numel():
        return 0.0
    errors = (own - target).where(target.isfinite(), 0).square().nan_to_num(math.inf)
    target, common = target.nan_to_num(0, 0, 0), _joined(usual).nan_to_num(0, 0, 0)
    powers = (target - target.median()).square().flatten(1).mean(1)
    typical = max(float(powers.median()), 1e-4 * float(powers.mean())) or 1.0
    shares = [float((errors.flatten(1).mean(1) / powers.clamp(min=typical)).mean())]
    # An image has its channels first, and a sequence has them last.
    for axis in (1, -1) if len(common) > 1 else (1,):
        rows = (tensor.movedim(axis, 0).flatten(1) for tensor in (errors, target, common))
        shares.append(_share_of_variance(*rows))
    return max(shares)


def _share_of_variance(errors: Tensor, target: Tensor, usual: Tensor) -> float:
    """Each row is a channel. Its offset is no signal, and a constant channel has none."""
    usual = usual if len(usual) == len(target) else target
    variances = (target - usual.mean(1, keepdim=True)).square().mean(1)
    variances = variances.maximum(usual.var(1, correction=0))
    varies = variances > LEAST_VARIATION**2 * target.square().mean(1)
    is_active = varies & ((target != 0).float().mean(1) > 0.5)
    return float((errors.mean(1) / variances).where(is_active, 0).clamp(max=1).mean())


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Join an output's batches. Those that do not stack count as one sample with one channel."""
    if parts[0].dim() < 2 or len({part.shape[1:] for part in parts}) > 1:
        return torch.cat([part.flatten() for part in parts]).double().view(1, 1, -1)
    return torch.cat(list(parts)).double()


class Repair:
    """The search for quantizers that ruin a model at 8 bits. Each is mended or left out."""

    def __init__(
        self,
        model: QuantizedModel,
        calibration: CalibrationSet,
        source: nn.Module,
        outliers: Tensor,
    ) -> None:
        self.model, self.calibration, self.source = model, calibration, source
        self.outliers, self.pairs, self.is_done = outliers, _layer_pairs(model), False
        self.equalised: dict[str, Tensor] = {}  # the factors, by a pair's first layer
        self.widened: list[str] = []  # the quantizers that must not clip
        # By quantizer, the relative error that it caused alone, or None if it saw only zeros.
        self.left_out: dict[str, float | None] = {}

    @cached_property
    def damages(self) -> list[Damage]:
        """Measure the usual samples, and apart from them any outliers, which are too few to show
        among the others. Large samples are costly, so fewer of them are taken.
        """
        calibration, size = self.calibration, self.calibration.batch_size
        affordable = max(LEAST_SAMPLES, MOST_VALUES // math.prod(calibration.input_shape))
        stride = math.ceil(len(calibration) / min(MOST_SAMPLES, affordable))
        rows = islice(chain.from_iterable(calibration.batches()), 0, None, stride)
        usual = Damage(self.source, torch.stack([row.clone() for row in rows]), size)
        if not len(self.outliers):
            return [usual]
        return [usual, Damage(self.source, self.outliers, size, usual)]

    def has_harmed_outliers(self, before: Weights) -> bool:
        """A stage fits only the usual samples, and may narrow a grid that the outliers need."""
        if not len(self.outliers):
            return False
        earlier, damage = copy.deepcopy(self.model), self.damages[1]
        earlier.load_state_dict(before)
        return damage.of(self.model) > max(MOST_FOR_ALL, 2 * damage.of(earlier))

    def run(self, calibrate: Callable[[], dict[str, Bounds]], sizes_vary: bool) -> None:
        """`calibrate` starts again from the float weights, and returns the tensors' extremes."""
        larger = sizes_vary and self.damages[0].when_enlarged(self.calibration.reference)
        damages = [*self.damages, larger] if larger else self.damages
        extremes, model = calibrate(), self.model
        names, damage = list(model.all_quantizers()), _GroupDamage(model, damages, self.left_out)
        self.left_out |= dict.fromkeys(self._around_unused_masks(extremes))
        limit = goal = MOST_FOR_ONE
        # Leaving a quantizer out costs speed, so short of ruin only a main culprit goes.
        if not (is_ruined := damage.of(names) > RUIN):
            limit = max(limit, damage.of(names) / 3)
        while limit >= LEAST_LIMIT and damage.of(names) > goal:
            harmful = list(culprits(damage.of, limit, names))
            if changed := self._equalise_around(harmful):
                extremes = calibrate()
                damage.forget(changed)
                continue
            for name in harmful:
                error = math.sqrt(damage.of([name]))
                if name in extremes and name not in self.widened:
                    model.all_quantizers()[name].cover(*extremes[name])
                    damage.forget({name})
                    if damage.of([name]) <= limit:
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
        """Equalise the pairs that are still untried, and return the affected quantizers."""
        untried = (pair for name, pair in self.pairs.items() if name not in self.equalised)
        pairs = {pair.first: pair for pair in untried if pair.quantizers.intersection(harmful)}
        peaks = _channel_peaks(self.calibration, pairs)
        for name, pair in pairs.items():
            self.equalised[name] = _balancing_factors(self.calibration, pair, peaks[name])
            self._apply_factors(name)
        return {name for pair in pairs.values() for name in pair.quantizers}

    def _apply_factors(self, name: str) -> None:
        for model in (self.model, self.calibration.reference):
            _equalise(model, self.pairs[name], self.equalised[name])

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


class _GroupDamage:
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

    def forget(self, changed: set[str]) -> None:
        self.known = {group: cost for group, cost in self.known.items() if not group & changed}


def culprits(
    damage_of: Callable[[Sequence[str]], float], limit: float, names: Sequence[str]
) -> Iterator[str]:
    """Yield the parts that exceed the limit alone. A harmless group is not taken apart."""
    if damage_of(names) <= limit:
        return
    if len(names) == 1:
        yield names[0]
        return
    yield from culprits(damage_of, limit, names[: len(names) // 2])
    yield from culprits(damage_of, limit, names[len(names) // 2 :])


@dataclass(frozen=True)
class Pair:
    """A layer, and the layer that alone reads its output."""

    first: str
    second: str
    quantizers: frozenset[str]  # those that uneven channels harm


def _layer_pairs(model: QuantizedModel) -> dict[str, Pair]:
    """Return the pairs by their first layer."""
    pairs, layers = {}, model.quantized_layers()
    for start in (node for node in model.traced_graph.nodes if kind(node) is Kind.LAYER):
        first, node, between = layers[start.target], start, []
        while len(users := readers(node)) == 1 and _keeps_factors(model, users[0], first):
            between.append(str((node := users[0]).target))
        if len(users) == 1 and kind(users[0]) is Kind.LAYER:
            second = layers[name := str(users[0].target)]
            if isinstance(second, READERS) and second.channel_axis == first.channel_axis:
                weights = (f"{layer}.weight_quantizer" for layer in (start.target, name))
                pairs[start.target] = Pair(start.target, name, frozenset([*between, *weights]))
    return pairs


@torch.no_grad()
def _balancing_factors(calibration: CalibrationSet, pair: Pair, peaks: Tensor) -> Tensor:
    """Find the factors that equalise a pair. `peaks` are the first layer's largest outputs.

    The idea is that of Nagel, van Baalen, Blankevoort and Welling, "Data-Free Quantization Through
    Weight Equalization and Bias Correction" (arXiv 1906.04721). They balance the two layers'
    weights. Here those have a grid for each channel already, so the measured activations are
    balanced against the second layer's weights, as in SmoothQuant (Xiao et al., arXiv 2211.10438).
    """
    second: Any = calibration.reference.get_submodule(pair.second)
    sizes = second.weight.abs()[..., None].flatten(2).amax(2)
    has_own_grids = bool(second.weight_quantizer.range.dim())
    if has_own_grids:
        sizes = (sizes / sizes.amax(1, keepdim=True)).nan_to_num()
    sizes = sizes.view(getattr(second, "groups", 1), -1, sizes.shape[1]).amax(1).flatten()
    factors = (peaks / sizes.clamp(min=LEAST_WEIGHT * sizes.max())).sqrt()
    if has_own_grids and second.weight.shape[1] == 1:  # a depthwise layer takes any factor for free
        factors = peaks
    factors = factors / factors.max()
    return factors.where(factors > 0, 1)


@torch.no_grad()
def _channel_peaks(calibration: CalibrationSet, names: Collection[str]) -> dict[str, Tensor]:
    """Measure before the activation, where even a rarely active channel shows its size."""
    layers, peaks = calibration.reference.quantized_layers(), dict[str, Tensor]()
    for name, outputs in calibration.layer_outputs(names):
        own = outputs.abs().movedim(layers[name].channel_axis, 0)[..., None].flatten(1).amax(1)
        peaks[name] = own.maximum(peaks.get(name, own))
    return peaks


@torch.no_grad()
def _equalise(model: QuantizedModel, pair: Pair, factors: Tensor) -> None:
    """Divide the first layer's outputs by `factors`, and let the second make up for it."""
    first, second = (model.quantized_layers()[name] for name in (pair.first, pair.second))
    factors, groups = factors.to(first.bias), getattr(second, "groups", 1)
    first.fold(1 / factors)
    rows = factors.view(groups, -1).repeat_interleave(len(second.weight) // groups, 0)
    second.weight.mul_(rows.view(*rows.shape, *[1] * (second.weight.dim() - 2)))
    if norm := model.folded_norms.get(pair.first):
        gamma, beta = (tensor / factors.to(tensor) for tensor in (norm.gamma, norm.beta))
        model.folded_norms[pair.first] = replace(norm, gamma=gamma, beta=beta)


def _keeps_factors(model: QuantizedModel, node: fx.Node, first: Any) -> bool:
    module = called_module(model, node)
    name = str(type(module).__name__ if module else getattr(node.target, "__name__", ""))
    n_axes = len(getattr(first, "kernel_size", ()))
    pools = kind(node) in (Kind.MOVING, Kind.AVERAGING) and f"pool{n_axes}d" in name.lower()
    is_relu = kind(node) is Kind.RELU or node.target is functional.leaky_relu
    return pools or is_relu or type(module) in HOMOGENEOUS


@torch.no_grad()
def usual_and_outliers(samples: Split, reference: QuantizedModel) -> tuple[Split, Tensor]:
    """Set apart the outliers, which would stretch every grid. Samples that give NaN are dropped.

    The first layer's output shows a slip in one small feature, which the input's size does not.
    """
    first = next(iter(reference.quantized_layers().values())).site.output
    peaks = []
    for row in (batch.images for batch in samples.evaluation_batches(1)):
        outputs = [] if row.isfinite().all() else floats_in(reference(row))
        is_broken = any(output.isnan().any() for output in outputs)
        values = (row.nan_to_num(0, 0, 0), dict(reference.values_at(row, {first}))[first])
        peaks.append([math.nan if is_broken else float(part.abs().max()) for part in values])
    table = torch.tensor(peaks)
    is_finite = table.isfinite().all(1)
    if 2 * is_finite.sum() <= len(samples):
        raise InputError(
            f"{int((~is_finite).sum())} of the {len(samples)} calibration samples hold or give "
            "values that are not finite. Remove or fill in those values."
        )
    is_usual = is_finite & (table <= torch.stack([*map(_usual_limit, table[is_finite].T)])).all(1)
    outliers = samples.select(is_finite & ~is_usual).evaluation_batches(len(samples))
    return samples.select(is_usual), next((batch.images for batch in outliers), torch.empty(0))


def _usual_limit(peaks: Tensor) -> Tensor:
    """Return the largest of the peaks that is no outlier."""
    n_most = math.ceil(MOST_OUTLIERS * len(peaks)) if len(peaks) >= LEAST_TO_JUDGE else 0
    top = peaks.topk(n_most + 1).values
    gaps = (top[:-1] > OUTLIER_FACTOR * top[1:]) & (top[1:] > 0)
    return top[1:][gaps].min() if gaps.any() else top[0]
