"""Reading weights made elsewhere. No file can run code: pickles are read with `weights_only`."""

import argparse
import logging
import pickle
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from utilities.errors import InputError
from utilities.names import listing
from utilities.store import compact
from utilities.store.weight_sets import WRAPPERS, find_weight_sets
from utilities.tensors import Weights, is_sound

logger = logging.getLogger("prunelab")

# Inert things that training scripts often save beside the weights: arguments, a best accuracy.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


def read_weights(path: Path, use_ema: bool | None = None) -> Weights:
    """A `state_dict` made elsewhere, without its wrappers and with pruning masks applied.

    `use_ema` is the flag of that name, and None for a file to which the flag does not apply.
    """
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} can be evaluated, but not trained. Name the run that it is from.")
    content = _load(path)
    if _is_quantized(content):
        raise quantized_elsewhere(str(path), "quantized tensors")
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


def quantized_elsewhere(origin: str, finding: str) -> InputError:
    return InputError(
        f"{origin} holds {finding}, which mean nothing without the tool that quantized them. Pass "
        "the float weights; --strategy PTQ quantizes those."
    )


def _is_quantized(content: object) -> bool:
    """By torch.ao, or to 8-bit floats. Plain integers show only beside the model's own types."""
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
