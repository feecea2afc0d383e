"""Training a model through weights that are computed from its own: masked, gated or thresholded."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.func import functional_call

from models.structure.layers import effective_weights, prunable
from models.structure.reparametrizations import Computed, estimate_spectral_norms
from strategies.dense import Dense
from strategies.pruning.masks import Masks
from strategies.pruning.options import SparsifyingSettings
from utilities.calls import Inputs, Relay
from utilities.copying import copy_of
from utilities.snapshots import Snapshot, prefixed

S = TypeVar("S", bound=SparsifyingSettings)


class Reweighted(Relay):
    """This module runs a model with other prunable weights, and leaves the model as it is."""

    def __init__(self, model: nn.Module, keys: Iterable[str]) -> None:
        super().__init__(model)
        self.keys = list(keys)
        table = prunable(model)
        self.entries = [table[key] for key in self.keys]
        self._computed = {k: f for k in self.keys if isinstance(f := table[k].form, Computed)}
        self._stored: list[Tensor] = [entry.form.stored for entry in self.entries]

    @property
    def weights(self) -> list[Tensor]:
        """List what the model's layers would multiply with on their own."""
        return [entry.form.value() for entry in self.entries] if self._computed else self._stored

    @abstractmethod
    def effective_weights(self) -> list[Tensor]: ...

    def finished_weights(self) -> list[Tensor]:
        return self.effective_weights()

    def forward(self, inputs: Inputs) -> Any:
        weights = dict(zip(self.keys, self.effective_weights(), strict=True))
        with ExitStack() as replacements:
            for key, form in self._computed.items():
                replacements.enter_context(form.replaced_by(weights.pop(key)))
            if isinstance(inputs, Tensor):
                return functional_call(self.model, weights, (inputs,))
            return functional_call(Relay(self.model), prefixed("model", weights), (inputs,))


class _StraightThroughMask(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, weight: Tensor, mask: Tensor) -> Tensor:
        return weight * mask

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Masked(Reweighted):
    """With `straight_through`, a masked weight still gets the gradient of its place."""

    def __init__(self, model: nn.Module, masks: Masks, straight_through: bool) -> None:
        super().__init__(model, masks.keys)
        self.masks = masks
        self.multiply = _StraightThroughMask.apply if straight_through else torch.mul

    def effective_weights(self) -> list[Tensor]:
        pairs = zip(self.weights, self.masks.tensors, strict=True)
        return [self.multiply(weight, mask) for weight, mask in pairs]


class ReweightedTraining(Dense[S]):
    """This strategy trains a `Reweighted` module, whose effective weights are the result."""

    module: Reweighted
    n_dense_passes = 0

    def begin_stage(self, index: int) -> Snapshot:
        estimate_spectral_norms(self.model)  # the first step reads them before any layer has run
        return super().begin_stage(index)

    @torch.no_grad()
    def current_model(self) -> nn.Module:
        return self._with_weights(copy_of(self.model), self.module.effective_weights())

    @torch.no_grad()
    def finish(self) -> None:
        self._with_weights(self.model, self.module.finished_weights())
        if self.settings.layers.exclude:  # what a goal refers to
            kept = torch.cat([mask.flatten() for mask in self.final_masks().values()])
            self.summary["included_sparsity"] = 1 - int(kept.sum()) / len(kept)
        super().finish()

    def final_masks(self) -> dict[str, Tensor]:
        weights = effective_weights(self.model)
        return {key: weights[key] != 0 for key in self.module.keys}

    def _with_weights(self, model: nn.Module, values: Sequence[Tensor]) -> nn.Module:
        table = prunable(model)
        for key, value in zip(self.module.keys, values, strict=True):
            # Adding turns -0.0 into 0.0, so that equal models have equal hashes.
            table[key].form.assign(value + 0.0)
        return model
