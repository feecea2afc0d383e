"""Discovering neural wirings (Wortsman, Farhadi and Rastegari, NeurIPS 2019)."""

from torch import nn

from strategies.pruning.masks import Masks
from strategies.pruning.options import SparsifyingSettings
from strategies.pruning.reweighted import Masked, ReweightedTraining
from strategies.settings import goal_sparsity_setting


class DNWSettings(SparsifyingSettings):
    goal_sparsity: float = goal_sparsity_setting()


class DNW(ReweightedTraining[DNWSettings]):
    """Every forward pass uses the largest weights only, and all weights learn."""

    settings_class = DNWSettings
    saved = ("masks",)
    n_dense_passes = 1

    def build_module(self) -> nn.Module:
        self.masks = Masks(self.model)
        self.masks.select(self.settings.goal_sparsity)
        return Masked(self.model, self.masks, straight_through=True)

    def after_step(self, step: int) -> None:
        self.masks.select(self.settings.goal_sparsity)
