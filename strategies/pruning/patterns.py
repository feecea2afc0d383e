"""What a pruning step removes: weights, alone, in blocks or in N:M runs. See also `channels.py`."""

import logging
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from strategies.base import Context
from strategies.pruning.imp_settings import IMPSettings
from strategies.pruning.masks import STILL_TO_LEARN, Masks, blank_weights, included_weights
from strategies.pruning.one_shot_settings import OneShotSettings
from strategies.pruning.pattern_settings import BLOCK_SIZE
from strategies.pruning.phase_settings import (
    PhaseSettings,
    phase_sparsities,
    pruned_fraction,
    usual_rounds,
)
from strategies.pruning.reconstruction.ladders import least_damaging
from strategies.pruning.reconstruction.survey import Survey
from strategies.pruning.scoring import Scorer
from strategies.pruning.selection import largest_of_runs
from strategies.registry import SCORERS
from utilities import distributed
from utilities.errors import InputError
from utilities.metrics.layers import effective_weights, layer_name
from utilities.metrics.weights import l2_norm, n_to_prune
from utilities.names import listing
from utilities.seeding import generator_for

logger = logging.getLogger("prunelab")

StepSettings = PhaseSettings | OneShotSettings


class Cut(NamedTuple):
    norm_drop: float  # the norm of what was removed
    fraction: float  # of what remained before


class Pattern(ABC):
    replaces_parameters: ClassVar[bool] = False  # then an optimizer must be built anew
    ratio: tuple[int, int] | None = None  # N and M
    block = 1  # the consecutive inputs that stay or go together

    def __init__(self, settings: StepSettings, context: Context) -> None:
        self.settings, self.model, self.spared = settings, context.model, context.spared
        # Over excluded layers too, since they keep the zeros that the source gave them.
        self.masks = Masks(self.model)
        self.masks.load_state_dict(context.source.masks)
        self.scorer = None
        if isinstance(settings, PhaseSettings) and settings.criterion in SCORERS:
            self.scorer = Scorer(settings, context)
        self.timings, self.speed = context.timings, None
        if settings.target_speedup:  # only then, since the runtimes are slow to import
            from strategies.pruning.speed import SpeedTarget

            self.speed = SpeedTarget(settings, context, settings.n_phases)

    @abstractmethod
    def cut(self, phase: int) -> Cut:
        """Take a phase's pruning step."""

    def included_keys(self) -> list[str]:
        return list(included_weights(self.model, self.settings.layers.exclude))

    def surveyed_keys(self) -> list[str]:
        """The weights whose inputs `aim` has to know."""
        return self.included_keys()

    def aim(self, phase: int, survey: Survey) -> dict[str, int]:
        """For a step that is fitted layer by layer: how many of the entries that its mask allows
        each of `included_keys` is to keep. A subclass that only has `cut` takes no `--method`.
        """
        raise InputError(f"{type(self).__name__} takes --method magnitude only.")

    def conclude(self, before: nn.Module) -> Cut:
        """End a step that `aim` began. `before` is a copy of the model as it was, and may be
        changed.
        """
        raise NotImplementedError

    def under_criterion(self, magnitudes: list[Tensor], phase: int) -> list[Tensor]:
        """The scores that decide. What has a negative magnitude is gone, and is not shuffled."""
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


