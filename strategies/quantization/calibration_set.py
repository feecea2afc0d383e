"""The only samples that quantization reads, and a model's loss on them."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.quantized.model import QuantizedModel
from strategies.tasks.own_loss import logits_of
from utilities.data.splits import ResidentSplit, Split
from utilities.modes import evaluating
from utilities.nesting import named_tensors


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
            return torch.cat([main_output(model(images)) for images in self.batches()])

    @cached_property
    def gives_logits(self) -> bool:
        """Whether the model's main output has the shape of logits: a row of several a sample."""
        images = next(self.batches())
        with evaluating(self.reference):
            output = logits_of(self.reference(images))
        is_table = output is not None and output.is_floating_point() and output.dim() == 2
        return (
            output is not None and is_table and len(output) == len(images) and output.shape[1] > 1
        )

    @cached_property
    def variances(self) -> list[float]:
        """Of each output of the float model, over all its values; 1 for a constant one."""
        sums: Any = 0
        with evaluating(self.reference):
            for images in self.batches():
                outputs = (t.double() for t in floats_in(self.reference(images)))
                moments = [[t.numel(), float(t.sum()), float(t.square().sum())] for t in outputs]
                sums = sums + torch.tensor(moments, dtype=torch.float64)
        return [
            max(0.0, squares / n - (total / n) ** 2) or 1.0 for n, total, squares in sums.tolist()
        ]

    def squared_error(self, output: Any, images: Tensor) -> Tensor:
        """Against the float model, as a share of its variance, and averaged over the outputs.

        The float outputs are not kept: those of a dense prediction are as large as the images.
        """
        with torch.no_grad(), torch.autocast(images.device.type, enabled=False):
            wanted, variances = floats_in(self.reference(images)), self.variances
        triples = zip(floats_in(output), wanted, variances, strict=True)
        return torch.stack([functional.mse_loss(o.float(), w) / v for o, w, v in triples]).mean()

    def loss(self, model: nn.Module, kind: str) -> float:
        """The KL divergence from the float model is summed over the classes, and needs no label."""
        if kind == "mse":
            with evaluating(model):
                sums = [len(x) * float(self.squared_error(model(x), x)) for x in self.batches()]
            return sum(sums) / len(self)
        logits = self.logits(model).double()
        if kind == "kl":
            own, wanted = logits.log_softmax(1), self.float_logits.double().log_softmax(1)
            return float(functional.kl_div(own, wanted, reduction="batchmean", log_target=True))
        labels = self.split.labels.to(logits.device)
        if kind == "error":
            return float((logits.argmax(1) != labels).double().mean())
        return float(functional.cross_entropy(logits, labels))


def main_output(output: Any) -> Tensor:
    logits = logits_of(output)
    assert logits is not None
    return logits


def floats_in(output: Any) -> list[Tensor]:
    return [tensor for tensor in named_tensors(output).values() if tensor.is_floating_point()]
