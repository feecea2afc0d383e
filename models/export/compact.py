"""The compact format: a safetensors file in which a packed tensor KEY is several entries.

`KEY/shape` has its shape and `KEY/values` its elements in row-major order. If it is sparse,
`KEY/mask` has a bit for each element, and only those whose bit is set are among the values. If it
is of small uint8 codes, `KEY/bits` has their width, and the values are a stream of that many bits
each. A byte's highest bit comes first.
"""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from utilities.errors import InputError
from utilities.tensors import Weights

HEADER_BYTES = 256  # about what two more entries cost


def packed(weights: Mapping[str, Tensor]) -> Weights:
    """Pack the tensors that become smaller by it. Nothing is rounded."""
    entries: Weights = {}
    for key, tensor in weights.items():
        parts = _parts(tensor.detach().cpu().flatten())
        if sum(part.nbytes for part in parts.values()) + HEADER_BYTES < tensor.nbytes:
            parts["shape"] = torch.tensor(tensor.shape)
            entries |= {f"{key}/{name}": part for name, part in parts.items()}
        else:
            entries[key] = tensor
    return entries


def _parts(values: Tensor) -> Weights:
    parts: Weights = {}
    is_codes = values.dtype == torch.uint8 and len(values) > 0
    bits = max(1, int(values.max()).bit_length()) if is_codes else 8 * values.element_size()
    stored = (values != 0) | values.signbit() if values.is_floating_point() else values != 0
    if int((~stored).sum()) * bits > len(values):
        parts["mask"], values = torch.from_numpy(np.packbits(stored.numpy())), values[stored]
    if bits < 8:
        digits = np.unpackbits(values.numpy()[:, None], axis=1)[:, -bits:]
        parts["bits"], values = torch.tensor(bits), torch.from_numpy(np.packbits(digits))
    return parts | {"values": values}


def unpacked(entries: Mapping[str, Tensor], origin: Path) -> Weights:
    weights = dict(entries)
    for key in dict.fromkeys(name.rpartition("/")[0] for name in entries if "/" in name):
        names = (name for name in ("shape", "values", "mask", "bits") if f"{key}/{name}" in weights)
        if not (parts := {name: weights.pop(f"{key}/{name}") for name in list(names)}):
            continue
        try:
            weights[key] = _joined(**parts)
        except (ValueError, TypeError, RuntimeError):
            raise InputError(
                f"In {origin}, the shape, mask and values of {key} do not agree. Export it again."
            ) from None
    return weights


def _joined(
    shape: Tensor, values: Tensor, mask: Tensor | None = None, bits: Tensor | None = None
) -> Tensor:
    size = math.prod(shape.tolist())
    stored = None if mask is None else torch.from_numpy(_bits_of(mask, size)).bool()
    count = size if stored is None else int(stored.sum())
    if bits is not None:
        if not 0 < (width := int(bits)) < 8:
            raise ValueError
        digits = _bits_of(values, count * width).reshape(count, width)
        values = torch.from_numpy(np.packbits(digits, axis=1)[:, 0] >> (8 - width))
    if values.shape != (count,):
        raise ValueError
    whole = values if stored is None else values.new_zeros(size).masked_scatter(stored, values)
    return whole.view(shape.tolist())


def _bits_of(stream: Tensor, count: int) -> np.ndarray:
    if len(stream) != (count + 7) // 8:
        raise ValueError
    return np.unpackbits(stream.numpy(), count=count)
