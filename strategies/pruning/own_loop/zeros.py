"""Choosing zeros in a live model, and holding them there and in its running averages."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial, wraps
from weakref import WeakKeyDictionary, WeakSet, finalize

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.swa_utils import AveragedModel
from torch.utils.hooks import RemovableHandle

from models.structure.cost import l2_norm
from models.structure.layers import layer_name, prunable, tied_to_embeddings, unprunable_tensors
from strategies.pruning.masks import (
    STILL_TO_LEARN,
    Masks,
    included_weights,
    rescaling_notices,
    unfit_weights,
    unmasked_norm,
)
from strategies.pruning.own_loop.settings import PrunerSettings
from utilities.errors import Diverged, InputError
from utilities.names import listing

NEGLIGIBLE = 1e-3  # of the weights' norm, as what a moving average remembers of pruned weights


class HeldZeros:
    """Between pruning events, only one bool for each weight is kept. `Masks` are made anew for
    each event, so they fit whatever device and type the model has by then.
    """

    def __init__(self, model: nn.Module, settings: PrunerSettings) -> None:
        _check_is_whole(model)
        self.model, self.settings, table = model, settings, prunable(model)
        if not table:
            raise InputError(
                f"{type(model).__name__} has no convolution, linear or recurrent weight to prune."
            )
        included = included_weights(model, settings.exclude)
        spared = unfit_weights(table, settings.pattern) | tied_to_embeddings(model)
        self.table = {key: table[key] for key in included if key not in spared}
        self.left_alone = {tensor.name: tensor.reason for tensor in unprunable_tensors(model)}
        self.left_alone |= {table[key].name: spared[key] for key in included if key in spared}
        if not self.table:
            raise InputError(f"No weight of this model is left to prune: {self._reasons()}.")
        self.weights = {key: included[key] for key in self.table}
        self.blank: list[str] = []  # the keys that `spare` has taken out
        # The `version` when the first gradient of a step arrived. The pruner clears it.
        self.version_at_gradient: int | None = None
        self._is_pruned: dict[str, Tensor] = {}
        self.adopt()
        self._masks().check_floor(settings.goal_sparsity)

    @property
    def n_weights(self) -> int:
        return sum(weight.numel() for weight in self.weights.values())

    @property
    def version(self) -> int:
        """This number grows whenever a weight is written to."""
        return sum(weight._version for weight in self.weights.values())

    def spare(self, blank: Sequence[str]) -> bool:
        """Leave out these all-zero weights, which any ranking would remove whole. Return whether
        there was one.
        """
        keys = [key for key in blank if key in self.table]
        if len(keys) in (0, len(self.table)):
            return False
        for key in keys:
            self.left_alone[self.table.pop(key).name] = STILL_TO_LEARN
            del self.weights[key]
        self.blank += keys
        self.load_state_dict(self.state_dict())
        return True

    def check_held(self) -> None:
        """Raise InputError if the model's weights are not those that the masks were chosen for."""
        stray = unmasked_norm(self.model, self.state_dict())
        if stray > NEGLIGIBLE * l2_norm(weight.form.value() for weight in self.table.values()):
            raise InputError(
                f"The pruner has removed {self.sparsity:.2%} of the weights, but the model now has "
                "values in their places. Was an earlier checkpoint or an average loaded? The last "
                "masks would damage it, so it is left as it is. Call finish() before you load "
                "other weights, and choose among checkpoints from after the last pruning. To "
                "apply the masks all the same, call step() first."
            )

    def notices(self) -> list[str]:
        left = [f"These are not pruned: {self._reasons()}."] if self.left_alone else []
        return left + rescaling_notices(self.model, self.settings.exclude)

    def _reasons(self) -> str:
        return listing([f"{name} ({reason})" for name, reason in self.left_alone.items()])

    def adopt(self) -> None:
        """Take the model's zeros as pruned. A weight that is all zeros is an initial value, as in
        a LoRA adapter, and must be free to learn.
        """
        with torch.no_grad():
            nonzero = {key: weight.form.value() != 0 for key, weight in self.table.items()}
        self.load_state_dict({key: kept | ~kept.any() for key, kept in nonzero.items()})

    def prune(self, sparsity: float, is_last: bool, optimizers: Sequence[Optimizer]) -> float:
        """Prune to `sparsity`, and return the norm of what was removed."""
        masks = self._masks()
        if not all(values.isfinite().all() for values in masks.values()):
            raise Diverged("The weights are not finite, so they cannot be ranked. Lower the rate.")
        # NumPy, which ranks on a CPU, has no bfloat16.
        scores = [m.to(torch.promote_types(m.dtype, torch.float32)) for m in masks.magnitudes()]
        masks.grow(sparsity, scores, is_last)
        norm_drop = masks.masked_norm()
        self.load_state_dict(masks.state_dict())
        self.zero_weights()
        for optimizer in optimizers:
            masks.zero_momentum(optimizer)
        return norm_drop

    def _masks(self) -> Masks:
        settings = self.settings
        masks = Masks(self.model, settings).part(self.weights, settings, settings.pattern)
        masks.load_state_dict(self.state_dict())
        return masks

    def emptied_layers(self) -> list[str]:
        return [layer_name(w.name) for key, w in self.table.items() if self._pruned(key).all()]

    def zero_weights(self) -> None:
        """Masked gradients are not enough: an optimizer may mix the entries of a weight, as Muon
        does, and Adam in float16 makes NaN of a zero gradient.
        """
        for key in self._sparse_keys:
            self.table[key].form.zero(self._pruned(key))

    def zero_gradients(self) -> None:
        for key, weight in self.weights.items():
            self._zero_gradient(key, weight)

    def hook_gradients(self) -> list[RemovableHandle]:
        """Mask each gradient as it arrives, so that clipping sees only the weights that remain."""
        return [
            weight.register_post_accumulate_grad_hook(partial(self._on_gradient, key))
            for key, weight in self.weights.items()
            if weight.requires_grad
        ]

    def _on_gradient(self, key: str, weight: Tensor) -> None:
        if self.version_at_gradient is None:
            self.version_at_gradient = self.version
        self._zero_gradient(key, weight)

    def _zero_gradient(self, key: str, weight: Tensor) -> None:
        if key in self._sparse_keys and weight.grad is not None:
            weight.grad.masked_fill_(self._pruned(key), 0)

    def _pruned(self, key: str) -> Tensor:
        """Return True at the pruned weights, on the device where the weight is now."""
        self._is_pruned[key] = self._is_pruned[key].to(self.weights[key].device)
        return self._is_pruned[key]

    def state_dict(self) -> dict[str, Tensor]:
        """Return True at the weights that remain."""
        return {key: ~self._pruned(key) for key in self.weights}

    def load_state_dict(self, kept: Mapping[str, Tensor]) -> None:
        shapes = {(key, weight.shape) for key, weight in self.weights.items()}
        if misfits := shapes ^ {(key, mask.shape) for key, mask in kept.items()}:
            names = listing(sorted({key for key, _ in misfits}))
            raise InputError(f"The saved masks are those of another model. They differ at {names}.")
        # A CUDA graph goes on reading the tensors that it was captured with.
        self._is_pruned = {
            key: self._is_pruned[key].copy_(mask == 0) if key in self._is_pruned else mask == 0
            for key, mask in kept.items()
        }
        counts = {key: int(pruned.count_nonzero()) for key, pruned in self._is_pruned.items()}
        self._sparse_keys = {key for key, count in counts.items() if count}
        self.sparsity = sum(counts.values()) / self.n_weights


