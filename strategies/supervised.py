"""The parts of a supervised stage, put together from the settings."""

from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from strategies.base import Context
from strategies.settings import RunSettings
from utilities.data.training_batches import TrainingBatches
from utilities.training.objectives import Classification
from utilities.training.optimizers import training
from utilities.training.recalibration import batch_norms, calibration_images, recalibrate
from utilities.training.teachers import Teacher


def training_batches(
    settings: RunSettings, context: Context, stream: str = "train", first_epoch: int = 0
) -> TrainingBatches:
    size, chunk_size = settings.batch_size, settings.chunk_size
    return TrainingBatches(
        context.data.train, size, settings.seed, settings, chunk_size, stream, first_epoch
    )


def objective(settings: RunSettings, context: Context, teacher: Teacher | None) -> Classification:
    return Classification(context.model, settings, settings.average_outputs, teacher)


def recalibrate_if_asked(settings: RunSettings, context: Context) -> None:
    if settings.recalibrate_batches:
        _recalibrate(settings, context, settings.recalibrate_batches, batch_norms(context.model))


def recalibrate_trained(
    settings: RunSettings, context: Context, optimizer: Optimizer, n_batches: int
) -> None:
    """Only the BatchNorm layers that train: a frozen one keeps its statistics."""
    with training(context.model, optimizer):
        norms = [norm for norm in batch_norms(context.model) if norm.training]
    if norms:
        _recalibrate(settings, context, n_batches, norms)


def _recalibrate(
    settings: RunSettings, context: Context, n_batches: int, norms: list[_BatchNorm]
) -> None:
    images = calibration_images(context.data.train, settings.forward_size, n_batches, settings.seed)
    recalibrate(context.model, images, settings.recalibrate_momentum, norms)
