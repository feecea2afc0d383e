"""Discovering neural wirings (Wortsman, Farhadi and Rastegari, NeurIPS 2019)."""

from torch import nn

from strategies.pruning.masks import aimed_masks
from strategies.pruning.options import AimedSettings
from strategies.pruning.reweighted import Masked, ReweightedTraining


class DNW(ReweightedTraining[AimedSettings]):
    """Every forward pass uses the largest weights only, and all weights learn."""

    settings_class = AimedSettings
    saved = ("masks",)
    n_dense_passes = 1

    def build_module(self) -> nn.Module:
        self.masks = aimed_masks(self.model, self.settings)
        self.masks.select(self.settings.goal_sparsity)
        return Masked(self.model, self.masks, straight_through=True)

    def after_step(self, step: int) -> None:
        self.masks.select(self.settings.goal_sparsity)
