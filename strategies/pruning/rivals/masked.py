"""The rivals that train through a mask: GMP, DPF and DNW."""

from typing import Any, TypeVar

from torch import nn

from strategies.base import Values
from strategies.pruning.masks import aimed_masks
from strategies.pruning.options import AimedSettings
from strategies.pruning.reweighted import Masked, ReweightedTraining
from strategies.pruning.rivals.settings import GMPSettings, GradualSettings
from strategies.pruning.selection import cubic_sparsity
from utilities.settings.presets import Preset

S = TypeVar("S", bound=GradualSettings)

STEPS_PER_MASK = 16  # of DPF


class GradualTraining(ReweightedTraining[S]):
    """The sparsity follows the cubic schedule, in events at the ends of epochs."""

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        return {"pruning_interval": max(1, n_epochs // 20)}

    def sparsity_after(self, n_epochs_done: int) -> float | None:
        """Return the sparsity to prune to now, or None if this epoch ends without an event."""
        event, rest = divmod(n_epochs_done, self.settings.pruning_interval or 1)
        if rest or event > self.settings.n_events:
            return None
        return cubic_sparsity(self.settings.goal_sparsity, event / self.settings.n_events)


class GMP(GradualTraining[GMPSettings]):
    """Gradual magnitude pruning (Zhu and Gupta, "To prune, or not to prune", 2017) masks more of
    the smallest weights at each event. A masked weight stops learning.
    """

    settings_class = GMPSettings
    saved = ("masks",)

    def build_module(self) -> nn.Module:
        self.masks = aimed_masks(self.model, self.settings)
        return Masked(self.model, self.masks, straight_through=False)

    def after_epoch(self, n_done: int) -> None:
        if (sparsity := self.sparsity_after(n_done)) is not None:
            prune = self.masks.select if self.settings.allow_recovering else self.masks.grow
            prune(sparsity)
            self.masks.zero_momentum(self.optimizer)


class DPF(GradualTraining[GradualSettings]):
    """Dynamic pruning with feedback (Lin, Stich, Barba, Dmitriev and Jaggi, ICLR 2020) lets masked
    weights learn too, and chooses the mask anew every few steps.
    """

    settings_class = GradualSettings
    saved = ("masks", "sparsity")
    n_dense_passes = 1

    def build_module(self) -> nn.Module:
        self.masks, self.sparsity = aimed_masks(self.model, self.settings), 0.0
        return Masked(self.model, self.masks, straight_through=True)

    def after_step(self, step: int) -> None:
        if (step + 1) % STEPS_PER_MASK == 0:
            self.masks.select(self.sparsity)

    def after_epoch(self, n_done: int) -> None:
        if (sparsity := self.sparsity_after(n_done)) is not None:
            self.sparsity = sparsity
            self.masks.select(sparsity)


class DNW(ReweightedTraining[AimedSettings]):
    """Discovering neural wirings (Wortsman, Farhadi and Rastegari, NeurIPS 2019) uses only the
    largest weights in each forward pass, and lets all weights learn.
    """

    settings_class = AimedSettings
    saved = ("masks",)
    n_dense_passes = 1

    def build_module(self) -> nn.Module:
        self.masks = aimed_masks(self.model, self.settings)
        self.masks.select(self.settings.goal_sparsity)
        return Masked(self.model, self.masks, straight_through=True)

    def after_step(self, step: int) -> None:
        self.masks.select(self.settings.goal_sparsity)
