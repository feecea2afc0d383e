"""Comparing a classifier's answers with the source's, sample by sample."""

from typing import Any

import torch
from torch import Tensor, nn

from runners.compress.candidates import POINTS, Comparison
from strategies.tasks.base import Task
from strategies.tasks.own import OwnTask
from strategies.tasks.own_loss import logits_of
from utilities.calls import as_arguments
from utilities.data.own_split import OwnSplit
from utilities.data.splits import Samples, Split
from utilities.errors import InputError
from utilities.seeding import generator_for

ACCURACY, AGREEMENT = "accuracy", "agreement"
NEEDS_A_METRIC = (
    "so compress cannot count what is lost. Give a metric, a function of the model that is higher "
    "for a better one, and max_drop in its units."
)


class ByAnswers:
    """Without labels, an answer counts as right if it is the source's."""

    def __init__(
        self, task: Task, model: nn.Module, source: nn.Module, samples: Samples, batch_size: int
    ) -> None:
        """`source` is the `model` in its runtime."""
        self.task, self.model, self.samples, self.batch_size = task, model, samples, batch_size
        answers, self._labels = self._answers(source)
        self.measure = measure_on(samples)
        self._wanted = answers if self._labels is None else self._labels
        self._counts = self._wanted >= 0  # PyTorch's losses ignore a label of -100
        self._was_right = (answers == self._wanted)[self._counts]
        self.n_samples = len(self._was_right)
        if not self.n_samples:
            raise InputError("Every label of the data to compare on is negative, so none counts.")
        self.source = self._compared(answers)
        # What a model would score that gives one answer to everything.
        self.blind_score = (
            POINTS * int(self._wanted[self._counts].bincount().max()) / self.n_samples
        )

    def compare(self, module: nn.Module) -> Comparison:
        answers, labels = self._answers(module)
        if labels is not None and not torch.equal(labels, self._wanted):
            raise InputError(
                "The validation data comes in another order each time, so the models' answers "
                "cannot be paired. Do not shuffle it."
            )
        return self._compared(answers)

    def _compared(self, answers: Tensor) -> Comparison:
        is_right, n_samples = (answers == self._wanted)[self._counts], self.n_samples
        n_lost = int((self._was_right & ~is_right).sum())
        n_gained = int((is_right & ~self._was_right).sum())
        return Comparison(
            score=POINTS * int(is_right.sum()) / n_samples,
            drop=POINTS * (n_lost - n_gained) / n_samples,
            counts=(n_samples, n_lost, n_gained),
        )

    @torch.no_grad()
    def _answers(self, module: nn.Module) -> tuple[Tensor, Tensor | None]:
        answers, labels = [], []
        for batch in self.samples.evaluation_batches(self.batch_size):
            logits = logits_of(as_arguments(self.task.arguments(self.model, batch))(module))
            if logits is None or logits.shape[:-1] != (len(batch),) or logits.shape[1] < 2:
                raise InputError(
                    f"The model gives no row of class scores a sample, {NEEDS_A_METRIC}"
                )
            answers.append(logits.argmax(1))
            if (found := self._labels_of(batch)) is not None:
                labels.append(found.cpu())
        return torch.cat(answers), torch.cat(labels) if labels else None

    def _labels_of(self, batch: Any) -> Tensor | None:
        if not isinstance(self.task, OwnTask):
            return torch.as_tensor(batch.targets)
        if batch.targets is None and self.task.loss is None:
            return None
        if batch.labels is None or not self.task.reads_labels(self.model):
            raise InputError(f"The loss is not one of class labels, {NEEDS_A_METRIC}")
        return torch.as_tensor(batch.labels)


def measure_on(samples: Samples) -> str:
    is_unlabelled = isinstance(samples, OwnSplit) and samples.first_batch.targets is None
    return AGREEMENT if is_unlabelled else ACCURACY


def deciding_and_final(task: Task, holdout: float | None) -> tuple[Samples, Samples | None]:
    """The samples that choose among the candidates, and any that only the winner meets."""
    data = task.data
    if holdout is None:
        if not data.val:
            raise InputError(
                "compress chooses on data that it does not train on. Pass validation data (from "
                "Python, as validation=). It needs no labels."
            )
        return data.val, data.test or None
    if not isinstance(data.test, Split):
        raise InputError(
            "--holdout divides the test images of a built-in data set or a folder. With data of "
            "your own, pass the part to choose on as the validation data."
        )
    order = torch.randperm(len(data.test), generator=generator_for("holdout"))
    if not 0 < (size := round(holdout * len(order))) < len(order):
        raise InputError(f"--holdout {holdout} leaves a part of {len(order)} test images empty.")
    deciding, final = (data.test.select(p.sort().values) for p in (order[:size], order[size:]))
    return deciding, final