class Unstructured(Pattern):
    def __init__(self, settings: StepSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.included = self.masks.part(self.choose_weights(), settings.layers)
        self.included.check_floor(settings.goal_sparsity)
        start = self.included.n_masked / self.included.n_weights
        self.fraction = pruned_fraction(settings.goal_sparsity, settings.n_phases, start)
        self.sparsities = phase_sparsities(settings.goal_sparsity, settings.n_phases, start)
        if self.scorer:
            self.scorer.try_out(self.included)

    def choose_weights(self) -> dict[str, Any]:
        """Any ranking would remove a new adapter whole, before the retraining could use it."""
        included = included_weights(self.model, self.settings.layers.exclude)
        if not (isinstance(self.settings, IMPSettings) and any(self.settings.phase_epochs())):
            return included
        masks = self.masks.state_dict()
        blank = [key for key in blank_weights(self.model) if key in included and masks[key].all()]
        if len(blank) == len(included):
            return included
        self.spared |= dict.fromkeys(blank, STILL_TO_LEARN)
        return {key: weight for key, weight in included.items() if key not in blank}

    def cut(self, phase: int) -> Cut:
        masks = self.included
        self._warn_if_past_goal(phase)
        if scorer := self.scorer:
            # One process decides, since the user's criterion need not repeat bit for bit.
            masks.load_state_dict(distributed.on_main(lambda: self._in_rounds(scorer, phase)))
        else:
            self.grow(phase, self.under_criterion(masks.without_masked(masks.magnitudes()), phase))
        pairs = zip(masks.values(), masks.tensors, strict=True)
        norm_drop = l2_norm(weight * (1 - mask) for weight, mask in pairs)
        masks.zero_weights()
        return Cut(norm_drop, self.fraction)

    def included_keys(self) -> list[str]:
        return self.included.keys

    def aim(self, phase: int, survey: Survey) -> dict[str, int]:
        """What magnitude pruning would leave each layer, unless the allocation goes by error."""
        masks, before = self.included, self.included.state_dict()
        self._warn_if_past_goal(phase)
        self.grow(phase, masks.without_masked(masks.magnitudes()))
        counts = tuple(int(mask.count_nonzero()) for mask in masks.tensors)
        masks.load_state_dict(before)
        most = [int(mask.sum()) for mask in before.values()]
        if self.speed:
            from strategies.pruning.timed_counts import counts_for_speed

            ladders = survey.ladders(before, self.block)
            counts = counts_for_speed(self.speed, phase, self.model, masks, ladders, self.block)
            self.fraction = 1 - sum(counts) / max(1, sum(most))
        elif masks.allocation == "error" and sum(counts) < sum(most):
            ladders, least = survey.ladders(before, self.block), list(map(min, masks.least, most))
            ordered = [ladders[key] for key in masks.keys]
            for number, key in enumerate(masks.keys):
                if not survey.damage.reaches(key):  # its share is then that of magnitude pruning
                    least[number] = most[number] = counts[number]
            counts = least_damaging(ordered, sum(counts), least, most, self.block)
        return dict(zip(masks.keys, counts, strict=True))

    def conclude(self, before: nn.Module) -> Cut:
        """ALLR is to see the norm of what was removed, and not how far the fit moved the rest."""
        weights, masks = effective_weights(before), self.included.state_dict()
        return Cut(l2_norm(weights[key] * ~mask for key, mask in masks.items()), self.fraction)

    def _warn_if_past_goal(self, phase: int) -> None:
        masks = self.included
        is_past = masks.n_masked > n_to_prune(self.sparsities[-1], masks.n_weights)
        if phase == 0 and is_past and not self.speed:
            logger.warning(
                "The source is %.2f%% sparse, which is past --goal_sparsity. It keeps its masks.",
                100 * masks.n_masked / masks.n_weights,
            )

    def _in_rounds(self, scorer: Scorer, phase: int) -> dict[str, Tensor]:
        """Grow the masks by an equal share of what remains in each round, and return them."""
        masks, settings = self.included, scorer.settings
        n_rounds = settings.criterion_rounds or usual_rounds(settings.criterion)
        start = masks.n_masked / masks.n_weights
        for sparsity in phase_sparsities(self.sparsities[phase], n_rounds, start)[:-1]:
            self.grow_to(sparsity, scorer.scores(masks, phase))
        self.grow(phase, scorer.scores(masks, phase))
        return {key: mask.cpu() for key, mask in masks.state_dict().items()}

    def grow(self, phase: int, scores: list[Tensor]) -> None:
        self.grow_to(self.sparsities[phase], scores)

    def grow_to(self, sparsity: float, scores: list[Tensor]) -> None:
        self.included.grow(sparsity, scores)


class InRuns(Unstructured):
    """A pattern over runs of consecutive inputs. A layer whose inputs do not divide stays dense."""

    span: int

    def choose_weights(self) -> dict[str, Any]:
        included, table = super().choose_weights(), self.masks.table
        self.dense = [key for key in included if table[key].n_inputs % self.span]
        self.spared |= dict.fromkeys(self.dense, f"the inputs are no multiple of {self.span}")
        if len(self.dense) == len(included):
            raise InputError(
                f"--pattern {self.settings.pattern} needs a layer whose inputs are a multiple of "
                f"{self.span}, and {self.settings.arch} has none to prune. Choose another "
                f"{'M' if self.ratio else 'pattern'}."
            )
        return {key: weight for key, weight in included.items() if key not in self.dense}

    def grow(self, phase: int, scores: list[Tensor]) -> None:
        if phase == 0 and self.dense:
            names = listing([layer_name(self.masks.table[key].name) for key in self.dense])
            logger.info(
                "These stay dense, as their inputs are no multiple of %d: %s.", self.span, names
            )
        self.grow_runs(phase, scores)

    def grow_runs(self, phase: int, scores: list[Tensor]) -> None:
        self.grow_to(self.sparsities[phase], scores)


class Blocks(InRuns):
    """Four consecutive inputs stay or go together, as the 8-bit sparse kernel reads them."""

    block = span = BLOCK_SIZE

    def grow_to(self, sparsity: float, scores: list[Tensor]) -> None:
        self.included.grow_in_blocks(sparsity, scores, self.block)


class NOfM(InRuns):
    """At most N weights stay of every M consecutive inputs (Mishra et al., 2021).

    An earlier phase prunes like the unstructured pattern, but spares the N largest of each run.
    """

    def __init__(self, settings: StepSettings, context: Context) -> None:
        self.n, self.m = map(int, settings.pattern.split(":"))
        self.ratio, self.span = (self.n, self.m), self.m
        super().__init__(settings, context)

    def aim(self, phase: int, survey: Survey) -> dict[str, int]:
        """In the last phase, nothing stays beyond the N best of each run."""
        counts = super().aim(phase, survey)
        return counts if phase < len(self.sparsities) - 1 else dict.fromkeys(counts, 0)

    def grow_runs(self, phase: int, scores: list[Tensor]) -> None:
        if phase < len(self.sparsities) - 1:
            super().grow_runs(phase, scores)
        else:
            for mask, keep in zip(self.included.tensors, self._largest(scores), strict=True):
                mask.mul_(keep)

    def grow_to(self, sparsity: float, scores: list[Tensor]) -> None:
        pairs = zip(scores, self._largest(scores), strict=True)
        super().grow_to(sparsity, [layer.masked_fill(keep, math.inf) for layer, keep in pairs])

    def _largest(self, scores: list[Tensor]) -> list[Tensor]:
        """True at the N best of each run."""
        axes = [self.masks.table[key].input_axis for key in self.included.keys]
        return [
            largest_of_runs(layer.movedim(axis, 1), self.n, self.m).movedim(1, axis)
            for layer, axis in zip(self.included.without_masked(scores), axes, strict=True)
        ]
