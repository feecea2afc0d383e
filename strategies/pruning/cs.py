"""Continuous sparsification (Savarese, Silva and Maire, NeurIPS 2020)."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn import functional

from strategies.pruning.masks import included_weights
from strategies.pruning.reweighted import PenalisedTraining, Reweighted
from strategies.pruning.rival_settings import CSSettings

# A gate below exp(-30) of its start is shut. Smaller ones change no float32 sum, but they make
# subnormal weights, which slow a layer down several times on Intel processors.
SHUT_BELOW = -30.0


class Gated(Reweighted):
    beta: Tensor

    def __init__(self, model: nn.Module, keys: Iterable[str], s_initial: float) -> None:
        super().__init__(model, keys)
        self.logits = nn.ParameterList(torch.full_like(w, s_initial) for w in self.weights)
        self.scale = 1 + math.exp(-s_initial)  # so that training starts from the plain model
        self.shut_below = SHUT_BELOW - math.log(self.scale)
        self.register_buffer("beta", self.weights[0].new_ones(()))

    def gates(self) -> list[Tensor]:
        return [
            functional.threshold(self.beta * logits, self.shut_below, -math.inf).sigmoid()
            for logits in self.logits
        ]

    def effective_weights(self) -> list[Tensor]:
        return [self.scale * w * gate for w, gate in zip(self.weights, self.gates(), strict=True)]

    def finished_weights(self) -> list[Tensor]:
        return [w * (z > 0) for w, z in zip(self.effective_weights(), self.logits, strict=True)]


class CS(PenalisedTraining[CSSettings]):
    settings_class = CSSettings
    default_strength = 0.001
    module: Gated
    n_dense_passes = 3

    def build_module(self) -> nn.Module:
        keys = included_weights(self.model, self.settings.layers.exclude)
        return Gated(self.model, keys, self.settings.s_initial)

    def undecayed(self) -> Iterable[nn.Parameter]:
        return self.module.logits

    def penalty(self) -> Tensor:
        total = torch.stack([gate.sum() for gate in self.module.gates()]).sum()
        return (self.settings.penalty or 0.0) * total

    def after_step(self, step: int) -> None:
        progress = (step + 1) / (self.n_epochs * self.batches.steps_per_epoch)
        self.module.beta.fill_(self.settings.beta_final**progress)
