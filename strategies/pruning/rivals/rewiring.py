"""The rivals that train a sparse model and move its weights to other places: SET and RigL."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from strategies.base import Values
from strategies.pruning.rivals.at_init import SparseTraining
from strategies.pruning.rivals.settings import RewiringSettings
from strategies.pruning.selection import largest
from utilities.schedules import half_cosine
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot

# RigL's paper grows a weight at 0. One that never got a gradient would then count as pruned.
GROWN_VALUE = 1e-7


class SET(SparseTraining[RewiringSettings]):
    """Sparse evolutionary training (Mocanu et al., Nature Communications 2018) drops each layer's
    smallest weights, and grows as many at random. It follows RigL's schedule, as in RigL's paper.
    """

    settings_class = RewiringSettings
    saved = ("masks", "counts")

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        return {"allocation": "erk"}

    def build_module(self) -> nn.Module:
        self.counts: list[int] = []  # of each layer's weights, so that no step has to read them
        n_steps, interval = (
            self.n_epochs * self.batches.steps_per_epoch,
            self.settings.rewiring_interval,
        )
        end = self.settings.rewiring_end * n_steps
        # The share of its weights that each layer drops, by the step after which it does so.
        self.shares = {
            n_done - 1: self.settings.rewiring_share * half_cosine(n_done / end)
            for n_done in range(interval, math.ceil(end), interval)
        }
        return super().build_module()

    def notices(self) -> list[str]:
        if self.shares:
            return []
        return ["This training is too short to move any weight. Lower --rewiring_interval."]

    def choose_masks(self) -> None:
        super().choose_masks()
        self.counts = self.masks.counts()

    def growth_scores(self, step: int) -> list[Tensor]:
        return self.random_scores(step + 1)

    def after_backward(self, step: int) -> None:
        if step in self.shares:
            self._growth = self.growth_scores(step)  # now, while the gradients are dense
        super().after_backward(step)

    def after_step(self, step: int) -> None:
        if step not in self.shares:
            return
        masks = self.masks
        layers = zip(
            masks.forms, masks.values(), masks.tensors, self._growth, self.counts, strict=True
        )
        for form, values, mask, growth, count in layers:
            if form.stored.grad is None:  # a frozen or unused layer could not train new weights
                continue
            was_kept = mask != 0
            n_staying = count - int(self.shares[step] * count)
            stays = largest(values.abs().masked_fill(~was_kept, -1), n_staying)
            # A weight that was just dropped may return at once, and then keeps its value.
            is_kept = largest(growth.masked_fill(stays, math.inf), count)
            form.assign(values.masked_fill(~was_kept, GROWN_VALUE).masked_fill_(~is_kept, 0))
            mask.copy_(is_kept)
        masks.zero_momentum(self.optimizer)  # so a weight that grows later starts without any
        self._growth = []


class RigL(SET):
    """RigL (Evci, Gale, Menick, Castro and Elsen, ICML 2020) grows where the gradient is largest.
    The paper leaves out the update of a step that rewires; here it is taken first.
    """

    def growth_scores(self, step: int) -> list[Tensor]:
        gradients = (torch.zeros_like(w) if w.grad is None else w.grad for w in self.masks.weights)
        # Under loss scaling, a gradient may have overflowed.
        return [gradient.abs().nan_to_num_() for gradient in gradients]

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        """A step that rewires needs the weights' gradient at the zeros too."""
        super().end_stage(index, snapshot)
        skipped = snapshot["baseline_inference_flops"] - snapshot["nonzero_inference_flops"]
        per_epoch = skipped * self.batches.images_per_epoch
        self.summary["mask_flops"] = len(self.shares) * per_epoch // self.batches.steps_per_epoch