def _check_is_whole(model: nn.Module) -> None:
    if any(nn.parameter.is_lazy(p) or p.is_meta for p in model.parameters()):
        raise InputError(
            "Some parameters have no values yet. Load the weights, or run a batch through a "
            "model with lazy layers, before you make the pruner."
        )
    # By their attributes, since importing DTensor and FSDP takes most of a second.
    if any(hasattr(p, "device_mesh") or hasattr(p, "_fsdp_flattened") for p in model.parameters()):
        raise InputError(
            "The model is sharded over processes, but pruning ranks whole weights. Use "
            "DistributedDataParallel."
        )


class Averages:
    """A running average would remember the pruned weights, so this gives it the model's zeros."""

    def __init__(self, zeros: HeldZeros, given: Iterable[nn.Module]) -> None:
        self.zeros = zeros
        # Each average has its parameters' places by the key of the weight that they follow.
        self.places = WeakKeyDictionary[nn.Module, dict[str, int]]()
        shapes = [parameter.shape for parameter in zeros.model.parameters()]
        for average in given:
            is_module = isinstance(average, nn.Module)
            if not is_module or [parameter.shape for parameter in average.parameters()] != shapes:
                raise InputError("Each of averages must be a module with the model's parameters.")
            self.places[average] = self._places_in(zeros.model)
        AveragedModel.update_parameters = _reporting_update  # type: ignore[method-assign]
        _watching.add(self)
        finalize(self, _restore_update)

    def add(self, average: nn.Module, source: nn.Module) -> None:
        """Follow an average of `source`, which is the model, a part of it or a module around it."""
        if average not in self.places and (places := self._places_in(source)):
            self.places[average] = places
            self.zero()

    def zero(self) -> None:
        kept = self.zeros.state_dict() if self.places else {}
        for average, places in self.places.items():
            forms = {id(w.form.stored): w.form for w in prunable(average).values()}
            parameters = list(average.parameters())
            for key in places.keys() & kept.keys():
                twin = parameters[places[key]]
                forms[id(twin)].zero(~kept[key].to(twin.device))

    def finish(self) -> None:
        self.zero()
        _watching.discard(self)
        _restore_update()

    def _places_in(self, source: nn.Module) -> dict[str, int]:
        keys = {id(weight): key for key, weight in self.zeros.weights.items()}
        return {keys[id(p)]: n for n, p in enumerate(source.parameters()) if id(p) in keys}


_watching = WeakSet[Averages]()
_UPDATE = AveragedModel.update_parameters


def _restore_update() -> None:
    if not list(_watching):  # Its length may still count an object that is being freed.
        AveragedModel.update_parameters = _UPDATE  # type: ignore[method-assign]


@wraps(_UPDATE)
def _reporting_update(self: AveragedModel, model: nn.Module) -> None:
    """An AveragedModel has no hook, and only its update shows which model it follows."""
    _UPDATE(self, model)
    for averages in list(_watching):
        averages.add(self, model)
