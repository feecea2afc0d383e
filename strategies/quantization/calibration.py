"""Calibration: its samples, what is measured on them, and each quantizer's first grid."""

import copy
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from models.quantized.layers import FULL_BITS, MOST_RANGE, Quantizer
from models.quantized.model import QuantizedModel
from strategies.tasks.base import Task
from strategies.tasks.own import NO_LABEL
from strategies.tasks.own_loss import logits_of
from utilities.data.splits import Split
from utilities.errors import InputError
from utilities.nesting import named_tensors

N_DEVIATIONS = 6
SHRINK_FACTORS = [n / 100 for n in range(100, 0, -1)]
N_BINS = 2**14  # 64 to a step at 8 bits

Bounds = tuple[Tensor, Tensor]


class CalibrationSet:
    """The only samples that quantization reads, and the float model that it imitates on them."""

    def __init__(self, samples: Split, batch_size: int, reference: QuantizedModel) -> None:
        """`reference` has its quantizers off, and so is the float model."""
        self._samples, self.batch_size, self.reference = samples, batch_size, reference
        self.input_shape = samples.info.input_shape

    def __len__(self) -> int:
        return len(self._samples)

    @cached_property
    def split(self) -> Split:
        """The samples, decoded once, since the stages pass over them many times."""
        return self._samples.decoded(self.batch_size)

    def batches(self) -> Iterator[Tensor]:
        return (batch.images for batch in self.split.evaluation_batches(self.batch_size))

    @torch.no_grad()
    def outputs(self, model: QuantizedModel) -> Iterator[Any]:
        yield from map(model, self.batches())

    def values(
        self, nodes: Mapping[str, str], model: QuantizedModel | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield these nodes' values batch by batch, by default in the float model. `nodes` gives
        each node the name under which its values come.
        """
        for inputs in self.batches():
            for node, value in (model or self.reference).values_at(inputs, nodes):
                yield nodes[node], value

    def layer_outputs(
        self, names: Iterable[str], model: QuantizedModel | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield these layers' outputs batch by batch, before their activations."""
        layers = self.reference.quantized_layers()
        return self.values({layers[name].site.output: name for name in names}, model)

    @cached_property
    def float_logits(self) -> Tensor:
        """The float model's logits, by the samples' indices in `split`."""
        return torch.cat([*map(main_output, self.outputs(self.reference))])

    @cached_property
    def variances(self) -> list[float]:
        """The variance of each output of the float model over all its values, or 1 if it is 0."""
        sums: Any = 0
        for output in self.outputs(self.reference):
            tensors = (t.double() for t in floats_in(output))
            moments = [[t.numel(), float(t.sum()), float(t.square().sum())] for t in tensors]
            sums = sums + torch.tensor(moments, dtype=torch.float64)
        return [
            max(0.0, squares / n - (total / n) ** 2) or 1.0 for n, total, squares in sums.tolist()
        ]

    def squared_error(self, output: Any, inputs: Tensor) -> Tensor:
        """Return the error as a share of the float model's variance, averaged over the outputs.

        The float outputs are not kept: those of a dense prediction are as large as the inputs.
        """
        with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
            wanted, variances = floats_in(self.reference(inputs)), self.variances
        triples = zip(floats_in(output), wanted, variances, strict=True)
        return torch.stack([functional.mse_loss(o.float(), w) / v for o, w, v in triples]).mean()

    @torch.no_grad()
    def loss(self, model: QuantizedModel, kind: str) -> float:
        """The KL divergence from the float model is summed over the classes, and needs no label."""
        if kind == "mse":
            sums = (len(x) * float(self.squared_error(model(x), x)) for x in self.batches())
            return sum(sums) / len(self)
        logits = torch.cat([*map(main_output, self.outputs(model))]).double()
        if kind == "kl":
            own, wanted = logits.log_softmax(1), self.float_logits.double().log_softmax(1)
            return float(functional.kl_div(own, wanted, reduction="batchmean", log_target=True))
        labels = self.split.labels.to(logits.device)
        if kind == "error":
            return float((logits.argmax(1) != labels).double().mean())
        return float(functional.cross_entropy(logits, labels))


def main_output(output: Any) -> Tensor:
    logits = logits_of(output)
    assert logits is not None
    return logits


def floats_in(output: Any) -> list[Tensor]:
    return [tensor for tensor in named_tensors(output).values() if tensor.is_floating_point()]


def chosen_loss(wanted: str, task: Task, calibration: CalibrationSet) -> tuple[str, str | None]:
    """Resolve `--calibration_loss`, and return a notice too if `auto` chose the squared error.

    The KL divergence is blind to a shift of all outputs, and always 0 for a single one. The squared
    error suits any output, so it serves unless the data shows that the model is a classifier.
    """
    if task.is_classification:
        return "kl" if wanted == "auto" else wanted, None
    if not (n_outputs := len(calibration.variances)):
        raise InputError(
            "The model returns no floats, so nothing shows what quantization changes. Quantize it "
            "without the argmax at its end."
        )
    reference, n_rows = calibration.reference, min(len(calibration), calibration.batch_size)
    logits = logits_of(next(calibration.outputs(reference)))
    shape = logits.shape if logits is not None and logits.is_floating_point() else ()
    gives_logits = len(shape) == 2 and shape[0] == n_rows and shape[1] > 1
    if wanted == "auto":
        if not gives_logits:
            why = "they are no row of logits for each sample"
        elif n_outputs > 1 and reference.quantization.version > 2:  # an older run keeps its loss
            why = "the divergence would watch only one of them"
        elif not task.has_classes:
            why = "the data has no classes. For a classifier, --calibration_loss kl suits too"
        else:
            return "kl", None
        return "mse", f"The calibration loss is the outputs' squared error, as {why}."
    if wanted != "mse" and not gives_logits:
        raise InputError(
            f"--calibration_loss {wanted} needs a row of logits for each sample, and this model "
            "gives other outputs. Use mse."
        )
    if wanted in ("cross_entropy", "error") and NO_LABEL in calibration.split.labels:
        raise InputError(
            f"--calibration_loss {wanted} needs a class for each sample. Pass (inputs, labels), or "
            "use kl."
        )
    return wanted, None


class Observation:
    """Statistics of values shaped (grids, samples, values), which come a few samples at a time."""

    def __init__(self) -> None:
        self._per_sample: list[Tensor] = []

    def add(self, values: Tensor) -> None:
        variance, mean = torch.var_mean(values, 2, correction=0)
        self._per_sample.append(torch.stack([*values.aminmax(dim=2), mean, variance]).double())

    def bounds(self, observer: str) -> Bounds:
        """Return the observer's bounds. For `mse` they are the extremes, where it starts."""
        lows, highs, means, variances = torch.cat(self._per_sample, 2)
        low, high = lows.amin(1), highs.amax(1)
        if observer == "mean_minmax":
            low, high = lows.mean(1), highs.mean(1)
        elif observer == "std":
            reach = N_DEVIATIONS * (variances.mean(1) + means.var(1, correction=0)).sqrt()
            low, high = low.maximum(means.mean(1) - reach), high.minimum(means.mean(1) + reach)
        return low.float().clamp(max=0), high.float().clamp(min=0)


@torch.no_grad()
def calibrate(
    model: QuantizedModel,
    calibration: CalibrationSet,
    activation_observer: str | None = None,
    weight_observer: str = "minmax",
    widened: Collection[str] = (),
) -> dict[str, Bounds]:
    """Lay every grid, and return each activation's extremes.

    Without an `activation_observer`, a tensor that one layer reads gets mean_minmax, and the others
    mse, since no later stage fits them to a layer. At 8 bits, the `widened` ones get minmax.
    """
    quantizers = model.tensor_quantizers()
    observers = {
        name: activation_observer or ("mean_minmax" if len(names) == 1 and names[0] else "mse")
        for name, names in zip(quantizers, model.quantizer_readers, strict=True)
    }
    observers |= {name: "minmax" for name in widened if quantizers[name].bits == FULL_BITS}
    observations = {name: Observation() for name in quantizers}
    for name, values in _activations(calibration, quantizers):
        observations[name].add(values.reshape(1, len(values), -1))
    bounds = {name: observations[name].bounds(observers[name]) for name in quantizers}
    for name, quantizer in quantizers.items():
        quantizer.cover(*bounds[name])
    searched = {name: bounds[name] for name in quantizers if observers[name] == "mse"}
    for name, (centres, counts) in _histograms(calibration, searched).items():
        _cover_with_least_error(quantizers[name], bounds[name], centres, counts)
    calibrate_weights(model, weight_observer)
    return {name: observations[name].bounds("minmax") for name in quantizers}


@torch.no_grad()
def calibrate_weights(model: QuantizedModel, weight_observer: str) -> None:
    for layer in model.quantized_layers().values():
        quantizer, observation = layer.weight_quantizer, Observation()
        rows = layer.weight.movedim(quantizer.axis, 0)
        values = rows.reshape(quantizer.range.numel(), -1, rows[0].numel())
        observation.add(values)
        quantizer.cover(*observation.bounds(weight_observer))
        if weight_observer == "mse":
            _cover_with_least_error(quantizer, observation.bounds("mse"), values.flatten(1))
    model.project_grids()


@torch.no_grad()
def _cover_with_least_error(
    quantizer: Quantizer, extremes: Bounds, values: Tensor, counts: Tensor | float = 1.0
) -> None:
    """Shrink the grids to the least error. `values` has a row for each, weighted by `counts`."""
    trial, (low, high), errors = copy.deepcopy(quantizer), extremes, []
    trial.axis = 0
    for factor in SHRINK_FACTORS:
        trial.cover(factor * low, factor * high)
        errors.append(((trial(values) - values).double().square() * counts).sum(1))
    best = low.new_tensor(SHRINK_FACTORS)[torch.stack(errors).argmin(0)]
    quantizer.cover(best * low, best * high)


def _activations(
    calibration: CalibrationSet, names: Collection[str]
) -> Iterator[tuple[str, Tensor]]:
    """Yield, batch by batch, what these quantizers get in the float model."""
    nodes = calibration.reference.traced_graph.nodes
    for name, values in calibration.values({n.name: n.target for n in nodes if n.target in names}):
        # A mask may hold -inf, and no grid reaches beyond its largest range anyway.
        yield name, values.nan_to_num().clamp_(-MOST_RANGE, MOST_RANGE)


def _histograms(
    calibration: CalibrationSet, extremes: dict[str, Bounds]
) -> dict[str, tuple[Tensor, Tensor]]:
    """Return bin centres and counts, so that the search costs one pass, and not one a factor."""
    widths = {
        name: ((high - low) / N_BINS).clamp(min=1e-30) for name, (low, high) in extremes.items()
    }
    counts: dict[str, Tensor] = {}
    for name, values in _activations(calibration, extremes):
        bins = ((values - extremes[name][0]) / widths[name]).round_().clamp_(0, N_BINS).int()
        counts[name] = counts.get(name, 0) + bins.flatten().bincount(minlength=N_BINS + 1)
    return {
        name: ((low + widths[name] * torch.arange(N_BINS + 1).to(low))[None], counts[name])
        for name, (low, _) in extremes.items()
    }


def signal_to_noise(power: float, error: float) -> float | None:
    """Return the ratio in decibels, or None if there is no signal or no noise."""
    return 10 * math.log10(power / error) if power and error else None


@torch.no_grad()
def layer_errors(
    model: QuantizedModel, calibration: CalibrationSet
) -> dict[str, dict[str, float | None]]:
    """Measure each layer's activated output in the whole model, with the error that reaches it."""
    nodes = {layer.site.activated: name for name, layer in model.quantized_layers().items()}
    sums = {name: torch.zeros(3, dtype=torch.float64) for name in nodes.values()}
    both = zip(calibration.values(nodes, model), calibration.values(nodes), strict=True)
    for (name, own), (_, wanted) in both:
        squares = (float(t.square().sum(dtype=torch.float64)) for t in (own - wanted, wanted))
        sums[name] += torch.tensor([*squares, own.numel()], dtype=torch.float64)
    means = {name: (totals[:2] / totals[2]).tolist() for name, totals in sums.items()}
    return {
        name: {"error": error, "snr": signal_to_noise(power, error)}
        for name, (error, power) in means.items()
    }
