"""Whether a run's passes use the training kernels, and running a pass on them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from models.kernels.fusing import Fusing
from models.kernels.layer import library
from models.kernels.promise import NeedsPlainTensors
from models.kernels.stand_ins import KERNELS, OWN, PYTORCH
from utilities.calls import Arguments, Inputs, Relay, feed
from utilities.errors import InputError
from utilities.modes import eagerly, evaluating, save_buffers

logger = logging.getLogger("prunelab")

# Watching a model costs time at each of its calls to PyTorch, which this much work makes up for.
LEAST_MULTIPLY_ADDS_A_CALL = 2**20

T = TypeVar("T")


def kernels_for(model: nn.Module) -> str:
    """Return the best kernels that this machine has for a float32 model on its CPU."""
    # A first layer or a depthwise one gains too little to pay for watching the model's calls.
    layers = (module for module in model.modules() if isinstance(module, nn.Conv2d))
    if not any(c.kernel_size == (3, 3) and c.groups == 1 and c.in_channels >= 8 for c in layers):
        return PYTORCH
    try:
        library()
    except InputError as error:
        logger.warning("This runs on PyTorch's slower kernels. %s", error)
        return PYTORCH
    return OWN


class FusedPasses:
    """Runs one model's forward passes on the run's kernels, if the first shows that they pay."""

    def __init__(self, model: nn.Module, is_fused: bool | None = None) -> None:
        self.model = model
        self.is_fused = is_fused  # None until the first pass has decided

    @property
    def is_on_kernels(self) -> bool:
        return self.is_fused is not False and KERNELS.get() == OWN

    def __call__(self, inputs: Inputs) -> Any:
        def once() -> Any:
            with self.fusing():
                return feed(self.model, inputs)

        return self.attempt(once)

    def decide(self, inputs: Arguments) -> None:
        """Take the first pass beforehand, for passes that stop halfway and cannot be repeated."""
        if KERNELS.get() == OWN:
            with evaluating(self.model):
                self(inputs.copy())

    @contextmanager
    def fusing(self) -> Iterator[None]:
        if not self.is_on_kernels:
            yield
            return
        with eagerly(), Fusing() as mode:
            yield
        if self.is_fused is None:
            self.is_fused = mode.n_multiply_adds >= LEAST_MULTIPLY_ADDS_A_CALL * mode.n_calls

    def attempt(self, work: Callable[[], T]) -> T:
        """Repeat the work on PyTorch's kernels if the model turns out to need them. That nearly
        always shows in the first pass, so only that one keeps what it takes to undo itself.
        """
        is_first = self.is_fused is None and KERNELS.get() == OWN
        if is_first:
            restore_buffers, draws = save_buffers(self.model), torch.get_rng_state()
        try:
            return work()
        except NeedsPlainTensors as reason:
            logger.info("This stage runs on PyTorch's kernels, since the model or loss %s.", reason)
        self.is_fused = False
        if is_first:
            restore_buffers()
            torch.set_rng_state(draws)
        return work()


class Fused(Relay):
    """The same, for code that takes a module."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.passes = FusedPasses(model)

    def forward(self, inputs: Inputs) -> Any:
        return self.passes(inputs)
