"""The only images that quantization reads, and a model's loss on them."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.quantized.model import QuantizedModel
from utilities.data.splits import ResidentSplit, Split
from utilities.metrics.layers import evaluating


class CalibrationSet:
    def __init__(self, images: Split, batch_size: int, reference: QuantizedModel) -> None:
        """`reference` has its quantizers off, and so is the float model."""
        self._images, self.batch_size, self.reference = images, batch_size, reference
        self.input_shape = images.info.input_shape

    def __len__(self) -> int:
        return len(self._images)

    @cached_property
    def split(self) -> ResidentSplit:
        """Decoded once, since the stages pass over it many times."""
        return self._images.decoded(self.batch_size)

    def batches(self) -> Iterator[Tensor]:
        return (batch.images for batch in self.split.evaluation_batches(self.batch_size))

    @cached_property
    def float_logits(self) -> Tensor:
        """By the samples' indices in `split`."""
        return self.logits(self.reference)

    def logits(self, model: nn.Module) -> Tensor:
        with evaluating(model):
            return torch.cat([model(images) for images in self.batches()])

    def loss(self, model: nn.Module, kind: str) -> float:
        """The KL divergence from the float model is summed over the classes, and needs no label."""
        logits = self.logits(model).double()
        if kind == "kl":
            own, wanted = logits.log_softmax(1), self.float_logits.double().log_softmax(1)
            return float(functional.kl_div(own, wanted, reduction="batchmean", log_target=True))
        labels = self.split.labels.to(logits.device)
        if kind == "error":
            return float((logits.argmax(1) != labels).double().mean())
        return float(functional.cross_entropy(logits, labels))
