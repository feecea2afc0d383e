"""Estimating BatchNorm's running statistics again, for weights that have changed under them."""

from collections.abc import Iterable

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim import Optimizer

from models.kernels.choice import FusedPasses
from strategies.base import Context
from strategies.settings import RunSettings
from strategies.training.optimizers import training
from utilities.calls import Inputs
from utilities.modes import evaluating


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


def recalibrate(
    model: nn.Module,
    batches: Iterable[Inputs],
    momentum: float | None = None,
    norms: list[_BatchNorm] | None = None,
) -> None:
    """Without `momentum`, the statistics are reset and averaged. Dropout stays off."""
    norms = norms or batch_norms(model)
    momenta, run = [norm.momentum for norm in norms], FusedPasses(model)
    with evaluating(model):
        try:
            for norm in norms:
                norm.train()
                norm.momentum = momentum
                if momentum is None:
                    norm.reset_running_stats()
            for inputs in batches:
                run(inputs)
        finally:
            for norm, original in zip(norms, momenta, strict=True):
                norm.momentum = original


def recalibrate_if_asked(settings: RunSettings, context: Context) -> None:
    if n_batches := settings.recalibration.recalibrate_batches:
        _on_training_data(settings, context, n_batches, batch_norms(context.model))


def recalibrate_trained(
    settings: RunSettings, context: Context, optimizer: Optimizer, n_batches: int
) -> None:
    """Recalibrate only the BatchNorm layers that train: a frozen one keeps its statistics."""
    with training(context.model, optimizer):
        norms = [norm for norm in batch_norms(context.model) if norm.training]
    if norms:
        _on_training_data(settings, context, n_batches, norms)


def _on_training_data(
    settings: RunSettings, context: Context, n_batches: int, norms: list[_BatchNorm]
) -> None:
    inputs = context.task.calibration_inputs(context.model, settings, n_batches)
    recalibrate(context.model, inputs, settings.recalibration.recalibrate_momentum, norms)
