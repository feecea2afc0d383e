"""Reading weights that were made elsewhere, putting weights into a model, and saying what is amiss.

No file can run code: pickles are read with `weights_only`.
"""

import argparse
import logging
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from models.description import ModelDescription, build_model, changed_to_fit
from models.export import compact
from models.quantized.dynamic import decoded_weights, plan_of
from models.quantized.model import QuantizedModel, decode_weights
from models.registry import ARCHITECTURES
from models.structure.layers import last_layer_name
from models.structure.reparametrizations import form_of
from models.structure.widths import Widths, layer_widths, widths_for
from utilities.errors import InputError
from utilities.names import listing
from utilities.seeding import CPU
from utilities.tensors import Weights, is_sound

logger = logging.getLogger("prunelab")

MOST_HARMLESS_VALUES = 2**12  # of an input, by which some architectures size a layer
WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")
# A key that holds an average: `ema`, `state_dict_ema`, `swa_model` and so on.
AVERAGE_NAME = re.compile(r"(?i)(^|_)(ema|swa|averaged?)(_|$)")
# The start of an averaged tensor's key, where both sets share one state_dict.
AVERAGE_PREFIX = re.compile(r"(\w+_)?(ema|swa)(_model|_net)?\.(module\.)?|ema_")
# What the averaging classes of PyTorch, Lightning's users and ema-pytorch count with.
COUNTERS = ("n_averaged", "num_updates", "updates", "decay", "initted", "step")
# Inert things that training scripts often save beside the weights: arguments, a best accuracy.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


# Filling a model


def load_model(
    description: ModelDescription,
    weights: Weights,
    origin: str,
    device: torch.device,
    setting: str = "arch",
    stock: nn.Module | None = None,
) -> nn.Module:
    """Build the described model and fill it. `origin` names the weights in messages, and `setting`
    the flag that chose the architecture. A `stock` model is changed in place of a new one.
    """
    if stock is None and math.prod(description.input_shape) > MOST_HARMLESS_VALUES:
        _refuse_false_shape(description, weights, origin, setting)
    model = build_model(description) if stock is None else changed_to_fit(stock, description)
    return _filled(model.to(device), description, weights, origin, setting)


