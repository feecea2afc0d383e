"""The one object through which a strategy sees data and losses, be they images or a user's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from models.description import ModelDescription
from models.structure.inputs import ModelInputs
from strategies.settings import ModelSettings, RunSettings
from strategies.tasks.evaluation import Evaluator
from strategies.training.objectives import Objective
from strategies.training.teachers import Teacher
from utilities.calls import Arguments
from utilities.data.loading import Data
from utilities.data.splits import Samples, Split, TrainingBatches
from utilities.errors import InputError

Loss = Callable[[Any, Any], Tensor]  # of a model and a batch
Metric = Callable[[Any], float]  # of a model; higher is better


@dataclass(frozen=True)
class Task(ABC):
    """A `model` argument is always the plain model, without gates or masks around it."""

    device: torch.device
    data: Data[Any]
    description: ModelDescription  # of the model that the run starts with
    steps_per_epoch: int
    loss: Loss | None = None  # the user's own
    metric: Metric | None = None

    is_classification: ClassVar[bool] = False  # known beforehand; own data may turn out to be one
    has_pixels: ClassVar[bool] = False  # then the inputs are bounded, and all of one size

    @property
    def images(self) -> Data:
        """The data, for a strategy that works on images alone."""
        raise InputError("This strategy needs a built-in data set or a folder of images.")

    @property
    @abstractmethod
    def has_classes(self) -> bool:
        """Whether any split has a class index for each sample."""

    @abstractmethod
    def example(self, model: nn.Module, n_samples: int = 1) -> Arguments:
        """Return inputs to trace the model on, or to count its cost on."""

    @abstractmethod
    def inputs(self, model: nn.Module) -> ModelInputs:
        """Return inputs of any batch size, on which an export is traced, checked and timed."""

    @abstractmethod
    def arguments(self, model: nn.Module, batch: Any) -> Arguments:
        """Return a batch's inputs without its labels, and with the positions that count."""

    @abstractmethod
    def labels(self, model: nn.Module, batch: Any) -> Tensor | None:
        """Return each sample's class, or None if the loss reads no such labels."""

    def batch_arguments(
        self, model: nn.Module, samples: Samples, batch_size: int
    ) -> Iterator[Arguments]:
        """Yield the `arguments` of a split's batches, in order."""
        return (self.arguments(model, batch) for batch in samples.evaluation_batches(batch_size))

    @abstractmethod
    def training_batches(
        self, settings: RunSettings, stream: str = "train", first_epoch: int = 0
    ) -> TrainingBatches:
        """Equal seeds and streams give equal batches under any strategy."""

    @abstractmethod
    def calibration_inputs(
        self, model: nn.Module, settings: RunSettings, n_batches: int
    ) -> Iterable[Arguments]:
        """Return the inputs of that many training batches, which may span several epochs."""

    @abstractmethod
    def calibration_samples(self, model: nn.Module, size: int, seed: int) -> Split:
        """Return at most `size` training samples for quantization, which takes one input tensor."""

    @abstractmethod
    def plain_batches(self, settings: RunSettings, seed: int, n_batches: int) -> list[Any]:
        """Return the start of a shuffled epoch, in chunks, as a user's function takes batches.
        The caller may change them.
        """

    @abstractmethod
    def plain_loss(self, settings: RunSettings) -> Loss:
        """Return the loss that evaluation measures, of a model and one of the `plain_batches`."""

    @abstractmethod
    def objective(
        self, model: nn.Module, settings: RunSettings, teacher: Teacher | None = None
    ) -> Objective:
        """Return what training minimises."""

    @abstractmethod
    def evaluator(self, settings: ModelSettings, stock_flops: int | None = None) -> Evaluator: ...

    @abstractmethod
    def check(self, model: nn.Module, settings: RunSettings, trains: bool) -> None:
        """Raise InputError now for what would fail during the run."""

    def n_trained_on(self, samples: Any) -> int:
        """Count the samples whose indices show them to be in the training split too."""
        return 0

    def unprunable(self, model: nn.Module) -> dict[str, str]:
        """Return the weights that stay whole unless the user asks, by key and with the reason."""
        return {}

    def fingerprint(self, model: nn.Module) -> str:
        """Hash all that the task adds to a run's result."""
        return self.data.fingerprint
