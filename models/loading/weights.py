"""Putting weights into a model, and saying what does not fit."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from models.description import ModelDescription, build_model, changed_to_fit
from models.quantized.model import QuantizedModel, decode_weights
from models.registry import ARCHITECTURES
from models.structure.layers import last_layer_name
from models.structure.reparametrizations import form_of
from models.structure.widths import Widths, layer_widths, widths_for
from utilities.errors import InputError
from utilities.names import listing
from utilities.seeding import CPU
from utilities.store.weights import quantized_elsewhere

MOST_HARMLESS_VALUES = 2**12  # of an input, by which some architectures size a layer


def load_model(
    description: ModelDescription,
    weights: Mapping[str, Tensor],
    origin: str,
    device: torch.device,
    setting: str = "arch",
    stock: nn.Module | None = None,
) -> nn.Module:
    """`stock` takes the place of a newly built model, and may be changed."""
    if stock is None and math.prod(description.input_shape) > MOST_HARMLESS_VALUES:
        _refuse_false_shape(description, weights, origin, setting)
    model = build_model(description) if stock is None else changed_to_fit(stock, description)
    return _filled(model.to(device), description, weights, origin, setting)


def load_into(
    stock: nn.Module,
    weights: Mapping[str, Tensor],
    origin: str,
    description: ModelDescription | None = None,
) -> nn.Module:
    """Narrow the user's own model to the weights' shapes, and fill it. It may be changed.

    Without a `description`, the weights are those of a float model with the same layers.
    """
    description = description or ModelDescription(
        arch="", input_shape=(), class_names=(), mean=(), std=()
    )
    facts: dict[str, Any] = {"arch": type(stock).__name__, "class_names": (), "has_own_data": True}
    if not (description.quantization or description.transformer):
        weights = _with_tied_keys(stock, _without_prefix(stock, weights))
        facts["widths"] = _widths_shown(stock, weights)
    return load_model(description.model_copy(update=facts), weights, origin, CPU, stock=stock)


def _with_tied_keys(model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Hugging Face and `safetensors.torch.save_model` store a tied weight under one key only."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored = {parameter: weights[key] for key, parameter in parameters.items() if key in weights}
    return {**{key: stored[p] for key, p in parameters.items() if p in stored}, **weights}


def _widths_shown(model: nn.Module, weights: Mapping[str, Tensor]) -> Widths:
    """Of the layers whose weights are narrower than the model's. Wider ones cannot be fitted."""
    keys = {tensor: key for key, tensor in model.state_dict(keep_vars=True).items()}
    widths = {}
    for name, stock in layer_widths(model).items():
        layer = model.get_submodule(name)
        weight = form_of(layer).stored
        own = getattr(layer, "running_mean", None) if weight is None else weight
        given = weights.get(keys.get(own, ""))
        if own is None or given is None or given.dim() != own.dim():
            continue
        sides = widths_for(layer, given.shape)
        if sides != stock and all(0 < new <= old for new, old in zip(sides, stock, strict=True)):
            widths[name] = sides
    return widths


def load_backbone(
    description: ModelDescription,
    weights: Mapping[str, Tensor],
    origin: str,
    device: torch.device,
    keeps_head: bool,
) -> tuple[nn.Module, bool]:
    """All but the head must fit. Also returns whether the head is the one in `weights`."""
    model = build_model(description, device=device)
    weights, prefix = _without_prefix(model, weights), f"{last_layer_name(model)}."
    head = {key: tensor for key, tensor in model.state_dict().items() if key.startswith(prefix)}
    keeps_head &= all(key in weights and weights[key].shape == t.shape for key, t in head.items())
    if not keeps_head:
        weights = {key: t for key, t in weights.items() if not key.startswith(prefix)} | head
    return _filled(model, description, weights, origin, "arch"), keeps_head


