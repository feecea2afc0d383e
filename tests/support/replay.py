"""The reference traces' 6-5-3 network and fixed batches, run through the real trainer."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from models.description import ModelDescription
from runners.loop.monitor import Journal
from runners.loop.trainer import Trainer
from runners.resolve.jobs import resolve_job
from strategies.base import Context, SourceFacts
from strategies.registry import STRATEGIES
from strategies.tasks.evaluation import Evaluator
from strategies.tasks.images import ImageTask
from tests.support import reference
from utilities.data.batch import Batch
from utilities.data.catalog import DatasetInfo
from utilities.data.loading import Data
from utilities.data.splits import Split
from utilities.seeding import CPU
from utilities.store import Run
from utilities.terminal.progress import Progress
from utilities.tracking import Tracker

TRACES = reference("strategies")
INFO = DatasetInfo("reference", (6,), 3, (56, 56))


def doubles(values):
    return torch.tensor(values, dtype=torch.float64)


class FixedBatches(Split):
    def __init__(self):
        self.all = [
            Batch(doubles(b["x"]), torch.tensor(b["y"]), torch.arange(8)) for b in TRACES["batches"]
        ]
        super().__init__(torch.cat([batch.targets for batch in self.all]), INFO, None)

    def _batches(self, indices, batch_size, seed, start, *options):
        return iter(self.all[start:])

    _pixels = None


def network(weights, biases=None):
    has_bias = biases is not None
    model = nn.Sequential(nn.Linear(6, 5, has_bias), nn.ReLU(), nn.Linear(5, 3, has_bias)).double()
    for number, layer in enumerate(model[::2]):
        layer.weight.data = doubles(weights[number])
        if has_bias:
            layer.bias.data = doubles(biases[number])
    return model


def replay(config, model):
    """Train `model` in place. Returns the strategy, per-step records and the snapshots."""
    settings = resolve_job({**config, "dataset": "digits", "batch_size": 8}).settings
    split = FixedBatches()
    data = Data(split, split, split, INFO, ("a", "b", "c"), "", None, "reference")
    description = ModelDescription(
        arch="", input_shape=INFO.input_shape, class_names=data.class_names, mean=(), std=()
    )
    task = ImageTask(CPU, data, description, steps_per_epoch=7)
    context = Context(
        model, task, Evaluator(data, 8, CPU), SourceFacts(history=settings.history(7))
    )
    steps = defaultdict(list)

    class Recording(STRATEGIES[settings.strategy]):
        def stage(self, index):
            stage = super().stage(index)

            def objective(module, batch):
                outcome = stage.objective(module, batch)
                steps["lr"].append(stage.optimizer.param_groups[0]["lr"])
                steps["loss"].append(outcome.loss.item())
                return outcome

            return replace(stage, objective=objective)

    strategy, run = Recording(settings, context), Run(Path())
    journal = Journal(run, Tracker(settings, run))
    Trainer(strategy, journal, Progress(0), CPU).train()
    return strategy, steps, journal.snapshots
