"""Noticing that a model has changed, since the kernels hold copies of its weights."""

import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_SHARING = threading.Lock()  # Two threads must not begin to share one tensor's memory at once.


class Snapshot:
    """The values of some tensors at one time.

    PyTorch does not count a write through `.data` or NumPy. So this keeps copies, which share their
    tensor's memory until PyTorch hands that out for writing. Only then are values compared.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.tensors = list(tensors)
        self.copies = list(map(_lazy_copy, self.tensors))
        self.places = list(map(_place, self.copies))

    def has_changed(self) -> bool:
        for number, tensor in enumerate(self.tensors):
            if _place(tensor) == self.places[number]:
                continue
            earlier = self.copies[number]
            if tensor.dtype != earlier.dtype or not torch.equal(tensor, earlier):
                return True
            if _is_guarded(tensor):  # It was only read, as by `torch.save`.
                copy = _lazy_copy(tensor)
                self.copies[number], self.places[number] = copy, _place(copy)
        return False


def _is_guarded(tensor: Tensor) -> bool:
    """Say whether every write passes PyTorch. Memory that NumPy has seen is not resizable."""
    storage = tensor.untyped_storage()
    return storage.resizable() and not storage.is_shared()


def guard(model: nn.Module) -> None:
    """Move the tensors that NumPy has seen, as in an export, so that watching them costs little."""
    for tensor in _tensors_of(model):
        if tensor.layout == torch.strided and not _is_guarded(tensor):
            tensor.data = tensor.data.clone()


def _tensors_of(model: nn.Module) -> list[Tensor]:
    return [value for value in _held_by(model) if isinstance(value, Tensor)]


def _held_by(model: nn.Module) -> list[Any]:
    """List the modules' attributes, and all that lies in their containers."""
    found: dict[int, Any] = {}
    waiting: list[Any] = [vars(module) for module in model.modules()]
    while waiting:
        if id(value := waiting.pop()) in found:
            continue
        found[id(value)] = value
        if isinstance(value, dict | list | tuple):
            waiting += value.values() if isinstance(value, dict) else value
    return list(found.values())


def _lazy_copy(tensor: Tensor) -> Tensor:
    with _SHARING:
        return (torch._lazy_clone if _is_guarded(tensor) else torch.clone)(tensor.detach())


def _place(tensor: Tensor) -> tuple[Any, ...]:
    address = torch._C._data_address(tensor)  # type: ignore[attr-defined]
    return address, tensor.storage_offset(), tensor.shape, tensor.stride()


class Watch:
    """It notices a new module, hook, attribute, setting or value anywhere in a model."""

    def __init__(self, model: nn.Module) -> None:
        attributes = [value for module in model.modules() for value in vars(module).values()]
        records = [v for v in attributes if hasattr(v, "__dict__") and not callable(v)]
        self.holders: list[Any] = [v for v in _held_by(model) if isinstance(v, dict | list)]
        self.holders += map(vars, records)
        self.copies = [list(h) if isinstance(h, list) else dict(h) for h in self.holders]
        tensors = _tensors_of(model)
        self.snapshot = Snapshot(t for t in tensors if t.layout == torch.strided)
        # A sparse tensor has no memory of its own to share, so PyTorch's count of writes serves.
        self.versions = [(t, t._version) for t in tensors if t.layout != torch.strided]

    def has_changed(self) -> bool:
        try:
            return (
                self.holders != self.copies
                or any(tensor._version != version for tensor, version in self.versions)
                or self.snapshot.has_changed()
            )
        except (RuntimeError, ValueError):  # Two different arrays cannot be compared like this.
            return True
