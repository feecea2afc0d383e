"""Pruning at initialisation, and the training of a model that is sparse from its first step."""

from typing import ClassVar, TypeVar

import torch
from torch import Tensor, nn

from models.structure.reparametrizations import estimate_spectral_norms
from strategies.dense import Dense
from strategies.pruning.criteria import Scorer, grasp, snip
from strategies.pruning.masks import aimed_masks
from strategies.pruning.options import AimedSettings
from strategies.pruning.rivals.settings import AtInitSettings
from strategies.registry import SCORERS
from utilities import distributed
from utilities.seeding import generator_for
from utilities.snapshots import Snapshot

S = TypeVar("S", bound=AimedSettings)

# The dense passes for each scored sample, where they are not the three of one gradient. GraSP takes
# two gradients and differentiates the second, which costs twice as much again.
SCORING_PASSES = {"grasp": 12, "synflow": 4}


class SparseTraining(Dense[S]):
    """Masked weights are 0 and get no gradient, so the model stays a plain module."""

    saved: ClassVar[tuple[str, ...]] = ("masks",)
    n_dense_passes = 0

    def build_module(self) -> nn.Module:
        self.masks = aimed_masks(self.model, self.settings)
        return self.model

    def random_scores(self, step: int) -> list[Tensor]:
        """Every process draws the same scores, on any device."""
        generator = generator_for(self.settings.seed, "mask", step)
        return [torch.rand(w.shape, generator=generator).to(w.device) for w in self.masks.weights]

    def choose_masks(self) -> None:
        self.masks.select(self.settings.goal_sparsity, self.random_scores(0))

    def begin_stage(self, index: int) -> Snapshot:
        estimate_spectral_norms(self.model)  # no layer has run yet
        self.choose_masks()
        self.masks.zero_weights()
        return super().begin_stage(index)

    def after_backward(self, step: int) -> None:
        self.masks.zero_gradients()

    def final_masks(self) -> dict[str, Tensor]:
        return self.masks.state_dict()


class PruneAtInit(SparseTraining[AtInitSettings]):
    """The untrained model is scored once, and trains under that mask."""

    settings_class = AtInitSettings

    def build_module(self) -> nn.Module:
        module, name = super().build_module(), self.settings.criterion
        self.scorer = None
        if name not in ("random", "magnitude"):
            # A user's function of the same name comes first.
            function = None if name in SCORERS else {"snip": snip, "grasp": grasp}[name]
            self.scorer = Scorer(self.settings, self.context, function)
            self.scorer.try_out(self.masks)
        return module

    def choose_masks(self) -> None:
        masks, goal = self.masks, self.settings.goal_sparsity
        if scorer := self.scorer:
            # One process decides, since the user's criterion need not repeat bit for bit.
            masks.load_state_dict(distributed.on_main(lambda: scorer.grow(masks, goal, 0, True)))
        elif self.settings.criterion == "magnitude":
            masks.select(goal)
        else:
            super().choose_masks()

    def begin_stage(self, index: int) -> Snapshot:
        snapshot = super().begin_stage(index)
        n_samples = self.scorer.n_scored if self.scorer else 0
        n_passes = n_samples * SCORING_PASSES.get(self.settings.criterion, 3)
        self.summary["mask_flops"] = n_passes * snapshot["baseline_inference_flops"]
        return snapshot
