"""Calibration samples from the user's own data, held as a split like that of any images."""

import inspect
import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from models.quantized.model import QuantizedModel
from strategies.tasks.own import OwnTask
from utilities.calls import Arguments
from utilities.data.splits import Normaliser, ResidentSplit
from utilities.errors import InputError
from utilities.names import listing
from utilities.nesting import named_tensors, tensors_in
from utilities.seeding import derive_seed

NO_LABEL = -1
# Samples are outliers if there are so few of them, and all are this much larger than any other.
MOST_OUTLIERS, OUTLIER_FACTOR = 0.02, 10
LEAST_TO_JUDGE = 10  # samples


class _Unchanged(Normaliser):
    def __call__(self, pixels: Tensor) -> Tensor:
        return pixels


def own_samples(task: OwnTask, model: nn.Module, size: int, seed: int) -> ResidentSplit:
    """At most `size` inputs, as the model gets them. Those without a class have `NO_LABEL`."""
    inputs: list[Tensor] = []
    labels: list[Tensor] = []
    for batch in task.data.train.sampled(size, derive_seed(seed, "calibration")):
        inputs.append(_only_tensor(model, task.arguments(model, batch)).detach().clone())
        if len(inputs[-1]) != len(batch):
            raise InputError(
                f"Quantization needs the samples on the input's first axis, and a batch of "
                f"{len(batch)} reaches the model as {list(inputs[-1].shape)}. Reshape in forward."
            )
        own = batch.labels
        labels.append(torch.full((len(batch),), NO_LABEL) if own is None else own.cpu())
        if sum(map(len, inputs)) >= size:
            break
    if len(shapes := dict.fromkeys(tuple(part.shape[1:]) for part in inputs)) > 1:
        raise InputError(
            f"The samples differ in shape ({listing([str(list(s)) for s in shapes], most=3)}), and "
            "quantization traces the model for one. Crop or pad them to one shape."
        )
    shape: Any = next(iter(shapes))
    info, unchanged = replace(task.data.info, input_shape=shape), _Unchanged((), (), task.device)
    return ResidentSplit(
        torch.cat(inputs)[:size], torch.cat(labels)[:size], info, unchanged
    ).plain()


@torch.no_grad()
def usual_and_outliers(
    samples: ResidentSplit, reference: QuantizedModel
) -> tuple[ResidentSplit, Tensor]:
    """Set apart the outliers, which would stretch every grid. Samples that give NaN are dropped.

    The first layer's output shows a slip in one small feature, which the input's size does not.
    """
    first = next(iter(reference.quantized_layers().values())).site.output
    rows, peaks = samples.pixels.split(1), []
    for row in rows:
        outputs = {} if row.isfinite().all() else named_tensors(reference(row))
        is_broken = any(output.isnan().any() for output in outputs.values())
        values = (row.nan_to_num(0, 0, 0), dict(reference.values_at(row, {first}))[first])
        peaks.append([math.nan if is_broken else float(part.abs().max()) for part in values])
    table = torch.tensor(peaks)
    is_finite = table.isfinite().all(1)
    if 2 * is_finite.sum() <= len(rows):
        raise InputError(
            f"{int((~is_finite).sum())} of the {len(rows)} calibration samples hold or give values "
            "that are not finite. Remove or fill in those values."
        )
    is_fit = is_finite & (table <= torch.stack([*map(_usual_limit, table[is_finite].T)])).all(1)
    kept = samples.pixels[is_fit.to(samples.pixels.device)], samples.labels[is_fit]
    outliers = samples.pixels[(is_finite & ~is_fit).to(samples.pixels.device)]
    return ResidentSplit(*kept, samples.info, samples.normalise).plain(), outliers


def _usual_limit(peaks: Tensor) -> Tensor:
    """Return the largest of the peaks that is no outlier."""
    n_most = math.ceil(MOST_OUTLIERS * len(peaks)) if len(peaks) >= LEAST_TO_JUDGE else 0
    top = peaks.topk(n_most + 1).values
    gaps = (top[:-1] > OUTLIER_FACTOR * top[1:]) & (top[1:] > 0)
    return top[1:][gaps].min() if gaps.any() else top[0]


def has_classes(task: OwnTask) -> bool:
    """Whether any of the data has a class index for each sample."""
    splits = (task.data.train, task.data.val, task.data.test)
    return any(split.first_batch.labels is not None for split in splits if split)


def _only_tensor(model: nn.Module, arguments: Arguments) -> Tensor:
    """The traced graph has one input, and fixes the other arguments at their defaults."""
    name, signature = type(model).__name__, inspect.signature(model.forward)
    if arguments.through:
        raise InputError(f"Quantization traces {name}'s forward, and the loss never calls that.")
    first = next(iter(signature.parameters), None)
    given = [*arguments.positional, *arguments.keywords.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor) or arguments.keywords.keys() - {first}:
        found = [f"a {type(value).__name__}" for value in arguments.positional]
        raise InputError(
            f"Quantization needs a model that takes one tensor, as its first argument, and {name} "
            f"gets {listing([*found, *arguments.keywords])}. Wrap it in a module that takes one, "
            "or quantize a part of it."
        )
    (tensor,) = tensors_in(given)
    weights = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if others := sorted(map(str, {tensor.dtype, *weights} - {torch.float32})):
        remedy = "Convert both with .float()."
        if not tensor.is_floating_point():
            remedy = "If these are tokens, quantize the part that follows the embedding."
        raise InputError(
            f"Quantization needs inputs and weights of float32, and {name} or its input has "
            f"{listing(others)}. {remedy}"
        )
    return tensor
