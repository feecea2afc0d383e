"""The parts of a supervised stage, put together from the settings."""

from strategies.base import Context
from strategies.settings import RunSettings
from utilities.data.training_batches import TrainingBatches
from utilities.training.objectives import Classification
from utilities.training.recalibration import calibration_images, recalibrate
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
    if n_batches := settings.recalibrate_batches:
        images = calibration_images(
            context.data.train, settings.forward_size, n_batches, settings.seed
        )
        recalibrate(context.model, images, settings.recalibrate_momentum)
