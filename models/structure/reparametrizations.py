"""How a layer keeps a weight: as a parameter, or computed from other tensors in each pass.

The effective weight is the one that the layer multiplies with. Weight and spectral normalisation
scale one stored parameter, so that parameter's zeros are the effective weight's zeros.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parametrize, prune
from torch.nn.utils.parametrizations import _SpectralNorm, _WeightNorm
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import (
    SpectralNorm,
    SpectralNormLoadStateDictPreHook,
    SpectralNormStateDictHook,
)
from torch.nn.utils.weight_norm import WeightNorm

from utilities.copying import copy_of
from utilities.modes import restoring_modes

N_POWER_ITERATIONS = 50


class Form:
    """A weight that is a plain parameter. The subclasses compute theirs."""

    least_nonzero: ClassVar[int] = 0  # with fewer, the layer cannot compute its weight
    obstacle: str | None = None  # why the weight cannot be given zeros or other values

    def __init__(self, layer: nn.Module, attribute: str) -> None:
        self.layer, self.attribute = layer, attribute
        self.holder, self.stored_name = layer, attribute

    @property
    def stored(self) -> nn.Parameter:
        """The parameter that holds the zeros."""
        return getattr(self.holder, self.stored_name)

    def parameters(self) -> list[nn.Parameter]:
        """Return all that the weight is computed from."""
        return [self.stored]

    def value(self) -> Tensor:
        """Return the effective weight in evaluation mode, and change nothing."""
        return self.stored

    def assign(self, value: Tensor) -> None:
        """Make `value` the effective weight."""
        self.stored.detach().copy_(value)

    def zero(self, where: Tensor) -> None:
        """Set part of the effective weight to 0, and leave the rest of it as it is."""
        self.stored.detach().masked_fill_(where, 0)


class Computed(Form):
    """A weight from `torch.nn.utils.parametrize`, or from a hook that sets it before each pass."""

    def __init__(self, layer: nn.Module, attribute: str, rule: Any) -> None:
        """`rule` is the hook, or the first parametrization."""
        super().__init__(layer, attribute)
        self.rule, self.is_hook = rule, not parametrize.is_parametrized(layer, attribute)
        if not self.is_hook:
            self.holder = layer.get_submodule(f"parametrizations.{attribute}")

    def replaced_by(self, value: Tensor) -> AbstractContextManager[Any]:
        """Inside the block, the layer multiplies with `value`."""
        if self.is_hook:
            return self.layer.register_forward_pre_hook(
                lambda layer, _: setattr(layer, self.attribute, value)
            )
        return self.holder.register_forward_hook(lambda *_: value)

    def reshape(self, value: Tensor) -> None:
        """Assign a value of another shape, which takes new parameters."""
        self._renew(self.stored_name, value)
        self._reshape_others(value)
        self.assign(value)
        if self.is_hook:
            setattr(self.layer, self.attribute, value)

    def _reshape_others(self, value: Tensor) -> None:
        raise NotImplementedError

    def _renew(self, name: str, like: Tensor) -> None:
        trains = getattr(self.holder, name).requires_grad
        setattr(self.holder, name, nn.Parameter(torch.empty_like(like), trains))


class WeightNormed(Computed):
    """A length times a direction, for each row. A direction of zeros would give NaN, so an empty
    row is stored as a length of 0 and a direction with a single 1.
    """

    def __init__(self, layer: nn.Module, attribute: str, rule: Any) -> None:
        super().__init__(layer, attribute, rule)
        names = (f"{attribute}_g", f"{attribute}_v") if self.is_hook else ("original0", "original1")
        self.lengths_name, self.stored_name = names

    @property
    def lengths(self) -> nn.Parameter:
        return getattr(self.holder, self.lengths_name)

    def parameters(self) -> list[nn.Parameter]:
        return [self.lengths, self.stored]

    def value(self) -> Tensor:
        return self.stored * (self.lengths / self.row_norms(self.stored))

    def row_norms(self, tensor: Tensor) -> Tensor:
        return torch.norm_except_dim(tensor, 2, self.rule.dim)

    @torch.no_grad()
    def assign(self, value: Tensor) -> None:
        self.stored.copy_(value)
        self.lengths.copy_(self.row_norms(self.stored))
        self._point_rows(self.lengths == 0)

    @torch.no_grad()
    def zero(self, where: Tensor) -> None:
        before = self.row_norms(self.stored)
        after = self.row_norms(self.stored.masked_fill_(where, 0))
        self.lengths.mul_(after / before).add_(0.0)  # adding turns -0.0 into 0.0
        self._point_rows(after == 0)

    def kept_rows(self, mask: Tensor) -> Tensor:
        """Return the mask of the lengths that goes with a mask of the weight."""
        return self.row_norms(mask.float()) > 0

    def hold_empty_rows(self, mask: Tensor) -> None:
        """Call this before an update, so that a row that is masked whole gets no length, and weight
        decay does not wear its direction down to 0.
        """
        is_masked = ~self.kept_rows(mask)
        if self.lengths.grad is not None:
            self.lengths.grad.masked_fill_(is_masked, 0)
        self._point_rows(is_masked & (self.lengths == 0))

    def _point_rows(self, is_empty: Tensor) -> None:
        """Give the empty rows their direction. `is_empty` has the shape of the lengths."""
        firsts = self.stored.detach()[tuple(map(slice, is_empty.shape or [1] * self.stored.dim()))]
        firsts.masked_fill_(is_empty, 1)

    def _reshape_others(self, value: Tensor) -> None:
        self._renew(self.lengths_name, self.row_norms(value))


class SpectralNormed(Computed):
    """A matrix W divided by u'Wv, its largest singular value as the buffers u and v estimate it.

    New values go with a u whose length keeps that divisor. So evaluation sees exactly those values,
    until the layer normalises u, and with it the weight, in its next training pass.
    """

    least_nonzero = 1

    def __init__(self, layer: nn.Module, attribute: str, rule: Any) -> None:
        super().__init__(layer, attribute, rule)
        self.stored_name = f"{attribute}_orig" if self.is_hook else "original"
        self.vector_holder: Any
        self.vector_holder, prefix = (layer, attribute) if self.is_hook else (rule, "")
        self.vector_names = f"{prefix}_u", f"{prefix}_v"

    def value(self) -> Tensor:
        return self.stored / self._divisor()

    @torch.no_grad()
    def assign(self, value: Tensor) -> None:
        self._store(value, 1.0)

    @torch.no_grad()
    def zero(self, where: Tensor) -> None:
        if self.stored[where].any():
            self._store(self.stored.masked_fill(where, 0), float(self._divisor()))

    @torch.no_grad()
    def estimate(self) -> None:
        """Find u and v for the stored matrix, whatever they were."""
        matrix, (u, v) = self._matrix(self.stored), self._vectors()
        v.copy_(torch.randn(len(v), generator=torch.Generator().manual_seed(0)))
        for _ in range(N_POWER_ITERATIONS):
            u.copy_(functional.normalize(matrix @ v, dim=0))
            v.copy_(functional.normalize(u @ matrix, dim=0))

    def _store(self, matrix: Tensor, divisor: float) -> None:
        if not matrix.any():  # 0 / 0 otherwise, so the largest weight stays
            effective = self.value() * divisor
            matrix = effective * (effective.abs() == effective.abs().max())
        self.stored.copy_(matrix)
        self.estimate()
        self._vectors()[0].mul_(divisor / self._divisor())

    def _divisor(self) -> Tensor:
        # Clones, since a training pass overwrites the vectors before the backward pass needs them.
        u, v = (vector.clone() for vector in self._vectors())
        return torch.dot(u, torch.mv(self._matrix(self.stored), v))

    def _matrix(self, weight: Tensor) -> Tensor:
        return weight.movedim(self.rule.dim, 0).reshape(weight.shape[self.rule.dim], -1)

    def _vectors(self) -> list[Tensor]:
        return [getattr(self.vector_holder, name) for name in self.vector_names]

    def _reshape_others(self, value: Tensor) -> None:
        for name, size in zip(self.vector_names, self._matrix(value).shape, strict=True):
            setattr(self.vector_holder, name, value.new_empty(size))


class Opaque(Computed):
    """A weight under any other rule, which may fill in zeros, as `orthogonal` does."""

    def __init__(self, layer: nn.Module, attribute: str, rule: Any) -> None:
        super().__init__(layer, attribute, rule)
        if self.is_hook:
            self.stored_name = f"{attribute}_orig"
            self.obstacle = "under a mask of torch.nn.utils.prune"
        else:
            self.stored_name = max(
                self.holder._parameters, key=lambda n: getattr(self.holder, n).numel(), default=""
            )
            rules = " and ".join(type(r).__name__.lstrip("_") for r in self.holder.children())
            self.obstacle = f"the parametrization {rules} is not known to keep zeros"

    def parameters(self) -> list[nn.Parameter]:
        return [self.stored] if self.is_hook else list(self.holder.parameters())

    def value(self) -> Tensor:
        if self.is_hook:
            return self.rule.apply_mask(self.layer)
        with restoring_modes(self.holder):
            return self.holder.eval()()


def computed_forms(layer: nn.Module) -> dict[str, Computed]:
    """Return the tensors that this module itself computes, by attribute."""
    forms: dict[str, Computed] = {}
    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, WeightNorm):
            forms[hook.name] = WeightNormed(layer, hook.name, hook)
        elif isinstance(hook, SpectralNorm):
            forms[hook.name] = SpectralNormed(layer, hook.name, hook)
        elif isinstance(hook, BasePruningMethod):
            forms[hook._tensor_name] = Opaque(layer, hook._tensor_name, hook)
    if "parametrizations" in layer._modules and parametrize.is_parametrized(layer):
        for attribute, rules in layer.get_submodule("parametrizations").named_children():
            first, *others = rules.children()
            kind: type[Computed] = Opaque
            if isinstance(first, _WeightNorm) and not others:
                kind = WeightNormed
            elif isinstance(first, _SpectralNorm) and not others and hasattr(first, "_u"):
                kind = SpectralNormed
            forms[attribute] = kind(layer, attribute, first)
    return forms


def all_computed_forms(model: nn.Module) -> Iterator[Computed]:
    for layer in model.modules():
        yield from computed_forms(layer).values()


def form_of(layer: nn.Module, attribute: str = "weight") -> Form:
    return computed_forms(layer).get(attribute) or Form(layer, attribute)


def estimate_spectral_norms(model: nn.Module) -> None:
    """Renew singular vectors that are still random, or are the average of several models'."""
    for form in all_computed_forms(model):
        if isinstance(form, SpectralNormed):
            form.estimate()


