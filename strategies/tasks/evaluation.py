"""The one evaluation: loss, accuracy and throughput over a pass, beside the weights' metrics."""

import math
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from models.structure.cost import weight_metrics
from models.structure.inputs import example_image
from strategies.training.objectives import Outcome, classification
from utilities import distributed
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.data.loading import Data
from utilities.data.splits import Samples
from utilities.modes import evaluating
from utilities.seeding import seeded
from utilities.snapshots import Snapshot, prefixed

TRAINING_SAMPLE_SIZE = 5_000
# Reading a value back makes a GPU wait, so batches are scored in groups.
BATCHES_PER_GROUP = 32

T = TypeVar("T")


@dataclass(eq=False)
class Evaluator:
    """Measures models on one run's data. It takes them for classifiers, unless a task overrides
    `example`, `outcome` and `merit`.
    """

    data: Data[Any]
    batch_size: int
    device: torch.device
    goal_sparsity: float | None = None
    n_copies: int = 1  # augmented ones of each image, whose logits are averaged
    stock_flops: int | None = None  # these two are as `weight_metrics` takes them
    stock_attention: int = 0
    is_scoring: bool = True  # or else a snapshot has only the weights' metrics

    def snapshot(self, model: nn.Module, *splits: str) -> Snapshot:
        """Measure the weights, and score the model on each of the named splits."""
        metrics = weight_metrics(
            model, self.example(model), self.goal_sparsity, self.stock_flops, self.stock_attention
        )
        return self.scores(model, *splits) | metrics

    def example(self, model: nn.Module) -> Arguments:
        return example_image(model, self.data.info.input_shape)

    def outcome(self, model: nn.Module, batch: Any) -> Outcome:
        return classification(model, batch)

    def merit(self, snapshot: Snapshot) -> float:
        """Return the figure that is highest at the best epoch."""
        return float(snapshot["val.accuracy"])

    def loss_on(self, model: nn.Module, samples: Samples) -> float:
        return float(self._evaluation_pass(model, samples)["loss"])

    def scores(self, model: nn.Module, *splits: str) -> Snapshot:
        distributed.share_buffers(model)
        snapshot: Snapshot = {}
        for name in (name for name in splits if self.is_scoring and getattr(self.data, name)):
            snapshot |= prefixed(name, self._pass(model, name))
        return snapshot

    def _pass(self, model: nn.Module, name: str) -> Snapshot:
        if name == "train":
            return self._training_pass(model)
        return self._evaluation_pass(model, getattr(self.data, name))

    def _evaluation_pass(self, model: nn.Module, samples: Samples) -> Snapshot:
        batches = samples.divided().evaluation_batches(self.batch_size, self.n_copies)
        with evaluating(model):
            return self._score(model, batches)

    def _training_pass(self, model: nn.Module) -> Snapshot:
        """Score the model as training sees it, with augmentation, dropout and batch statistics."""
        size = min(TRAINING_SAMPLE_SIZE, len(self.data.train))
        rest = size % self.batch_size
        if size > self.batch_size and rest < 2 * distributed.size():
            size -= rest  # BatchNorm may be unable to train on one image
        sample = self.data.train.balanced_subset(size).divided()
        batches = sample.training_batches(self.batch_size, seed=0)
        # A copy, because training mode rewrites BatchNorm's running statistics.
        with seeded(distributed.rank(), self.device), torch.no_grad():
            return self._score(copy_of(model).train(), batches)

    def _score(self, model: nn.Module, batches: Iterable[Any]) -> Snapshot:
        tally = Tally()
        for batch in batches:
            stopwatch = Stopwatch(self.device)
            tally.add(*self.outcome(model, batch).counted(batch), stopwatch)
        return tally.result() | tally.class_accuracy()


