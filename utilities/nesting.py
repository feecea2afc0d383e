"""Tensors inside tuples, lists and dicts, as batches hold them and models take and return them.

PyTorch's pytrees do not serve here: they take any mapping of an unknown class, such as a Hugging
Face tokenizer's batch, for a leaf.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from pydantic import JsonValue
from torch import Tensor

TENSOR = "tensor"  # a tensor's place in a layout


class Outputs(dict[str, Any]):
    """A dict whose entries are attributes too, like the outputs of Hugging Face's models."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"These outputs have no {name!r}, only {', '.join(self)}.")
        return self[name]


def _parts(value: Any, opens_records: bool = False) -> Mapping[Any, Any] | None:
    """Return a container's parts by key or position, and None for a leaf.

    Data classes and namespaces can be read but not rebuilt, so they are leaves unless asked for.
    """
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if opens_records and dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return vars(value) if opens_records and isinstance(value, SimpleNamespace) else None


def _rebuilt(value: Any, change: Callable[[Any], Any]) -> Any:
    kind: Any = type(value)
    if isinstance(value, Mapping):
        parts = {key: change(part) for key, part in value.items()}
        return parts if hasattr(value, "default_factory") else kind(parts)
    if isinstance(value, list | tuple):
        return getattr(kind, "_make", kind)(map(change, value))  # `_make` builds a named tuple
    return value


def mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Return new containers of the same types, with the function applied to each tensor."""
    if isinstance(value, Tensor):
        return function(value)
    return _rebuilt(value, lambda part: mapped(function, part))


def leaves(value: Any) -> list[Any]:
    if (parts := _parts(value)) is None:
        return [value]
    return [leaf for part in parts.values() for leaf in leaves(part)]


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def named_tensors(value: Any, name: str = "") -> dict[str, Tensor]:
    """Name each tensor by the keys and positions that lead to it, such as `hidden_states.0`."""
    if isinstance(value, Tensor):
        return {name: value}
    return {
        path: tensor
        for key, part in (_parts(value, opens_records=True) or {}).items()
        for path, tensor in named_tensors(part, f"{name}.{key}" if name else str(key)).items()
    }


def layout_of(value: Any) -> JsonValue:
    """Describe the containers and numbers around the tensors. All else, even text, becomes None."""
    if isinstance(value, Tensor):
        return TENSOR
    if (parts := _parts(value, opens_records=True)) is None:
        return value if isinstance(value, int | float) else None
    layouts = {str(key): layout_of(part) for key, part in parts.items()}
    return list(layouts.values()) if isinstance(value, list | tuple) else layouts


def filled(layout: JsonValue, tensors: Iterator[Tensor]) -> Any:
    """Put the tensors in their places in a layout, whose containers become tuples and dicts."""
    if isinstance(layout, dict):
        return Outputs({key: filled(part, tensors) for key, part in layout.items()})
    if isinstance(layout, list):
        return tuple([filled(part, tensors) for part in layout])
    return next(tensors) if layout == TENSOR else layout


def n_samples_in(batch: Any) -> int:
    """Count by the first tensor. A detector's batch has only lists, with an entry for an image."""
    if isinstance(batch, Tensor):
        return len(batch) if batch.dim() else 1
    fields = list((_parts(batch) or {}).values())
    if stacked := [part for part in fields if isinstance(part, Tensor) and part.dim()]:
        return len(stacked[0])
    if fields and isinstance(fields[0], list | tuple):
        return len(fields[0])
    return n_samples_in(fields[0]) if fields else 1


def sliced(batch: Any, part: slice) -> Any:
    """Take some of a batch's samples. What has no entry for each sample stays whole."""
    size = n_samples_in(batch)

    def of_field(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value[part] if value.dim() and len(value) == size else value
        is_by_sample = isinstance(value, list | tuple) and len(value) == size
        if is_by_sample and not all(
            isinstance(v, Tensor) and v.shape[:1] == (size,) for v in value
        ):
            return value[part]
        return _rebuilt(value, of_field)

    return of_field(batch) if isinstance(batch, Tensor) else _rebuilt(batch, of_field)


def compared(found: Any, expected: Any, tolerance: float) -> tuple[float, bool]:
    """Return the largest difference between two outputs, and whether each tensor's is within
    `tolerance` times its largest value. Values that are not finite have to be the same in both.
    """
    own, wanted = (list(named_tensors(value).values()) for value in (found, expected))
    if [tensor.shape for tensor in own] != [tensor.shape for tensor in wanted]:
        return math.inf, False
    largest, is_close = 0.0, True
    for first, second in (pair for pair in zip(own, wanted, strict=True) if pair[0].numel()):
        is_same = (first == second) | (first.isnan() & second.isnan())
        gaps = (first.double() - second.double()).masked_fill(is_same, 0)
        difference = float(gaps.abs().nan_to_num(math.inf, math.inf).max())
        scale = float(torch.nan_to_num(second.double(), 0, 0, 0).abs().max())
        largest, is_close = max(largest, difference), is_close and difference <= tolerance * scale
    return largest, is_close