def load_into(
    stock: nn.Module, weights: Weights, origin: str, description: ModelDescription | None = None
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
        facts["widths"] = widths_shown(stock, weights)
    return load_model(description.model_copy(update=facts), weights, origin, CPU, stock=stock)


def _with_tied_keys(model: nn.Module, weights: Weights) -> Weights:
    """Hugging Face and `safetensors.torch.save_model` store a tied weight under one key only."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored = {parameter: weights[key] for key, parameter in parameters.items() if key in weights}
    return {**{key: stored[p] for key, p in parameters.items() if p in stored}, **weights}


def widths_shown(model: nn.Module, weights: Weights) -> Widths:
    """Find the layers whose weights are narrower than the model's. Wider ones cannot be fitted."""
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
        if sides != stock and all(new <= old for new, old in zip(sides, stock, strict=True)):
            widths[name] = sides
    for name, _ in model.named_modules():
        if (given := weights.get(f"{name}.weight")) is not None and given.shape == (0, 0):
            widths[name] = (0, 0)  # a removed block
    return widths


def load_backbone(
    description: ModelDescription,
    weights: Weights,
    origin: str,
    device: torch.device,
    keeps_head: bool,
) -> tuple[nn.Module, bool]:
    """Load weights that must fit all but the head. Also return whether the head is theirs."""
    model = build_model(description, device=device)
    weights, prefix = _without_prefix(model, weights), f"{last_layer_name(model)}."
    head = {key: tensor for key, tensor in model.state_dict().items() if key.startswith(prefix)}
    keeps_head &= all(key in weights and weights[key].shape == t.shape for key, t in head.items())
    if not keeps_head:
        weights = {key: t for key, t in weights.items() if not key.startswith(prefix)} | head
    return _filled(model, description, weights, origin, "arch"), keeps_head


def _filled(
    model: nn.Module, description: ModelDescription, weights: Weights, origin: str, setting: str
) -> nn.Module:
    if plan := plan_of(model):
        weights = decoded_weights(model, plan, weights)
    given = _without_prefix(model, weights)
    if isinstance(model, QuantizedModel):
        for key in model.traced_constants & weights.keys():  # a cache may have been larger
            model.get_buffer(key).data = weights[key].to(model.get_buffer(key), copy=True)
    else:
        _refuse_integers(model, given, origin)
    if _misfits(model, weights):
        raise _unfit(model, description, weights, origin, setting)
    model.load_state_dict({**model.state_dict(), **given})
    if isinstance(model, QuantizedModel):
        decode_weights(model, given)
    if broken := [key for key, value in model.named_parameters() if not value.isfinite().all()]:
        raise InputError(f"{origin} has values that are not finite, in {listing(broken)}.")
    return model


def _unfit(
    model: nn.Module, description: ModelDescription, weights: Weights, origin: str, setting: str
) -> InputError:
    n_classes = len(description.class_names)
    wanted = description.arch + (f" with {n_classes} classes" if n_classes else "")
    return InputError(
        f"The weights in {origin} do not fit {wanted}. {' '.join(_misfits(model, weights))} "
        f"{_remedy(description, weights, setting)}"
    )


def _refuse_false_shape(
    description: ModelDescription, weights: Weights, origin: str, setting: str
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
            raise _unfit(outline, description, weights, origin, setting)


def _refuse_integers(model: nn.Module, weights: Weights, origin: str) -> None:
    """`load_state_dict` would cast a quantizer's codes to floats, without their scales."""
    if codes := [
        key
        for key, parameter in model.named_parameters()
        if key in weights and parameter.is_floating_point() and not weights[key].is_floating_point()
    ]:
        kind = str(weights[codes[0]].dtype).removeprefix("torch.")
        raise _quantized_elsewhere(origin, f"{kind} weights ({listing(codes, most=3)})")


def _without_prefix(model: nn.Module, weights: Weights) -> Weights:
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


def _misfits(model: nn.Module, weights: Weights) -> list[str]:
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


def _remedy(description: ModelDescription, weights: Weights, setting: str) -> str:
    if description.has_own_data:
        return "Check that it is the model that they came from."
    shape: Any = description.input_shape
    for name, factory in ARCHITECTURES.items():
        with torch.device("meta"):
            candidate = factory(shape, len(description.class_names))
        if not _misfits(candidate, weights):
            return f"They fit --{setting} {name}."
    return f"Check --{setting} and --dataset, and for a folder --channels and --image_size."


# Reading a file


def read_weights(path: Path, use_ema: bool | None = None) -> Weights:
    """Read a `state_dict` made elsewhere, without its wrappers and with pruning masks applied.

    `use_ema` is the flag of that name, and None for a file to which the flag does not apply.
    """
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} can be evaluated, but not trained. Name the run that it is from.")
    content = _load(path)
    if _is_quantized(content):
        raise _quantized_elsewhere(str(path), "quantized tensors")
    weights = _with_masks_applied(compact.unpacked(_chosen(content, path, use_ema), path), path)
    if broken := [key for key, tensor in weights.items() if not is_sound(tensor)]:
        raise InputError(f"{path} has values that are not finite, in {listing(broken)}.")
    return weights


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load_file(path)
        _check_archive(path)
        with (
            torch.serialization.safe_globals(_HARMLESS),
            warnings.catch_warnings(action="ignore"),  # of torch's own deprecations
            path.open("rb") as file,
        ):
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damaged bytes can raise nearly anything
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and wanted:
            raise InputError(
                f"{path} can only be read by running code ({wanted[1]}), which prunelab never "
                "does. Save the weights alone: torch.save(model.state_dict(), path)."
            ) from None
        reason = error.strerror if isinstance(error, PermissionError) else "truncated or damaged"
        raise InputError(
            f"{path} is not a readable weights file ({reason}). Pass a state_dict saved by "
            "torch.save or safetensors."
        ) from None


def _check_archive(path: Path) -> None:
    """`torch.save` writes checksums, unless it is told not to, but `torch.load` ignores them."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for entry in (entry for entry in archive.infolist() if entry.CRC):
                archive.read(entry)


def _quantized_elsewhere(origin: str, finding: str) -> InputError:
    return InputError(
        f"{origin} holds {finding}, which mean nothing without the tool that quantized them. Pass "
        "the float weights; --strategy PTQ quantizes those."
    )


def _is_quantized(content: object) -> bool:
    """Recognise torch.ao's tensors and 8-bit floats. Plain integers show only beside a model."""
    if isinstance(content, Tensor):
        return content.is_quantized or (content.is_floating_point() and content.element_size() == 1)
    return isinstance(content, Mapping) and any(
        "_packed_params" in str(key) or _is_quantized(value) for key, value in content.items()
    )


def _chosen(content: object, path: Path, use_ema: bool | None) -> Weights:
    if not isinstance(content, Mapping):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state_dict.")
    sets = find_weight_sets(content)
    if sets.average and (use_ema or not sets.trained):
        logger.info("Taking the averaged weights in %s (%s).", path, sets.average_place)
        return sets.average
    if not sets.trained:
        raise InputError(
            f"{path} has no state_dict at its top or under {', '.join(WRAPPERS)}. "
            f"Its keys are: {listing(list(map(str, content)))}."
        )
    if use_ema:
        raise InputError(f"{path} has no averaged weights by name. Leave --use_ema out.")
    if sets.average:
        logger.info(
            "Taking the trained weights in %s. It holds an average of them too (%s)%s.",
            *(path, sets.average_place, "" if use_ema is None else ", which --use_ema takes"),
        )
    return sets.trained


def _with_masks_applied(weights: Weights, path: Path) -> Weights:
    """`torch.nn.utils.prune` stores `X_orig` and `X_mask` in place of `X`."""
    for key in [key for key in weights if key.endswith("_orig")]:
        name = key.removesuffix("_orig")
        if f"{name}_u" in weights:  # spectral_norm's `X_orig` is a parameter of the model itself
            continue
        tensor, mask = weights.pop(key), weights.pop(f"{name}_mask", None)
        if mask is not None and mask.shape != tensor.shape:
            raise InputError(f"In {path}, {name}_mask and {key} differ in shape.")
        weights[name] = tensor if mask is None else tensor.masked_fill(mask == 0, 0)
    return weights


@dataclass(frozen=True)
class WeightSets:
    """A file may hold trained weights, a moving average of them, or both."""

    trained: Weights | None = None
    average: Weights | None = None
    average_place: str = ""  # for messages


def find_weight_sets(content: object) -> WeightSets:
    """Search `content`, which is what `torch.load` gave, for state_dicts.

    Example: in `{"model": w, "model_ema": e, "epoch": 3}`, `w` is trained and `e` the average.
    """
    if not isinstance(content, Mapping) or not content:
        return WeightSets()
    if all(isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()):
        return _from_state_dict({WRAPPER_PREFIX.sub("", k): v for k, v in content.items()})
    wrapped = (find_weight_sets(content.get(key)) for key in (*WRAPPERS, "module"))
    found = next((sets for sets in wrapped if sets.trained or sets.average), WeightSets())
    if found.average:
        return found
    named = {str(k): find_weight_sets(v) for k, v in content.items() if AVERAGE_NAME.search(str(k))}
    averages = {
        place: weights
        for place, sets in named.items()
        if (weights := sets.average or sets.trained)
        and (not found.trained or _overlap(weights, found.trained))
    }
    if not averages:
        return found
    # Scripts average their losses too, and those are few.
    place = max(averages, key=lambda place: len(averages[place]))
    return WeightSets(found.trained, _completed(averages[place], found.trained), place)


def _overlap(one: Weights, other: Weights) -> bool:
    """Tell whether they share a tensor's name and shape, though either may be in a wrapper."""

    def tensors(weights: Weights) -> set[tuple[str, tuple[int, ...]]]:
        return {
            (name, tuple(tensor.shape))
            for key, tensor in weights.items()
            for name in (key, WRAPPER_PREFIX.sub("", key.partition(".")[2]))
            if name
        }

    return bool(tensors(one) & tensors(other))


def _from_state_dict(weights: Weights) -> WeightSets:
    if "n_averaged" in weights:
        average = {key: tensor for key, tensor in weights.items() if key != "n_averaged"}
        return WeightSets(None, average, "an AveragedModel")
    marks = {key: match for key in weights if (match := AVERAGE_PREFIX.match(key))}
    trained = {k: tensor for k, tensor in weights.items() if k not in marks and k not in COUNTERS}
    # An average's key has the dots of its original, or `_` or nothing for them, and may lack the
    # wrapper that all the originals share.
    is_wrapped = len({key.partition(".")[0] for key in trained}) == 1
    originals = {
        name.replace(".", dot): key
        for dot in ("", "_", ".")
        for key in trained
        for name in (key, key.partition(".")[2] if is_wrapped else key)
    }
    average = {}
    for key, mark in marks.items():
        name = key[mark.end() :]
        if name in originals and weights[originals[name]].shape == weights[key].shape:
            average[originals[name]] = weights[key]
        elif name.rpartition(".")[2] not in COUNTERS:  # a layer that is merely called `ema`
            return WeightSets(weights)
    if not average:
        return WeightSets(weights)
    return WeightSets(trained, trained | average, f"{next(iter(marks.values()))[0]}*")


def _completed(average: Weights, trained: Weights | None) -> Weights:
    """Some scripts average the parameters alone, and leave the buffers to the trained model."""
    return trained | average if trained and average.keys() <= trained.keys() else average