class Stopwatch:
    """Times the work that is queued between its creation and `stop`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._started = self._stopped = self._now()

    def stop(self) -> None:
        self._stopped = self._now()

    def seconds(self) -> float:
        if not self._on_gpu:
            return float(self._stopped - self._started)
        self._stopped.synchronize()
        return float(self._started.elapsed_time(self._stopped) / 1000)

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


class Tally:
    """Adds up the batches of one pass. Under several processes, all must add and score in step, and
    each then holds the totals.
    """

    def __init__(self) -> None:
        self.losses: list[float] = []  # of each batch
        self.sizes: list[int] = []
        self.seconds: list[float] = []
        self.gradient_norms: list[float] = []
        self.data_seconds = 0.0
        self.n_correct = self.n_in_top5 = 0
        self.class_counts = torch.tensor(0)  # rows: correct, and all; a column for each class
        self.first_non_finite: int | None = None  # the number of a batch that has been scored
        self._n_classes = 0
        self._pending: list[tuple[Tensor, Tensor, Tensor, Stopwatch, Tensor | None]] = []

    def timing(self, batches: Iterable[T]) -> Iterator[T]:
        """Pass the batches on, and add up the time that they take to come."""
        asked = time.perf_counter()
        for batch in batches:
            self.data_seconds += time.perf_counter() - asked
            yield batch
            asked = time.perf_counter()

    def add(
        self,
        loss: Tensor,
        logits: Tensor,
        targets: Tensor,
        stopwatch: Stopwatch,
        gradient_norm: Tensor | None = None,
    ) -> None:
        """Logits without a column stand for a task that has no classes."""
        stopwatch.stop()
        self._n_classes = logits.shape[1]
        guesses = _guesses(logits.detach()) if self._n_classes else logits
        self._pending.append((loss.detach(), guesses, targets, stopwatch, gradient_norm))
        if len(self._pending) == BATCHES_PER_GROUP:
            self.score_pending()

    def score_pending(self) -> None:
        if not self._pending:
            return
        losses, guesses, targets, stopwatches, norms = zip(*self._pending, strict=True)
        self._pending = []
        means, sizes = torch.stack(losses).tolist(), list(map(len, targets))
        if distributed.size() > 1:
            sums = [mean * size if size else 0.0 for mean, size in zip(means, sizes, strict=True)]
            totals = distributed.summed(torch.tensor([sums, sizes], dtype=torch.float64))
            means, sizes = (totals[0] / totals[1]).tolist(), totals[1].long().tolist()
        for loss in means:
            if self.first_non_finite is None and not math.isfinite(loss):
                self.first_non_finite = len(self.losses)
            self.losses.append(loss)
        self.sizes += sizes
        self.seconds += [stopwatch.seconds() for stopwatch in stopwatches]
        if norms[0] is not None:
            self.gradient_norms += torch.stack(norms).tolist()
        if not self._n_classes:
            return
        counts = distributed.summed(
            _count(torch.cat(guesses).cpu(), torch.cat(targets).cpu(), self._n_classes)
        )
        self.n_correct += int(counts[0])
        self.n_in_top5 += int(counts[1])
        self.class_counts = self.class_counts + counts[2:].view(2, -1)

    def result(self) -> Snapshot:
        self.score_pending()
        rates = [size / seconds for size, seconds in zip(self.sizes, self.seconds, strict=True)]
        accuracies = {
            "accuracy": self.n_correct / sum(self.sizes),
            "top5_accuracy": self.n_in_top5 / sum(self.sizes),
            "n_correct": self.n_correct,
        }
        return {
            "loss": self._mean_loss(),
            **(accuracies if self._has_classes else {}),
            "n_samples": sum(self.sizes),
            "ips_throughput": fmean(rates),
        }

    def training_meters(self) -> Snapshot:
        """Average the times and the gradient's norm over the steps."""
        self.score_pending()
        meters = {
            "step_time": fmean(self.seconds),
            "data_time": self.data_seconds / len(self.sizes),
        }
        if finite := list(filter(math.isfinite, self.gradient_norms)):
            meters["grad_norm"] = fmean(finite)
        if n_overflows := len(self.gradient_norms) - len(finite):
            meters["n_skipped_steps"] = n_overflows
        return meters

    def recent(self, n_batches: int) -> Snapshot:
        """Average over the last batches; the data time is the whole pass's."""
        meters, last = self.training_meters(), slice(-n_batches, None)
        meters |= {"loss": fmean(self.losses[last]), "step_time": fmean(self.seconds[last])}
        if self.gradient_norms:
            meters["grad_norm"] = fmean(self.gradient_norms[last])
        return meters

    def class_accuracy(self) -> Snapshot:
        """List the accuracies in label order, with None for a class without samples."""
        self.score_pending()
        if not self._has_classes:
            return {}
        pairs = self.class_counts.T.tolist()
        accuracies = [n_correct / n if n else None for n_correct, n in pairs]
        worst = min(accuracy for accuracy in accuracies if accuracy is not None)
        return {"class_accuracy": accuracies, "worst_class_accuracy": worst}

    @property
    def _has_classes(self) -> bool:
        return bool(self.class_counts.any())

    def _mean_loss(self) -> float:
        if self.first_non_finite is not None:
            return math.nan
        losses, sizes = (torch.tensor(v, dtype=torch.float64) for v in (self.losses, self.sizes))
        return float((losses * sizes).sum() / sizes.sum())

    def state_dict(self) -> dict[str, Any]:
        self.score_pending()
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _guesses(logits: Tensor) -> Tensor:
    """Return each row's predicted class, then its top five. Held logits of many classes would fill
    the memory. `argmax` decides the prediction, since `topk` orders ties arbitrarily.
    """
    top_five = logits.topk(min(5, logits.shape[1])).indices
    return torch.cat([logits.argmax(1, keepdim=True), top_five], 1)


def _count(guesses: Tensor, targets: Tensor, n_classes: int) -> Tensor:
    """Count top-1 hits, top-5 hits, each class's top-1 hits, and each class's samples."""
    hits = guesses == targets[:, None]
    totals = torch.stack([hits[:, 0].sum(), hits[:, 1:].sum()])
    known = targets[(targets >= 0) & (targets < n_classes)]  # a loss may ignore labels such as -100
    by_class = (labels.bincount(minlength=n_classes) for labels in (targets[hits[:, 0]], known))
    return torch.cat([totals, *by_class])
