"""Whether a run's passes use the training kernels, and running a pass on them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import nn

from models.kernels.fusing import Fusing
from models.kernels.layer import library
from models.kernels.promise import NeedsPlainTensors
from utilities.calls import Inputs, Relay
from utilities.eager import eagerly
from utilities.errors import InputError

logger = logging.getLogger("prunelab")

OWN, PYTORCH = "prunelab", "pytorch"  # as a run records them
_IN_USE = ContextVar("kernels", default=PYTORCH)


def kernels_for(model: nn.Module) -> str:
    """Returns the best kernels that this machine has for a float32 model on its CPU."""
    convolutions = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    if not any(layer.kernel_size == (3, 3) for layer in convolutions):
        return PYTORCH
    try:
        library()
    except InputError as error:
        logger.warning("This runs on PyTorch's slower kernels. %s", error)
        return PYTORCH
    return OWN


@contextmanager
def using_kernels(name: str) -> Iterator[None]:
    """Inside the block, `fusing` uses these kernels. Outside of any, it does nothing."""
    token = _IN_USE.set(name)
    try:
        yield
    finally:
        _IN_USE.reset(token)


@contextmanager
def fusing() -> Iterator[None]:
    """Runs the block's forward passes on the run's kernels. It may raise `NeedsPlainTensors`."""
    if _IN_USE.get() == PYTORCH:
        yield
        return
    with eagerly(), Fusing():
        yield


class Fused(Relay):
    """Runs a model on the run's kernels, for passes that only gather statistics."""

    def forward(self, inputs: Inputs) -> Any:
        try:
            with fusing():
                return super().forward(inputs)
        except NeedsPlainTensors:
            return super().forward(inputs)
