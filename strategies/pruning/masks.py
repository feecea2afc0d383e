"""Masks over the prunable weights."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from strategies.pruning.options import AimedSettings, AllocationSettings
from strategies.pruning.selection import block_norms, choose
from utilities.errors import InputError
from utilities.metrics.layers import effective_weights, prunable, prunable_weights
from utilities.metrics.reparametrizations import WeightNormed
from utilities.metrics.weights import l2_norm, n_to_prune
from utilities.training.optimizers import gradient, mask_state
from utilities.training.parameters import select_parameters

STILL_TO_LEARN = "all zeros, so it has yet to learn"


def included_weights(model: nn.Module, exclude: Iterable[str] | None) -> dict[str, nn.Parameter]:
    """The prunable weights that `--exclude` leaves."""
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


class Masks:
    """One 0/1 tensor per included weight, with that weight's type and memory layout.

    `weights` are the parameters that hold the zeros. What is ranked is the effective weights.
    """

    def __init__(self, model: nn.Module, settings: AllocationSettings | None = None) -> None:
        settings = settings or AllocationSettings()
        self.table, weights = prunable(model), included_weights(model, settings.exclude)
        self._hold(weights, [torch.ones_like(weight) for weight in weights.values()], settings)

    def part(self, weights: Mapping[str, nn.Parameter], settings: AllocationSettings) -> Self:
        """A view of the masks of some weights, which selects under these settings."""
        view, tensors = copy.copy(self), dict(zip(self.keys, self.tensors, strict=True))
        view._hold(weights, [tensors[key] for key in weights], settings)
        return view

    def _hold(
        self,
        weights: Mapping[str, nn.Parameter],
        tensors: list[Tensor],
        settings: AllocationSettings,
    ) -> None:
        self.keys, self.weights, self.tensors = list(weights), list(weights.values()), tensors
        self.sizes = [weight.numel() for weight in self.weights]
        self.n_weights = sum(self.sizes)
        self.allocation, self.floor = settings.allocation, settings.layer_floor or 0.0
        self.forms = [self.table[key].form for key in self.keys]
        self._computed = [n for n, key in enumerate(self.keys) if not self.table[key].is_plain]
        self._weight_normed = [
            (form, mask)
            for form, mask in zip(self.forms, tensors, strict=True)
            if isinstance(form, WeightNormed)
        ]
        # Rounded first, since 0.07 * 100 is just over 7.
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

    @property
    def n_masked(self) -> int:
        return self.n_weights - sum(int(mask.count_nonzero()) for mask in self.tensors)

    def values(self) -> list[Tensor]:
        """The effective weights, outside the graph."""
        values = [weight.detach() for weight in self.weights]
        for number in self._computed:
            values[number] = self.forms[number].value().detach()
        return values

    def magnitudes(self) -> list[Tensor]:
        return list(torch._foreach_abs(self.values()))

    def gradients(self) -> list[Tensor]:
        return [gradient(weight) for weight in self.weights]

    def select(self, sparsity: float, scores: Sequence[Tensor] | None = None) -> None:
        """Mask the weights of lowest score (default: magnitude), whatever was masked before."""
        self._select(sparsity, scores or self.magnitudes(), self.sizes)

    def grow(self, sparsity: float, scores: Sequence[Tensor] | None = None) -> None:
        """Like `select`, but what is masked stays masked."""
        remaining = [int(mask.count_nonzero()) for mask in self.tensors]
        if n_to_prune(sparsity, self.n_weights) > self.n_weights - sum(remaining):
            self._select(sparsity, self.without_masked(scores or self.magnitudes()), remaining)

    def grow_in_blocks(self, sparsity: float, scores: Sequence[Tensor], size: int) -> None:
        """Like `grow`, for blocks of consecutive inputs, which are ranked by their scores' norm."""
        axes = [self.table[key].input_axis for key in self.keys]
        layers = zip(self.without_masked(scores), axes, strict=True)
        norms = [block_norms(layer.movedim(axis, -1), size) for layer, axis in layers]
        most, n_blocks = [int((layer >= 0).sum()) for layer in norms], self.n_weights // size
        least = [min(-(-count // size), left) for count, left in zip(self.least, most, strict=True)]
        if (n_kept := max(sum(least), n_blocks - n_to_prune(sparsity, n_blocks))) >= sum(most):
            return
        parts = choose(norms, n_kept, self.allocation, least, most)
        for mask, kept, layer, axis in zip(self.tensors, parts, norms, axes, strict=True):
            mask.mul_(kept.view(layer.shape).repeat_interleave(size, -1).movedim(-1, axis))

    def without_masked(self, scores: Sequence[Tensor]) -> list[Tensor]:
        """The scores with -1, which is below any magnitude, at the masked weights."""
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
        if pairs := [
            (weight.grad, mask) for weight, mask in self.pairs() if weight.grad is not None
        ]:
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


def aimed_masks(model: nn.Module, settings: AimedSettings) -> Masks:
    masks = Masks(model, settings.layers)
    masks.check_floor(settings.goal_sparsity)
    return masks
