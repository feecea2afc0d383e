"""The one table of the layers that hold weights, and choosing parameters by role, name or depth."""

import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from models.structure.reparametrizations import Computed, Form, form_of
from utilities.errors import InputError
from utilities.names import suggestion

# The layers whose one `weight` multiplies their one input.
PRUNABLE_LAYERS = (_ConvNd, nn.Linear)
# nn.MultiheadAttention holds these itself; only its output projection is a Linear.
PROJECTIONS = ("in_proj_weight", "q_proj_weight", "k_proj_weight", "v_proj_weight")
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
NORMALISATION_LAYERS = (_NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
# A model from elsewhere may declare its last layer anywhere, so this attribute of it has the name.
LAST_LAYER_ATTRIBUTE = "prunelab_last_layer"
# The names of the biases in convolutions and in linear, attention and recurrent layers.
BIAS_NAMES = re.compile(r"bias|in_proj_bias|bias_[ih]h.*")
# A tensor is large if it holds at least this share of a model's parameters.
LARGE_SHARE = 0.01


def is_transposed_linear(layer: nn.Module) -> bool:
    """Recognise Hugging Face's Conv1D, or a copy of it: a linear layer stored inputs x outputs."""
    return any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__) and hasattr(layer, "nf")


def holds_experts(layer: nn.Module) -> bool:
    """Whether this module keeps the matrices of a mixture of experts in stacks."""
    return bool(_expert_stacks(layer))


def _expert_stacks(layer: nn.Module) -> list[str]:
    if not type(layer).__name__.endswith("Experts"):
        return []
    own = layer.named_parameters(recurse=False)
    return [name for name, stack in own if stack.dim() == 3 and min(stack.shape[1:]) > 1]


