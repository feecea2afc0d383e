"""Named tensors as bytes, and their hash. Listing a store needs none, so torch loads late."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from utilities.files import sha256

if TYPE_CHECKING:
    from torch import Tensor

Weights = dict[str, "Tensor"]


def serialise(weights: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """Return a safetensors file's bytes. Copying makes tensors contiguous and unties them."""
    import safetensors.torch
    import torch

    copies = {
        key: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in weights.items()
    }
    return safetensors.torch.save(copies, metadata)


def deserialise(content: bytes) -> Weights:
    import safetensors.torch

    return safetensors.torch.load(content)


def cloned(weights: Mapping[str, Tensor]) -> Weights:
    return {key: tensor.detach().clone() for key, tensor in weights.items()}


def is_sound(tensor: Tensor) -> Tensor:
    """Tell whether every value is finite or -inf, with which a buffer masks attention."""
    return (tensor.isfinite() | tensor.isneginf()).all()


def weights_sha256(weights: Mapping[str, Tensor]) -> str:
    return sha256(serialise(weights))
