"""What can only be refused once the model and the data are known, but before any training."""

from torch import nn

from models.structure.layers import prunable_weights
from runners.resolve.lengths import stages_of
from strategies.registry import STRATEGIES
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.training.optimizers import parameter_groups
from strategies.training.recalibration import batch_norms
from utilities import distributed
from utilities.errors import InputError


def check_fit(model: nn.Module, settings: RunSettings, task: Task) -> None:
    if settings.data.batch_size < distributed.size():
        raise InputError(
            f"--batch_size {settings.data.batch_size} is shared by {distributed.size()} processes. "
            "Raise it, or start fewer."
        )
    if not prunable_weights(model):
        raise InputError(
            f"{settings.arch} has no convolution, linear or recurrent weight to prune."
        )
    trains = any(stage.n_epochs for stage in stages_of(settings))
    if any(parameter.requires_grad for parameter in model.parameters()):
        parameter_groups(model, settings.optimization, model, set())
    elif trains:
        raise InputError("All parameters of the model are frozen. Call requires_grad_() on it.")
    if settings.recalibration.recalibrate_batches and not batch_norms(model):
        raise InputError(f"{settings.arch} has no BatchNorm. Leave --recalibrate_batches out.")
    task.check(model, settings, trains)
    first = STRATEGIES[settings.strategy].first_stage(settings)
    if settings.loss.distill and not first.loss.distill:  # BIMP's dense stage has no teacher
        task.check(model, first, trains)