def fold_foreign_masks(model: nn.Module) -> None:
    """Turn the masks of `torch.nn.utils.prune` into zeros of plain weights."""
    for form in list(all_computed_forms(model)):
        if isinstance(form.rule, BasePruningMethod):
            prune.remove(form.layer, form.attribute)


def plain_view(model: nn.Module) -> nn.Module:
    """Return the model itself if its tensors are plain, or else a `plain_copy`. Only read it."""
    return plain_copy(model) if any(all_computed_forms(model)) else model


def plain_copy(model: nn.Module) -> nn.Module:
    """Copy a model, with an ordinary parameter of the same value for each computed tensor."""
    model = copy_of(model)
    for layer in list(model.modules()):
        if forms := computed_forms(layer):
            _make_plain(layer, forms)
    return model


@torch.no_grad()
def _make_plain(layer: nn.Module, forms: dict[str, Computed]) -> None:
    """`remove_parametrizations` would edit the class that a copy shares with its original, and
    `remove_spectral_norm` leaves a hook that fails `load_state_dict`.
    """
    plain = {
        attribute: nn.Parameter(form.value() + 0.0, any(p.requires_grad for p in form.parameters()))
        for attribute, form in forms.items()
    }
    if parametrize.is_parametrized(layer):
        layer.__class__ = parametrize.type_before_parametrizations(layer)
        del layer.parametrizations
    for attribute in (attribute for attribute, form in forms.items() if form.is_hook):
        for suffix in ("", "_g", "_v", "_u", "_orig", "_mask"):
            if hasattr(layer, attribute + suffix):
                delattr(layer, attribute + suffix)
    norms = (WeightNorm, SpectralNorm, SpectralNormStateDictHook, SpectralNormLoadStateDictPreHook)
    for hooks in (
        layer._forward_pre_hooks,
        layer._state_dict_hooks,
        layer._load_state_dict_pre_hooks,
    ):
        for number, hook in list(hooks.items()):
            if isinstance(getattr(hook, "hook", hook), (*norms, BasePruningMethod)):
                del hooks[number]
    for attribute, parameter in plain.items():
        setattr(layer, attribute, parameter)
