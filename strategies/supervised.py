"""Estimating BatchNorm's statistics again on a task's training batches."""

from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from models.kernels.choice import Fused
from strategies.base import Context
from strategies.settings import RunSettings
from utilities.training.optimizers import training
from utilities.training.recalibration import batch_norms, recalibrate


def recalibrate_if_asked(settings: RunSettings, context: Context) -> None:
    if settings.recalibration.recalibrate_batches:
        _recalibrate(
            settings,
            context,
            settings.recalibration.recalibrate_batches,
            batch_norms(context.model),
        )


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
    inputs = context.task.calibration_inputs(context.model, settings, n_batches)
    recalibrate(Fused(context.model), inputs, settings.recalibration.recalibrate_momentum, norms)
