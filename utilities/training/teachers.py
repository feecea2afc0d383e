"""Where distillation gets its targets: a frozen model, or that model's recorded logits."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from utilities.data.loading import Data
from utilities.metrics.reparametrizations import copy_of


class LiveTeacher:
    def __init__(self, model: nn.Module) -> None:
        self.model = copy_of(model).eval().requires_grad_(False)

    def logits(self, images: Tensor) -> Tensor:
        with torch.no_grad():
            return self.model(images).float()


class RecordedTeacher:
    """Logits by sample index: a row for each image of the official training set."""

    def __init__(self, source: LiveTeacher | Tensor, data: Data, batch_size: int) -> None:
        self._source, self._data, self._batch_size = source, data, batch_size

    @cached_property
    def table(self) -> Tensor:
        """Recorded when first needed, in float32 even under autocast."""
        train, device = self._data.train, self._data.train.normalise.device
        if isinstance(self._source, Tensor):
            return self._source.to(device)
        table = torch.zeros(len(train.labels), len(self._data.class_names), device=device)
        with torch.autocast(device.type, enabled=False):
            for batch in train.evaluation_batches(self._batch_size):
                table[batch.indices] = self._source.logits(batch.images)
        return table


Teacher = LiveTeacher | RecordedTeacher


def make_teacher(model: nn.Module, outputs: str, data: Data[Any], batch_size: int) -> Teacher:
    """A teacher from a copy of `model`, which may then go on training."""
    live = LiveTeacher(model)
    return live if outputs == "live" else RecordedTeacher(live, data, batch_size)


class Renormalised(nn.Module):
    """Feeds a model images that were normalised with other constants than its own."""

    scale: Tensor
    shift: Tensor

    def __init__(
        self, model: nn.Module, given: Sequence[Sequence[float]], wanted: Sequence[Sequence[float]]
    ) -> None:
        """`given` and `wanted` are each a (mean, std)."""
        super().__init__()
        self.model = model
        (mean, std), (own_mean, own_std) = (
            torch.tensor(p)[..., None, None] for p in (given, wanted)
        )
        self.register_buffer("scale", std / own_std)
        self.register_buffer("shift", (mean - own_mean) / own_std)

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images * self.scale + self.shift)
