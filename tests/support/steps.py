"""One real update of a small float64 model, without a run around it."""

import torch
from torch import nn

from runners.loop.update import Updater
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from strategies.base import Context
from strategies.registry import STRATEGIES
from utilities.data.batch import Batch
from utilities.seeding import CPU, generator_for, seeded


def small_model(batch_norm=False, seed=0):
    with seeded(seed):
        middle = [nn.BatchNorm2d(3), nn.Dropout(0.3)] if batch_norm else []
        return nn.Sequential(
            nn.Conv2d(1, 3, 5), *middle, nn.Tanh(), nn.Flatten(), nn.Linear(48, 10)
        ).double()


def random_batch(size=7, n_copies=1):
    images = torch.randn(size * n_copies, 1, 8, 8, generator=generator_for(1), dtype=torch.float64)
    return Batch(images, torch.arange(size) % 10, torch.arange(size))


def settings_of(**given):
    plain = {"learning_rate": "(Constant, 1)", "momentum": 0, "weight_decay": 0}
    return resolve_job({"dataset": "digits", **plain, **given}).settings


def updater_of(model, **given):
    settings = settings_of(**given)
    task = prepare(settings)
    strategy = STRATEGIES[settings.strategy](
        settings, Context(model, task, task.evaluator(settings))
    )
    return Updater(strategy, strategy.stage(0), CPU)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def change(batch, **given):
    """What one update subtracts from all that trains (by default, the gradient); and the loss."""
    updater = updater_of(small_model(), **given)
    before = flat(updater.parameters)
    outcome, norm = updater.update(batch, 0)
    return before - flat(updater.parameters), outcome.loss.item(), norm
