"""Named tensors as bytes, and their hash."""

from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor

from utilities.files import sha256

Weights = dict[str, Tensor]


def serialise(weights: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The content of a safetensors file. Copying makes tensors contiguous and unties them."""
    copies = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in weights.items()
    }
    return safetensors.torch.save(copies, metadata)


def cloned(weights: Mapping[str, Tensor]) -> Weights:
    return {key: tensor.detach().clone() for key, tensor in weights.items()}


def is_sound(tensor: Tensor) -> Tensor:
    """Finite, but for -inf, which is how a buffer masks attention."""
    return (tensor.isfinite() | tensor.isneginf()).all()


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    return sha256(serialise(weights))
