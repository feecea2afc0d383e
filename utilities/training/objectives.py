"""What a stage minimises."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from utilities.data.splits import Batch


class Outcome(NamedTuple):
    loss: Tensor  # mean over the batch
    logits: Tensor


Objective = Callable[[nn.Module, Batch], Outcome]


def classification(module: nn.Module, batch: Batch) -> Outcome:
    logits = module(batch.images)
    return Outcome(functional.cross_entropy(logits, batch.targets), logits)
