"""Finding out by trial which of a model's arguments mark padding, whatever their names."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from utilities.calls import Arguments
from utilities.data.containers import mapped
from utilities.eager import eagerly
from utilities.metrics.layers import evaluating, unfused_transformers, weight_axes
from utilities.seeding import seeded

# For each argument that was tried: the value that lets every position count and the one that hides
# a position, or None if the argument marks no padding.
Markers = dict[Any, tuple[float, float] | None]
Outputs = Callable[[Any], list[Tensor]]  # gives the tensors in a model's output


def rows(values: Tensor, masks: Iterable[Tensor | None]) -> Tensor:
    """Keep the rows of `values` that the first fitting mask marks."""
    layout = _layout(values, masks)
    return values if layout is None or layout.all() else values[layout]


def probed_masks(
    model: nn.Module, call: Arguments, outputs: Outputs, known: Markers
) -> dict[int, Tensor]:
    """Return a mask, False at the padding, for the id of each argument that is a mask or lengths.

    An argument is tried once, on the first batch in which it has different values.
    """
    found, tensors = {}, call.tensors
    for number, marker in enumerate(tensors if len(tensors) > 1 else ()):
        key = (type(model), len(tensors), *call.keywords, number, marker.dtype, marker.dim())
        if key not in known and (readings := _readings(marker, tensors)):
            with evaluating(model), unfused_transformers(), eagerly():
                passed = [r for r in readings if _marks_padding(model, call, outputs, marker, r)]
            known[key] = passed[0] if len(passed) == 1 else None
        if (reading := known.get(key)) and (mask := _mask(marker, reading[1], tensors)) is not None:
            found[id(marker)] = mask
    return found


def _readings(marker: Tensor, tensors: list[Tensor]) -> list[tuple[float, float]]:
    """Only values of the batch are tried, since others could be indices out of range."""
    if not marker.numel() or marker.is_complex() or _mask(marker, 0, tensors) is None:
        return []
    low, high = marker.min().item(), marker.max().item()
    if marker.dim() == 1:
        return [(high, 0)] if 0 <= low < high else []
    is_binary = low != high and 0 in (low, high) and ((marker == low) | (marker == high)).all()
    return [(high, low), (low, high)] if is_binary else []


def _mask(marker: Tensor, hiding: float, tensors: list[Tensor]) -> Tensor | None:
    if marker.dim() > 1:  # it may have axes of size 1, for an attention's heads and queries
        is_flat = marker.numel() == len(marker) * max(marker.shape[1:])
        return marker.flatten(1) != hiding if is_flat else None
    if not marker.dim() or marker.is_floating_point():
        return None
    sizes = [t.shape[:2] for t in tensors if t.dim() > 1]
    lengths = [b if a == len(marker) else a for a, b in sizes if len(marker) in (a, b)]
    length = next((n for n in lengths if n >= marker.max()), None)
    return None if length is None else torch.arange(length, device=marker.device) < marker[:, None]


def _marks_padding(
    model: nn.Module,
    call: Arguments,
    outputs: Outputs,
    marker: Tensor,
    reading: tuple[float, float],
) -> bool:
    """Padding is what the argument keeps from the outputs, or at least from all other positions.

    Segments, prefixes and the masked tokens of an autoencoder fail this: other positions read them.
    """
    counts = _mask(marker, reading[1], call.tensors)
    assert counts is not None
    unmasked = call.mapped(lambda t: torch.full_like(t, reading[0]) if t is marker else t)

    def run(arguments: Arguments, spoilt: Tensor | None) -> list[Tensor]:
        with ExitStack() as hooks, seeded(0):
            for layer in filter(weight_axes, model.modules() if spoilt is not None else ()):
                hook = partial(_spoil, spoilt)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return outputs(arguments.mapped(torch.clone)(model))

    def reaches(arguments: Arguments, spoilt: Tensor, watched: Tensor | None) -> bool:
        pairs = zip(run(arguments, None), run(arguments, spoilt), strict=True)
        return not all(
            torch.allclose(rows(a, [watched]), rows(b, [watched]), 1e-4, 1e-5, equal_nan=True)
            for a, b in pairs
        )

    padding = ~counts
    first = padding & (padding.cumsum(1) == 1)
    try:
        if reaches(call, padding, counts):
            return False
        if not reaches(call, padding, None):
            return reaches(unmasked, padding, None)
        return not reaches(call, first, ~first) and reaches(unmasked, first, ~first)
    except Exception:  # a model's checks of its arguments can raise anything
        return False


def _spoil(where: Tensor | None, _layer: nn.Module, *inputs: Any) -> Any:
    def changed(values: Tensor) -> Tensor:
        if not values.is_floating_point() or (layout := _layout(values, [where])) is None:
            return values
        return values.index_put((layout,), 1 - values[layout].flip(-1))

    return mapped(changed, inputs)


def _layout(values: Tensor, masks: Iterable[Tensor | None]) -> Tensor | None:
    """Tokens may lie by sample, by time, or all in one list."""
    for mask in (mask for mask in masks if mask is not None):
        for layout in (mask, mask.T, mask.flatten()) if mask.dim() == 2 else (mask,):
            if values.dim() > layout.dim() and values.shape[: layout.dim()] == layout.shape:
                return layout.to(values.device)
    return None
