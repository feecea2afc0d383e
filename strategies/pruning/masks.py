"""Masks over the prunable weights, and what a user should hear about the weights they miss."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from models.structure.cost import l2_norm, n_to_prune
from models.structure.layers import (
    LayerWeight,
    LeftAlone,
    effective_weights,
    is_large,
    last_layer_name,
    layer_name,
    prunable,
    prunable_weights,
    select_parameters,
    unprunable_tensors,
)
from models.structure.reparametrizations import SpectralNormed, WeightNormed
from strategies.pruning.options import AimedSettings, AllocationSettings, structure_of
from strategies.pruning.selection import block_norms, choose, largest_of_runs
from strategies.training.optimizers import mask_state
from utilities.errors import InputError
from utilities.names import listing

STILL_TO_LEARN = "all zeros, so it has yet to learn"


def included_weights(model: nn.Module, exclude: Iterable[str] | None) -> dict[str, nn.Parameter]:
    """Return the prunable weights that `--exclude` leaves."""
    weights = prunable_weights(model)
    excluded: set[nn.Parameter] = set()
    for selector in exclude or ():
        matches = select_parameters(model, [selector], "exclude")
        if matches.isdisjoint(weights.values()):
            raise InputError(
                f"--exclude: {selector!r} holds no convolution or linear weight, nor another "
                "kind that can be pruned. Leave it out."
            )
        excluded |= matches
    if excluded.issuperset(weights.values()):
        raise InputError("--exclude leaves no weight of this model to prune.")
    return {key: weight for key, weight in weights.items() if weight not in excluded}


def unfit_weights(weights: Mapping[str, LayerWeight], pattern: str) -> dict[str, str]:
    """Find the weights that have to stay dense under a pattern, each with the reason."""
    span = structure_of(pattern).span
    reason = f"the inputs are no multiple of {span}"
    return {key: reason for key, weight in weights.items() if weight.n_inputs % span}


class Masks:
    """Each included weight has one 0/1 tensor, with that weight's type and memory layout.

    `weights` are the parameters that hold the zeros. What is ranked is the effective weights.
    """

    def __init__(self, model: nn.Module, settings: AllocationSettings | None = None) -> None:
        settings = settings or AllocationSettings()
        self.table, weights = prunable(model), included_weights(model, settings.exclude)
        self.structure = structure_of("unstructured")
        self._cover({key: torch.ones_like(weight) for key, weight in weights.items()}, settings)

    def part(self, keys: Iterable[str], settings: AllocationSettings, pattern: str) -> Self:
        """Return a view of some of the masks, which grows under these settings and this pattern."""
        view, tensors = copy.copy(self), dict(zip(self.keys, self.tensors, strict=True))
        view.structure = structure_of(pattern)
        view._cover({key: tensors[key] for key in keys}, settings)
        return view

    def _cover(self, masks: Mapping[str, Tensor], settings: AllocationSettings) -> None:
        self.keys, self.tensors = list(masks), list(masks.values())
        self.forms = [self.table[key].form for key in masks]
        self.weights = [form.stored for form in self.forms]
        self.sizes = [weight.numel() for weight in self.weights]
        self.n_weights = sum(self.sizes)
        self.allocation, self.floor = settings.allocation, settings.layer_floor or 0.0
        self._computed = [n for n, key in enumerate(masks) if not self.table[key].is_plain]
        pairs = zip(self.forms, self.tensors, strict=True)
        self._weight_normed = [(f, mask) for f, mask in pairs if isinstance(f, WeightNormed)]
        # Each layer keeps this many. The product is rounded first, as 0.07 * 100 is just over 7.
        self.least = [
            max(form.least_nonzero, math.ceil(round(self.floor * size, 9)))
            for form, size in zip(self.forms, self.sizes, strict=True)
        ]

    def check_floor(self, sparsity: float) -> None:
        if n_to_prune(sparsity, self.n_weights) > self.n_weights - sum(self.least):
            most = math.floor(1e4 * (1 - sum(self.least) / self.n_weights)) / 1e4
            raise InputError(
                f"--layer_floor {self.floor} allows a --goal_sparsity of at most {most}, not "
                f"{sparsity}. Lower one of them."
            )

    def counts(self) -> list[int]:
        """Count the weights that each mask keeps."""
        return [int(mask.count_nonzero()) for mask in self.tensors]

    @property
    def n_masked(self) -> int:
        return self.n_weights - sum(self.counts())

    def masked_norm(self) -> float:
        """Return the norm of what `zero_weights` would remove."""
        return l2_norm(w * (1 - mask) for w, mask in zip(self.values(), self.tensors, strict=True))

    def values(self) -> list[Tensor]:
        """Return the effective weights, outside the graph."""
        values = [weight.detach() for weight in self.weights]
        for number in self._computed:
            values[number] = self.forms[number].value().detach()
        return values

    def magnitudes(self) -> list[Tensor]:
        return list(torch._foreach_abs(self.values()))

    def select(self, sparsity: float, scores: Sequence[Tensor] | None = None) -> None:
        """Mask the weights of lowest score (default: magnitude), whatever was masked before."""
        self._select(sparsity, scores or self.magnitudes(), self.sizes)

    def grow(
        self, sparsity: float, scores: Sequence[Tensor] | None = None, is_last: bool = False
    ) -> None:
        """Mask more weights of low score, in the masks' pattern. What is masked stays masked.

        Under N:M, a step spares the N best of each run, and the one that `is_last` keeps no others.
        """
        scores = self.without_masked(scores or self.magnitudes())
        axes = [self.table[key].input_axis for key in self.keys]
        if self.structure.block > 1:
            self._grow_in_blocks(sparsity, scores, axes)
            return
        if ratio := self.structure.ratio:
            for layer, axis, mask in zip(scores, axes, self.tensors, strict=True):
                best = largest_of_runs(layer, *ratio, axis)
                layer.masked_fill_(best & (mask != 0), math.inf)
                if is_last:
                    mask.mul_(best)
        if not (ratio and is_last) and n_to_prune(sparsity, self.n_weights) > self.n_masked:
            self._select(sparsity, scores, self.counts())

    def _grow_in_blocks(self, sparsity: float, scores: Sequence[Tensor], axes: list[int]) -> None:
        """Rank blocks of consecutive inputs by the norm of their scores."""
        size, layers = self.structure.block, zip(scores, axes, strict=True)
        norms = [block_norms(layer.movedim(axis, -1), size) for layer, axis in layers]
        most, n_blocks = [int((layer >= 0).sum()) for layer in norms], self.n_weights // size
        least = [min(-(-count // size), left) for count, left in zip(self.least, most, strict=True)]
        if (n_kept := max(sum(least), n_blocks - n_to_prune(sparsity, n_blocks))) >= sum(most):
            return
        parts = choose(norms, n_kept, self.allocation, least, most)
        for mask, kept, layer, axis in zip(self.tensors, parts, norms, axes, strict=True):
            mask.mul_(kept.view(layer.shape).repeat_interleave(size, -1).movedim(-1, axis))

    def without_masked(self, scores: Sequence[Tensor]) -> list[Tensor]:
        """Copy the scores with -1, which is below any magnitude, at the masked weights."""
        return [s.masked_fill(mask == 0, -1) for s, mask in zip(scores, self.tensors, strict=True)]

    def _select(self, sparsity: float, scores: Sequence[Tensor], most: list[int]) -> None:
        n_kept = self.n_weights - n_to_prune(sparsity, self.n_weights)
        parts = choose(scores, n_kept, self.allocation, list(map(min, self.least, most)), most)
        # As uint8, because converting bool to float is slow on a CPU.
        pairs = zip(parts, self.tensors, strict=True)
        shaped = [part.view(torch.uint8).view(mask.shape) for part, mask in pairs]
        torch._foreach_copy_(self.tensors, shaped)

    def zero_weights(self) -> None:
        for form, mask in zip(self.forms, self.tensors, strict=True):
            form.zero(mask == 0)

    def zero_gradients(self) -> None:
        # A frozen weight has no gradient.
        if pairs := [(w.grad, mask) for w, mask in self.pairs() if w.grad is not None]:
            torch._foreach_mul_([grad for grad, _ in pairs], [mask for _, mask in pairs])
        for form, mask in self._weight_normed:
            form.hold_empty_rows(mask)

    def zero_momentum(self, optimizer: Optimizer) -> None:
        rows = [(form.lengths, form.kept_rows(mask)) for form, mask in self._weight_normed]
        mask_state(optimizer, [*self.pairs(), *rows])

    def pairs(self) -> Iterable[tuple[nn.Parameter, Tensor]]:
        return zip(self.weights, self.tensors, strict=True)

    def state_dict(self) -> dict[str, Tensor]:
        return {key: mask.bool() for key, mask in zip(self.keys, self.tensors, strict=True)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, mask in zip(self.keys, self.tensors, strict=True):
            if key in state:
                mask.copy_(state[key])


def aimed_masks(model: nn.Module, settings: AimedSettings) -> Masks:
    """Make masks of ones, and check that the layers' floor allows the goal."""
    masks = Masks(model, settings.layers)
    masks.check_floor(settings.goal_sparsity)
    return masks


