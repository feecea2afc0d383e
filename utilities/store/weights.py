"""Reading weights made elsewhere. No file can run code: pickles are read with `weights_only`."""

import argparse
import pickle
import re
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
from utilities.tensors import Weights, is_sound

WRAPPERS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "weights")
WRAPPER_PREFIX = re.compile(r"^(module\.|_orig_mod\.)+")

# Inert things that training scripts often save beside the weights: arguments, a best accuracy.
_NUMPY_SCALAR = np.float64(0).__reduce__()[0]
_HARMLESS: list[Any] = [
    argparse.Namespace,
    np.dtype,
    _NUMPY_SCALAR,
    (_NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    *(type(np.dtype(kind)) for kind in (np.float32, np.float64, np.int32, np.int64)),
]


def read_weights(path: Path) -> Weights:
    """A `state_dict` made elsewhere, without its wrappers and with pruning masks applied."""
    if path.suffix.lower() == ".onnx":
        raise InputError(f"{path} can be evaluated, but not trained. Name the run that it is from.")
    content = compact.unpacked(_unwrapped(_load(path), path), path)
    weights = _with_masks_applied({WRAPPER_PREFIX.sub("", k): v for k, v in content.items()}, path)
    if broken := [key for key, tensor in weights.items() if not is_sound(tensor)]:
        raise InputError(f"{path} has values that are not finite, in {listing(broken)}.")
    return weights


def _load(path: Path) -> object:
    try:
        with path.open("rb") as file:
            is_safetensors = file.read(9)[8:] == b"{"
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals(_HARMLESS), path.open("rb") as file:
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


def _unwrapped(content: object, path: Path) -> Weights:
    while isinstance(content, Mapping):
        if content and all(
            isinstance(k, str) and isinstance(v, Tensor) for k, v in content.items()
        ):
            return dict(content)
        wrapper = next((key for key in WRAPPERS if isinstance(content.get(key), Mapping)), None)
        if wrapper is None:
            raise InputError(
                f"{path} has no state_dict at its top or under {', '.join(WRAPPERS)}. "
                f"Its keys are: {listing(list(map(str, content)))}."
            )
        content = content[wrapper]
    raise InputError(f"{path} holds a {type(content).__name__}, not a state_dict.")


def _with_masks_applied(weights: Weights, path: Path) -> Weights:
    """`torch.nn.utils.prune` stores `X_orig` and `X_mask` in place of `X`."""
    for key in [key for key in weights if key.endswith("_orig")]:
        name = key.removesuffix("_orig")
        tensor, mask = weights.pop(key), weights.pop(f"{name}_mask", None)
        if mask is not None and mask.shape != tensor.shape:
            raise InputError(f"In {path}, {name}_mask and {key} differ in shape.")
        weights[name] = tensor if mask is None else tensor.masked_fill(mask == 0, 0)
    return weights
