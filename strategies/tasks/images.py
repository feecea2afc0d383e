"""Image classification, on a built-in data set or a folder."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from models.structure.inputs import ModelInputs, example_image
from strategies.representation.features import BackboneEvaluator
from strategies.settings import ModelSettings, RunSettings
from strategies.tasks.base import Loss, Task
from strategies.tasks.evaluation import Evaluator
from strategies.training.objectives import Classification
from strategies.training.teachers import Teacher
from utilities import distributed
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.data.augmentation import INPUT
from utilities.data.batch import Batch
from utilities.data.loading import Data
from utilities.data.splits import Split, TrainingBatches, calibration_images
from utilities.errors import InputError
from utilities.modes import evaluating
from utilities.names import suggestion
from utilities.seeding import forked


@dataclass(frozen=True)
class ImageTask(Task):
    data: Data

    is_classification = has_pixels = has_classes = True

    @property
    def images(self) -> Data:
        return self.data

    def example(self, model: nn.Module, n_samples: int = 1) -> Arguments:
        return example_image(model, self.data.info.input_shape, n_samples)

    def inputs(self, model: nn.Module) -> ModelInputs:
        return ModelInputs.noise(self.data.info.input_shape)

    def training_batches(
        self, settings: RunSettings, stream: str = "train", first_epoch: int = 0
    ) -> TrainingBatches:
        size, chunk_size = settings.data.batch_size, settings.data.chunk_size
        train, seed, augmentation = self.data.train, settings.seed, settings.augmentation
        return TrainingBatches(train, size, seed, augmentation, chunk_size, stream, first_epoch)

    def arguments(self, model: nn.Module, batch: Batch) -> Arguments:
        return Arguments((batch.images,))

    def labels(self, model: nn.Module, batch: Batch) -> Tensor:
        return batch.targets

    def calibration_inputs(
        self, model: nn.Module, settings: RunSettings, n_batches: int
    ) -> Iterable[Arguments]:
        size = settings.data.forward_size
        batches = calibration_images(self.data.train, size, n_batches, settings.seed)
        return (Arguments((images,)) for images in batches)

    def calibration_samples(self, model: nn.Module, size: int, seed: int) -> Split:
        return self.data.train.balanced_subset(size, seed)

    def plain_batches(self, settings: RunSettings, seed: int, n_batches: int) -> list[Any]:
        epoch = self.data.train.plain().training_batches(settings.data.batch_size, seed)
        batches, size = itertools.islice(epoch, n_batches), settings.data.chunk_size
        return [(chunk.images, chunk.targets) for b in batches for chunk in b.chunks(size)]

    def plain_loss(self, settings: RunSettings) -> Loss:
        return lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1])

    def objective(
        self, model: nn.Module, settings: RunSettings, teacher: Teacher | None = None
    ) -> Classification:
        return Classification(model, settings.loss, settings.augmentation.average_outputs, teacher)

    def evaluator(self, settings: ModelSettings, stock_flops: int | None = None) -> Evaluator:
        return (BackboneEvaluator if self.description.is_backbone else Evaluator)(
            self.data,
            settings.data.forward_size,
            self.device,
            settings.goal_sparsity,
            settings.data.test_duplicates,
            stock_flops or self.description.stock_flops,
            self.description.stock_attention,
        )

    def check(self, model: nn.Module, settings: RunSettings, trains: bool) -> None:
        image = torch.zeros(1, *self.description.input_shape, device=self.device)
        for site in sorted(set(settings.augmentation.mixup_sites) - {INPUT}):
            _check_mixup_site(model, site, image)
        _check_smallest_batch(model, settings, len(self.data.train), image)


def _check_mixup_site(model: nn.Module, site: str, image: Tensor) -> None:
    modules = dict(model.named_modules())
    if site not in modules:
        raise InputError(
            f"--mixup_sites: the model has no module {site!r}.{suggestion(site, modules)}"
        )
    outputs: list[object] = []
    with (
        evaluating(model),
        modules[site].register_forward_hook(lambda *call: outputs.append(call[2])),
    ):
        model(image)
    if len(outputs) != 1 or not isinstance(outputs[0], Tensor) or len(outputs[0]) != 1:
        raise InputError(
            f"--mixup_sites: {site} must run once in a forward pass, and give one tensor with a "
            "row for each image. Choose another module."
        )


def _check_smallest_batch(
    model: nn.Module, settings: RunSettings, n_images: int, image: Tensor
) -> None:
    """BatchNorm cannot train on one value per channel, which might show only at an epoch's end."""
    batches = (min(settings.data.batch_size, n_images), n_images % settings.data.batch_size)
    n_processes, chunk = distributed.size(), settings.data.forward_size
    parts = (part for size in batches for part in (size // n_processes, -(-size // n_processes)))
    if all((size % chunk or chunk) != 1 for size in parts if size):
        return
    try:
        with forked(image.device), torch.no_grad():
            copy_of(model).train()(image)
    except ValueError:
        flag = "chunk_size" if settings.data.chunk_size else "batch_size"
        raise InputError(
            f"--{flag} {chunk} leaves a batch of one image, on which {settings.arch}'s BatchNorm "
            f"cannot train. Try {chunk + 1}."
        ) from None
