"""The compact format: a safetensors file in which a sparse tensor KEY is three entries.

`KEY/shape` has its shape, `KEY/mask` one bit for each element in row-major order (the first in a
byte's highest bit), and `KEY/values` the elements whose bit is set.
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
    """Exact. A tensor stays as it is unless packing makes it smaller."""
    entries: Weights = {}
    for key, tensor in weights.items():
        flat = tensor.detach().cpu().flatten()
        stored = (flat != 0) | flat.signbit() if flat.is_floating_point() else flat != 0
        if int((~stored).sum()) * flat.element_size() > len(flat) / 8 + HEADER_BYTES:
            entries[f"{key}/shape"] = torch.tensor(tensor.shape)
            entries[f"{key}/mask"] = torch.from_numpy(np.packbits(stored.numpy()))
            entries[f"{key}/values"] = flat[stored]
        else:
            entries[key] = tensor
    return entries


def unpacked(entries: Mapping[str, Tensor], origin: Path) -> Weights:
    weights = dict(entries)
    for key in [name.removesuffix("/mask") for name in entries if name.endswith("/mask")]:
        try:
            shape, bits, values = (weights.pop(f"{key}/{p}") for p in ("shape", "mask", "values"))
            size = math.prod(shape.tolist())
            if len(bits) != (size + 7) // 8:
                raise ValueError
            stored = torch.from_numpy(np.unpackbits(bits.numpy(), count=size)).bool()
            if values.shape != (int(stored.sum()),):
                raise ValueError
            weights[key] = (
                values.new_zeros(size).masked_scatter(stored, values).view(shape.tolist())
            )
        except (KeyError, ValueError, TypeError, RuntimeError):
            raise InputError(
                f"In {origin}, the shape, mask and values of {key} do not agree. Export it again."
            ) from None
    return weights
