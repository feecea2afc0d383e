"""Each format: a model to the bytes of a file, and those bytes back to something that runs."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from models.description import ModelDescription
from models.export.metadata import FileMetadata
from models.export.onnx_writing import write_onnx
from models.export.suffixes import SUFFIXES
from models.loading.weights import load_model
from models.quantized.model import QuantizedModel, with_codes
from utilities.copying import copy_of
from utilities.errors import RunError
from utilities.seeding import CPU
from utilities.store import compact
from utilities.tensors import Weights, serialise


@dataclass(frozen=True)
class Format:
    suffix: str
    # Takes a model and its metadata, and for the user's own data its inputs.
    write: Callable[..., bytes]
    # Takes bytes and a description, and for a model that was passed in an instance of its class.
    read: Callable[..., nn.Module]
    runtime: str = "PyTorch"
    # Of the logits, as a share of the largest. Another runtime rounds in its own way.
    tolerance: float = 0.0


def _write_state_dict(model: nn.Module, _record: FileMetadata, _inputs: object = None) -> bytes:
    content = io.BytesIO()
    torch.save({key: tensor.contiguous() for key, tensor in model.state_dict().items()}, content)
    return content.getvalue()


def _read_state_dict(
    content: bytes, description: ModelDescription, stock: nn.Module | None = None
) -> nn.Module:
    return _holding(torch.load(io.BytesIO(content), weights_only=True), description, stock)


def _write_safetensors(model: nn.Module, record: FileMetadata, _inputs: object = None) -> bytes:
    return serialise(model.state_dict(), record.metadata())


def _read_safetensors(
    content: bytes, description: ModelDescription, stock: nn.Module | None = None
) -> nn.Module:
    return _holding(safetensors.torch.load(content), description, stock)


def _write_compact(model: nn.Module, record: FileMetadata, _inputs: object = None) -> bytes:
    weights = with_codes(model) if isinstance(model, QuantizedModel) else model.state_dict()
    return serialise(compact.packed(weights), record.metadata())


def _read_compact(
    content: bytes, description: ModelDescription, stock: nn.Module | None = None
) -> nn.Module:
    return _holding(compact.unpacked(safetensors.torch.load(content), Path()), description, stock)


def _read_onnx(content: bytes, _description: ModelDescription, _stock: object = None) -> nn.Module:
    from models.export.onnx_file import OnnxModel

    try:
        return OnnxModel(content)
    except Exception as error:  # its errors share no other base
        raise RunError(
            f"ONNX Runtime cannot run this model, so nothing was written: {error}"
        ) from None


def _holding(weights: Weights, description: ModelDescription, stock: nn.Module | None) -> nn.Module:
    own = None if stock is None else copy_of(stock)
    return load_model(description, weights, "the export", CPU, stock=own).eval()


FORMATS = {
    "state_dict": Format(SUFFIXES["state_dict"], _write_state_dict, _read_state_dict),
    "safetensors": Format(SUFFIXES["safetensors"], _write_safetensors, _read_safetensors),
    "compact": Format(SUFFIXES["compact"], _write_compact, _read_compact),
    "onnx": Format(SUFFIXES["onnx"], write_onnx, _read_onnx, "ONNX Runtime", 1e-3),
}
ONNX_WITH_INT8_WEIGHTS = replace(FORMATS["onnx"], write=partial(write_onnx, int8_weights=True))
