"""A pruning step under each `--pattern`. Weights are pruned here, and channels in `channels.py`."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from models.structure.cost import l2_norm, measure_cost, n_to_prune
from models.structure.layers import effective_weights, layer_name
from strategies.base import Context
from strategies.pruning.masks import (
    STILL_TO_LEARN,
    Masks,
    blank_weights,
    included_weights,
    unfit_weights,
)
from strategies.pruning.options import IMPSettings, PhaseSettings, StepSettings, structure_of
from strategies.pruning.selection import phase_sparsities, pruned_fraction
from strategies.registry import SCORERS
from utilities import distributed
from utilities.errors import InputError
from utilities.names import listing
from utilities.seeding import generator_for

if TYPE_CHECKING:
    from strategies.pruning.one_shot.sensitivity import Sensitivity

logger = logging.getLogger("prunelab")


def make_pattern(settings: StepSettings, context: Context) -> Pattern:
    if settings.pattern != "channel":
        return MaskedWeights(settings, context)
    from strategies.pruning.channels import Channels

    return Channels(settings, context)


def goals_in_words(settings: StepSettings) -> list[str]:
    """Say what each phase prunes to."""
    n_phases = settings.n_phases
    if speedup := settings.target_speedup:
        return [f"{speedup ** ((n + 1) / n_phases):.3g} times the speed" for n in range(n_phases)]
    if flops := settings.target_flops:
        return [f"{1 - share:.2%} of the FLOPs" for share in phase_sparsities(1 - flops, n_phases)]
    return [f"{share:.2%} sparsity" for share in phase_sparsities(settings.goal_sparsity, n_phases)]


class Removed(NamedTuple):
    """ALLR needs to know this about what a pruning step has removed."""

    norm: float
    fraction: float  # of what remained before


class Pattern(ABC):
    """A step by scores is one call of `prune`. A step that is fitted layer by layer calls
    `allocate`, fits the layers, and then calls `finish`.
    """

    replaces_parameters: ClassVar[bool] = False  # then an optimizer must be built anew
    keys: list[str]  # the weights that a step prunes
    measured_keys: list[str]  # the weights whose inputs `allocate` has to know

    def __init__(self, settings: StepSettings, context: Context) -> None:
        self.settings, self.model, self.timings = settings, context.model, context.timings
        # The masks cover excluded layers too, since they keep the zeros that the source gave them.
        self.masks = Masks(self.model)
        self.masks.load_state_dict(context.source.masks)
        self.scorer = None
        if isinstance(settings, PhaseSettings) and settings.criterion in SCORERS:
            from strategies.pruning.criteria import Scorer

            self.scorer = Scorer(settings, context)
        self.speed = None
        if settings.target_speedup:  # only then, since the runtimes are slow to import
            from strategies.pruning.speed import SpeedTarget

            self.speed = SpeedTarget(settings, context)

    @abstractmethod
    def prune(self, phase: int) -> Removed:
        """Remove what has the lowest scores, up to the phase's goal."""

    @abstractmethod
    def allocate(self, phase: int, sensitivity: Sensitivity) -> dict[str, int]:
        """Decide for each weight how many of the entries that its mask allows are to stay."""

    @abstractmethod
    def finish(self, before: nn.Module) -> Removed:
        """End a fitted step. `before` is a copy of the model as it was, and may be changed."""

    def scores_from(self, magnitudes: list[Tensor], phase: int) -> list[Tensor]:
        """Return the magnitudes, or what a control criterion puts in their place. A negative
        magnitude marks what is gone, and is not shuffled.
        """
        generator = generator_for(self.settings.seed, "mask", phase)
        if self.settings.criterion == "random":
            return [torch.rand(m.shape, generator=generator).to(m.device) for m in magnitudes]
        if self.settings.criterion == "shuffled":
            for scores in magnitudes:
                remaining = scores[scores >= 0]
                scores[scores >= 0] = remaining[torch.randperm(len(remaining), generator=generator)]
        return magnitudes

    def state_dict(self) -> dict[str, Any]:
        return {"masks": self.masks.state_dict(), "timings": self.timings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.masks.load_state_dict(state["masks"])
        self.timings.update(state.get("timings", {}))


class MaskedWeights(Pattern):
    """Weights become zeros: singly, in blocks or in N:M runs, as `Masks.grow` chooses them."""

    def __init__(self, settings: StepSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.context = context
        keys = list(included_weights(self.model, settings.layers.exclude))
        blank = dict.fromkeys(self._new_adapters(keys), STILL_TO_LEARN)
        weights = {key: self.masks.table[key] for key in keys if key not in blank}
        self.unfit = unfit_weights(weights, settings.pattern)
        context.spared.update(blank | self.unfit)
        self.keys = self.measured_keys = [key for key in weights if key not in self.unfit]
        if not self.keys:
            structure = structure_of(settings.pattern)
            raise InputError(
                f"--pattern {settings.pattern} needs a layer whose inputs are a multiple of "
                f"{structure.span}, and {settings.arch} has none to prune. Choose another "
                f"{'M' if structure.ratio else 'pattern'}."
            )
        self.included = self.masks.part(self.keys, settings.layers, settings.pattern)
        self.included.check_floor(settings.goal_sparsity)
        start = self.included.n_masked / self.included.n_weights
        self.fraction = pruned_fraction(settings.goal_sparsity, settings.n_phases, start)
        self.sparsities = phase_sparsities(settings.goal_sparsity, settings.n_phases, start)
        if self.scorer:
            self.scorer.try_out(self.included)

    def _new_adapters(self, keys: list[str]) -> list[str]:
        """List the all-zero weights that any ranking would remove before IMP could train them."""
        if not (isinstance(self.settings, IMPSettings) and any(self.settings.phase_epochs())):
            return []
        masks = self.masks.state_dict()
        blank = [key for key in blank_weights(self.model) if key in keys and masks[key].all()]
        return blank if len(blank) < len(keys) else []

    def prune(self, phase: int) -> Removed:
        masks, (sparsity, is_last) = self.included, self._begin(phase)
        if scorer := self.scorer:
            # One process decides, since the user's criterion need not repeat bit for bit.
            chosen = distributed.on_main(lambda: scorer.grow(masks, sparsity, phase, is_last))
            masks.load_state_dict(chosen)
        else:
            scores = self.scores_from(masks.without_masked(masks.magnitudes()), phase)
            masks.grow(sparsity, scores, is_last)
        norm = masks.masked_norm()
        masks.zero_weights()
        return Removed(norm, self.fraction)

    def allocate(self, phase: int, sensitivity: Sensitivity) -> dict[str, int]:
        """Each layer keeps what magnitude pruning would leave it, unless errors or times decide."""
        masks, (sparsity, is_last) = self.included, self._begin(phase)
        if masks.structure.ratio and is_last:  # nothing stays beyond the N best of each run
            return dict.fromkeys(masks.keys, 0)
        before, n_before = masks.state_dict(), sum(masks.counts())
        masks.grow(sparsity)
        counts = masks.counts()
        masks.load_state_dict(before)
        if self.speed:
            counts = self.speed.counts(phase, self.model, masks, sensitivity.error_curves(masks))
            self.fraction = 1 - sum(counts) / max(1, n_before)
        elif self.settings.target_flops:
            counts = sensitivity.counts_within(masks, *self._flops_and_budget(phase))
            self.fraction = 1 - sum(counts) / max(1, n_before)
        elif masks.allocation == "error" and sum(counts) < n_before:
            counts = sensitivity.least_error_counts(masks, counts)
        return dict(zip(masks.keys, counts, strict=True))

    def _flops_and_budget(self, phase: int) -> tuple[list[float], float]:
        """Return the multiply-adds of one weight of each layer, and what the layers may keep."""
        target = self.settings.target_flops or 1.0
        cost = measure_cost(self.model, self.context.task.example(self.model))
        stock = self.context.evaluator.stock_flops or cost.flops
        flops = [cost.by_weight[key] for key in self.keys]
        if (fixed := cost.flops - sum(flops)) >= target * stock:
            raise InputError(
                f"--target_flops {target} is out of reach, since the layers that are not pruned "
                f"take {fixed / stock:.3f}. Raise it, or exclude less."
            )
        goal = target * stock / cost.flops
        budget = cost.flops * goal ** ((phase + 1) / self.settings.n_phases) - fixed
        return [
            n / mask.numel() for n, mask in zip(flops, self.included.tensors, strict=True)
        ], budget

    def finish(self, before: nn.Module) -> Removed:
        """ALLR is to see the norm of what was removed, and not how far the fit moved the rest."""
        weights, masks = effective_weights(before), self.included.state_dict()
        return Removed(l2_norm(weights[key] * ~mask for key, mask in masks.items()), self.fraction)

    def _begin(self, phase: int) -> tuple[float, bool]:
        """Log the first step's notices. Return the phase's sparsity, and whether it is the last."""
        masks = self.included
        is_past_goal = masks.n_masked > n_to_prune(self.sparsities[-1], masks.n_weights)
        if phase == 0 and is_past_goal and not (self.speed or self.settings.target_flops):
            logger.warning(
                "The source is %.2f%% sparse, which is past --goal_sparsity. It keeps its masks.",
                100 * masks.n_masked / masks.n_weights,
            )
        if phase == 0 and self.unfit:
            names = listing([layer_name(masks.table[key].name) for key in self.unfit])
            message = "These stay dense, as their inputs are no multiple of %d: %s."
            logger.info(message, masks.structure.span, names)
        return self.sparsities[phase], phase == len(self.sparsities) - 1
