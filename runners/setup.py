"""The device, data and model description that a command works with."""

import math
from dataclasses import dataclass

import torch

from models.description import ModelDescription
from strategies.settings import ModelSettings
from utilities import distributed
from utilities.data.loading import Data, load_data
from utilities.devices import DEFAULT_THREADS, select_device, set_determinism
from utilities.metrics.evaluation import Evaluator


@dataclass(frozen=True)
class Setup:
    device: torch.device
    data: Data
    description: ModelDescription
    steps_per_epoch: int

    def evaluator(self, settings: ModelSettings) -> Evaluator:
        return Evaluator(
            self.data,
            settings.forward_size,
            self.device,
            settings.goal_sparsity,
            settings.test_duplicates,
        )


def prepare(settings: ModelSettings) -> Setup:
    device = select_device(settings.device)
    set_determinism(settings.deterministic, device)
    torch.set_num_threads(settings.threads or DEFAULT_THREADS)
    data = distributed.main_first(lambda: load_data(settings, device, settings.num_workers))
    description = ModelDescription(
        arch=settings.arch,
        input_shape=data.info.input_shape,
        class_names=data.class_names,
        mean=settings.mean,
        std=settings.std,
    )
    return Setup(device, data, description, math.ceil(len(data.train) / settings.batch_size))