def blank_weights(model: nn.Module) -> list[str]:
    """List the trainable weights that are all zeros. That is an initial value, as in a new LoRA
    adapter or a residual branch, and no mask.
    """
    table = prunable(model).items()
    return [key for key, w in table if w.form.stored.requires_grad and not w.form.value().any()]


def unmasked_norm(model: nn.Module, masks: Mapping[str, Tensor]) -> float:
    """Return the norm of the weights that the model has where these masks are False."""
    weights = effective_weights(model)
    pairs = ((weights[key], mask) for key, mask in masks.items() if key in weights)
    return l2_norm(weight[mask.to(weight.device) == 0] for weight, mask in pairs)


def left_alone(
    model: nn.Module, exclude: Iterable[str] | None, spared: Mapping[str, str]
) -> list[LeftAlone]:
    """List the large tensors that were not pruned, largest first. `spared` is as in `Context`."""
    included, found = included_weights(model, exclude), unprunable_tensors(model)
    for key, weight in prunable(model).items():
        reason = spared.get(key, None if key in included else "named by --exclude")
        if reason and is_large(n_values := weight.form.stored.numel(), model):
            found.append(LeftAlone(weight.name, n_values, reason))
    return sorted(found, key=lambda tensor: -tensor.n_values)


def rescaling_notices(model: nn.Module, exclude: Iterable[str] | None) -> list[str]:
    table = prunable(model)
    weights = (table[key] for key in included_weights(model, exclude))
    if names := [layer_name(w.name) for w in weights if isinstance(w.form, SpectralNormed)]:
        return [
            f"Spectral normalisation acts on {listing(names)}. Pruning leaves the remaining "
            "weights there as they are, but any later training rescales them to a norm of 1."
        ]
    return []


def lost_class_warning(model: nn.Module, class_names: Sequence[str] = ()) -> str | None:
    """Word a warning if the last layer has lost all the weights of several classes.

    One such class is harmless, since softmax scores the others against it. A last layer without
    any weight gets the warning of an emptied layer instead. Unnamed classes are numbered.
    """
    last_layer = model.get_submodule(last_layer_name(model))
    head = next((w for w in prunable(model).values() if w.layer is last_layer), None)
    if head is None:
        return None
    n_outputs = head.form.stored.shape[head.output_axis]
    if len(class_names := class_names or [str(n) for n in range(n_outputs)]) != n_outputs:
        return None
    has_weights = head.form.value().movedim(head.output_axis, 0).flatten(1).any(1).tolist()
    lost = [label for label, is_kept in zip(class_names, has_weights, strict=True) if not is_kept]
    if not 1 < len(lost) < len(class_names):
        return None
    name = layer_name(head.name)
    return (
        f"Pruning has left {name} no weight for the classes {listing(lost)}, so that layer cannot "
        f"tell them apart. --exclude {name} keeps it whole."
    )