def weight_axes(layer: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the input axis and the output axis for each weight that the module itself holds."""
    if isinstance(layer, _ConvNd):
        return {"weight": (0, 1) if layer.transposed else (1, 0)}
    if isinstance(layer, nn.Linear):
        return {"weight": (1, 0)}
    if isinstance(layer, nn.Bilinear):  # outputs x first inputs x second inputs
        return {"weight": (2, 0)}
    if isinstance(layer, nn.MultiheadAttention):
        return dict.fromkeys(
            PROJECTIONS[:1] if layer._qkv_same_embed_dim else PROJECTIONS[1:], (1, 0)
        )
    if isinstance(layer, nn.RNNBase):
        return {name: (1, 0) for name in layer._flat_weights_names if name.startswith("weight")}
    if isinstance(layer, nn.RNNCellBase):
        return dict.fromkeys(("weight_ih", "weight_hh"), (1, 0))
    if stacks := _expert_stacks(layer):  # experts x outputs x inputs, unless they are transposed
        is_transposed = getattr(layer, "is_transposed", type(layer).__name__.startswith("Llama4"))
        return dict.fromkeys(stacks, (1, 2) if is_transposed else (2, 1))
    return {"weight": (0, 1)} if is_transposed_linear(layer) else {}


@dataclass(frozen=True)
class LayerWeight:
    name: str  # the `state_dict` key that it has in a `plain_copy` of the model
    key: str  # the `state_dict` key of `form.stored`; for a plain weight, the name
    layer: nn.Module
    form: Form  # reads and writes the effective weight
    input_axis: int
    output_axis: int

    @property
    def n_inputs(self) -> int:
        """How many consecutive places on the input axis feed one output."""
        size = self.form.stored.shape[self.input_axis]
        is_split = isinstance(self.layer, _ConvNd) and self.layer.transposed
        return size // getattr(self.layer, "groups", 1) if is_split else size

    @property
    def is_plain(self) -> bool:
        return not isinstance(self.form, Computed)


def layer_weights(model: nn.Module) -> dict[str, LayerWeight]:
    """List the weights of all layers, prunable or not, by key and in the order of the parameters.

    A tied weight appears once, under its first key.
    """
    keys = {id(parameter): key for key, parameter in model.named_parameters()}
    found: dict[str, LayerWeight] = {}
    for path, layer in model.named_modules():
        for attribute, axes in weight_axes(layer).items():
            form = form_of(layer, attribute)
            if key := keys.get(id(getattr(form.holder, form.stored_name, None))):
                name = f"{path}.{attribute}".lstrip(".") if isinstance(form, Computed) else key
                found.setdefault(key, LayerWeight(name, key, layer, form, *axes))
    return {key: found[key] for key in keys.values() if key in found}


def prunable(model: nn.Module) -> dict[str, LayerWeight]:
    """Return the `layer_weights` that can hold zeros."""
    return {key: w for key, w in layer_weights(model).items() if not w.form.obstacle}


def prunable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that hold the prunable weights' zeros, by their `state_dict` key."""
    return {key: weight.form.stored for key, weight in prunable(model).items()}


@torch.no_grad()
def effective_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return what the layers multiply with, under the keys of `prunable_weights`."""
    return {key: weight.form.value().detach() for key, weight in prunable(model).items()}


def tied_to_embeddings(model: nn.Module) -> dict[str, str]:
    """Find the prunable weights that are also an embedding's table, as a head often is.

    Each key of `prunable_weights` comes with the reason to leave that weight alone.
    """
    tables = {
        id(parameter): path
        for path, layer in model.named_modules()
        if isinstance(layer, EMBEDDINGS)
        for parameter in layer.parameters()
    }
    return {
        key: f"tied to the embedding {tables[id(weight)]}"
        for key, weight in prunable_weights(model).items()
        if id(weight) in tables
    }


def layer_name(key: str) -> str:
    return key.removesuffix(".weight")


@dataclass(frozen=True)
class LeftAlone:
    name: str
    n_values: int
    reason: str


def is_large(n_values: int, model: nn.Module) -> bool:
    return n_values >= LARGE_SHARE * sum(parameter.numel() for parameter in model.parameters())


def unprunable_tensors(model: nn.Module) -> list[LeftAlone]:
    """List the large parameters that no mask covers, apart from biases and other vectors."""
    weights = layer_weights(model)
    in_layers = {id(p) for weight in weights.values() for p in weight.form.parameters()}
    found = []
    for key, parameter in model.named_parameters():
        if weight := weights.get(key):
            name, reason = weight.name, weight.form.obstacle
        elif id(parameter) in in_layers or parameter.squeeze().dim() < 2:
            continue
        else:
            name, reason = key, _why_no_weight(model, key)
        if reason and is_large(parameter.numel(), model):
            found.append(LeftAlone(name, parameter.numel(), reason))
    return found


def _why_no_weight(model: nn.Module, key: str) -> str:
    path = key.rpartition(".")[0].partition("parametrizations.")[0].rstrip(".")
    owner = model.get_submodule(path)
    if isinstance(owner, EMBEDDINGS):
        return "embeddings are looked up, not multiplied"
    kind = type(owner).__name__
    return f"a bare parameter of {kind}, not the weight of a known layer"


def last_layer_name(model: nn.Module) -> str:
    """Name the layer with a weight that runs last."""
    names = [name for name, layer in model.named_modules() if weight_axes(layer)]
    return str(getattr(model, LAST_LAYER_ATTRIBUTE, None) or names[-1])


def _head(model: nn.Module) -> nn.Module:
    return model.get_submodule("head" if "head" in model._modules else last_layer_name(model))


def _norms(model: nn.Module) -> Iterable[object]:
    norms = (layer for layer in model.modules() if isinstance(layer, NORMALISATION_LAYERS))
    return (parameter for layer in norms for parameter in layer.parameters())


def _weights(model: nn.Module) -> Iterable[object]:
    return (p for weight in layer_weights(model).values() for p in weight.form.parameters())


def _biases(model: nn.Module) -> Iterable[object]:
    layers = (layer for layer in model.modules() if weight_axes(layer))
    named = (pair for layer in layers for pair in layer.named_parameters(recurse=False))
    return (parameter for name, parameter in named if BIAS_NAMES.fullmatch(name))


ROLES: dict[str, Callable[[nn.Module], Iterable[object]]] = {
    "weights": _weights,
    "biases": _biases,
    "norms": _norms,
    "head": lambda model: _head(model).parameters(),
    "backbone": lambda model: set(model.parameters()) - set(_head(model).parameters()),
}


def select_parameters(
    model: nn.Module, selectors: Iterable[str] | None, setting: str
) -> set[nn.Parameter]:
    """Choose by roles and name patterns. A module's name stands for all its parameters."""
    chosen: set[nn.Parameter] = set()
    if not selectors:
        return chosen
    named = {name: [p] for name, p in model.named_parameters(remove_duplicate=False)}
    # A computed weight's name stands for the parameters that it is computed from.
    named |= {weight.name: weight.form.parameters() for weight in layer_weights(model).values()}
    for selector in selectors:
        if role := ROLES.get(selector.lower()):
            chosen.update(p for p in role(model) if isinstance(p, nn.Parameter))
            continue
        matches = [
            p
            for n, parameters in named.items()
            if fnmatchcase(n, selector) or fnmatchcase(n, f"{selector}.*")
            for p in parameters
        ]
        if not matches:
            hint = suggestion(selector, [*ROLES, *dict(model.named_modules()), *named])
            raise InputError(
                f"--{setting}: {selector!r} matches no parameter of this model, and is none of "
                f"{', '.join(ROLES)}.{hint}"
            )
        chosen.update(matches)
    return chosen


def levels_from_the_end(model: nn.Module) -> dict[nn.Parameter, int]:
    """Each numbered block is a level, and so is what lies before and after the blocks.

    In a model without numbered blocks, each layer is one.
    """
    named = dict(model.named_parameters())
    blocks = {name: re.match(r"(.*?\.)?\d+\.", name) for name in named}
    if any(blocks.values()):
        keys = {name: block and block[0] for name, block in blocks.items()}
    else:
        keys = {name: name.rpartition(".")[0] for name in named}
    runs = itertools.groupby(reversed(named), key=keys.__getitem__)
    return {named[name]: level for level, (_, names) in enumerate(runs) for name in names}