def _filled(
    model: nn.Module,
    description: ModelDescription,
    weights: Mapping[str, Tensor],
    origin: str,
    setting: str,
) -> nn.Module:
    if isinstance(model, QuantizedModel):
        for key in model.traced_constants & weights.keys():  # a cache may have been larger
            model.get_buffer(key).data = weights[key].to(model.get_buffer(key), copy=True)
    else:
        _refuse_integers(model, _without_prefix(model, weights), origin)
    if problems := _misfits(model, weights):
        raise _unfit(problems, description, weights, origin, setting)
    weights = _without_prefix(model, weights)
    model.load_state_dict({**model.state_dict(), **weights})
    if isinstance(model, QuantizedModel):
        decode_weights(model, weights)
    if broken := [key for key, value in model.named_parameters() if not value.isfinite().all()]:
        raise InputError(f"{origin} has values that are not finite, in {listing(broken)}.")
    return model


def _unfit(
    problems: list[str],
    description: ModelDescription,
    weights: Mapping[str, Tensor],
    origin: str,
    setting: str,
) -> InputError:
    n_classes = len(description.class_names)
    return InputError(
        f"The weights in {origin} do not fit {description.arch}"
        f"{f' with {n_classes} classes' if n_classes else ''}. {' '.join(problems)} "
        f"{_remedy(description, weights, setting)}"
    )


def _refuse_false_shape(
    description: ModelDescription, weights: Mapping[str, Tensor], origin: str, setting: str
) -> None:
    """A false input shape could make a layer of any size, so the model is tried without memory."""
    if description.arch not in ARCHITECTURES or description.transformer:
        return
    with torch.device("meta") as meta:
        outline = build_model(description.model_copy(update={"quantization": None}), device=meta)
    given = _without_prefix(outline, weights)
    for key, tensor in outline.named_parameters():
        n_given = given[key].numel() if key in given else 0
        if tensor.dim() > 1 and tensor.numel() > n_given:
            raise _unfit(_misfits(outline, weights), description, weights, origin, setting)


def _refuse_integers(model: nn.Module, weights: Mapping[str, Tensor], origin: str) -> None:
    """`load_state_dict` would cast a quantizer's codes to floats, without their scales."""
    if codes := [
        key
        for key, parameter in model.named_parameters()
        if key in weights and parameter.is_floating_point() and not weights[key].is_floating_point()
    ]:
        kind = str(weights[codes[0]].dtype).removeprefix("torch.")
        raise quantized_elsewhere(origin, f"{kind} weights ({listing(codes, most=3)})")


def _without_prefix(model: nn.Module, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Drop what a wrapper, such as `model.` or `net.`, put before all the keys."""
    expected = model.state_dict().keys()
    while not expected & weights.keys():
        prefixes = {key.partition(".")[0] for key in weights}
        if len(prefixes) != 1 or not all("." in key for key in weights):
            break
        weights = {key.partition(".")[2]: tensor for key, tensor in weights.items()}
    # Reading a file takes `X_orig` for a pruned `X`, but it may be the model's own name.
    return {
        f"{key}_orig" if key not in expected and f"{key}_orig" in expected else key: tensor
        for key, tensor in weights.items()
    }


def _misfits(model: nn.Module, weights: Mapping[str, Tensor]) -> list[str]:
    expected, given = model.state_dict(), _without_prefix(model, weights)
    findings = {
        # Files from before PyTorch 0.4.1 have no batch counters, and nothing depends on them.
        "Missing": [
            k for k in expected if k not in given and not k.endswith("num_batches_tracked")
        ],
        "Unexpected": [key for key in given if key not in expected],
        "Wrong shape": [
            f"{key} is {list(given[key].shape)} instead of {list(tensor.shape)}"
            for key, tensor in expected.items()
            if key in given and given[key].shape != tensor.shape
        ],
    }
    return [f"{kind}: {listing(keys)}." for kind, keys in findings.items() if keys]


def _remedy(description: ModelDescription, weights: Mapping[str, Tensor], setting: str) -> str:
    if description.has_own_data:
        return "Check that it is the model that they came from."
    shape: Any = description.input_shape
    for name, factory in ARCHITECTURES.items():
        with torch.device("meta"):
            candidate = factory(shape, len(description.class_names))
        if not _misfits(candidate, weights):
            return f"They fit --{setting} {name}."
    return f"Check --{setting} and --dataset, and for a folder --channels and --image_size."
