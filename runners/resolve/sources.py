"""What a source is: the trained model that a command starts from, wherever it lies.

`stored_sources.py` has the sources on disk.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from pickle import PicklingError
from typing import Any

import torch
from torch import nn

from models.description import ModelDescription, build_model
from models.loading.hubs import card
from models.registry import LIVE
from models.structure.layers import effective_weights
from models.structure.reparametrizations import fold_foreign_masks
from strategies.base import SourceFacts, Strategy, Values
from strategies.pruning.masks import blank_weights
from strategies.pruning.options import layers_of
from strategies.settings import ModelSettings, RunSettings
from strategies.tasks.base import Task
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.schedules import RateHistory
from utilities.snapshots import Snapshot
from utilities.tensors import Weights, weights_sha256


class Source(ABC):
    """A source gives a run its trained model, and the settings and history that come with it.

    The methods come in the order of their use. Their defaults suit weights without a record.
    """

    name: str

    def described(self) -> ModelDescription | None:
        return None

    def made_by(self) -> str | None:
        """Return the strategy that made the model, if that is known."""
        return None

    def n_outputs(self) -> int | None:
        """Count the outputs of a model without a description, if that needs no building."""
        return None

    def data_dir(self) -> str | None:
        """Return the place of the data that the model was trained on, if that is known."""
        return None

    def reference(self, out_dir: str | Path | None) -> str | None:
        """Return the value of `--checkpoint` that finds this source again."""
        return None

    def require_float_classifier(self, user: str) -> None:
        """Refuse a quantized model or a bare backbone. `user` names what would start from it."""
        if not (description := self.described()):
            return
        if description.quantization:
            raise InputError(
                f"{self.name} is quantized, and {user} starts from a float model. Name the run "
                "that it was made from."
            )
        refuse_backbone(self.name, description, user)

    def handed_on(self, strategy: type[Strategy[Any]], given: Values) -> dict[str, Any]:
        """Return the settings that follow from the source, unless others are given."""
        return {}

    def refuse_contradictions(self, strategy: type[Strategy[Any]], stated: Values) -> None:
        """Raise InputError if the settings say something of the source that is not so."""

    @abstractmethod
    def model(self, task: Task) -> nn.Module:
        """Return a model that the caller may change, on the task's device."""

    def backbone(self, task: Task) -> tuple[nn.Module, bool]:
        """Return the model with a head for the task's classes, and whether that is its own head."""
        return self.model(task), self.n_outputs() in (None, len(task.description.class_names))

    def runnable(self, task: Task) -> nn.Module:
        """Return the module that `evaluate` scores."""
        return self.model(task)

    def weighed(
        self, model: nn.Module, settings: ModelSettings, task: Task
    ) -> tuple[str, Snapshot]:
        """Return the hash and the metrics of the `runnable` model's weights."""
        return weights_sha256(model.state_dict()), task.evaluator(settings).snapshot(model)

    def facts(self, model: nn.Module, settings: RunSettings, task: Task) -> SourceFacts:
        """Return the masks and the rate history. Without stored masks, the zeros stand for them."""
        masks = {key: weight != 0 for key, weight in effective_weights(model).items()}
        for key in blank_weights(model) if layers_of(settings) else ():
            masks[key] = ~masks[key]
        return SourceFacts(masks, self.history(settings, task.steps_per_epoch))

    def history(self, settings: RunSettings, steps_per_epoch: int) -> RateHistory | None:
        training = settings.training
        is_described = training.learning_rate is not None and training.n_epochs is not None
        return settings.history(steps_per_epoch) if is_described else None

    def early_weights(self, epoch: int, task: Task) -> Weights:
        raise InputError(f"{self.name} comes without earlier weights. Leave --rewind_epoch out.")

    @abstractmethod
    def place(self) -> dict[str, str]:
        """Say where the source lies, for the provenance."""

    def unseeded_identity(self, digest: str, history: RateHistory | None) -> dict[str, Any]:
        """Return what determines the weights, apart from seeds. `digest` is their hash."""
        return {"weights_sha256": digest, "history": history and hash_value(vars(history))}

    def may_have_seen_validation(self, task: Task) -> bool:
        return True


@dataclass(frozen=True)
class Hub(Source):
    """A hub source is the published weights that `--pretrained` loads."""

    name: str

    def n_outputs(self) -> int:
        return card(self.name).n_classes

    def model(self, task: Task) -> nn.Module:
        return build_model(task.description, device=task.device, pretrained=True)

    def place(self) -> dict[str, str]:
        return {"hub": self.name}


class LiveSource(Source):
    """A live source is a model that was passed to a function. Only its copies are ever run."""

    def __init__(self, model: nn.Module) -> None:
        self.name, self.original = f"{LIVE}{type(model).__qualname__}", model

    @property
    def device(self) -> torch.device:
        return next(self.original.parameters()).device

    def copy(self) -> nn.Module:
        try:
            model = copy_of(self.original)
        except (RuntimeError, TypeError, PicklingError) as error:
            raise InputError(
                f"The model cannot be copied ({str(error).partition('.')[0]}). Keep no open files "
                "or activations in it."
            ) from error
        model.zero_grad()
        fold_foreign_masks(model)
        return model

    def model(self, task: Task) -> nn.Module:
        return self.copy().to(task.device)

    def place(self) -> dict[str, str]:
        return {"live": self.name}


def refuse_backbone(name: str, description: ModelDescription, user: str) -> None:
    if description.is_backbone:
        raise InputError(
            f"{name} is a backbone without a head, and {user} takes a classifier. Make one of it "
            "with --strategy LinearProbe."
        )
