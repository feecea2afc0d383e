"""The sources that were saved: a run, a weights file and an ONNX file."""

import logging
from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from pydantic import ValidationError
from torch import nn

from models.description import ModelDescription
from models.export.metadata import read_metadata
from models.loading.user_file import identifying_name, is_from_file
from models.loading.weights import load_backbone, load_model
from models.registry import LIVE, canonical_arch
from runners.resolve import inheritance, trust
from runners.resolve.authors_files import AUTHORS_HISTORY, AUTHORS_INITIAL_MODEL, read_history
from runners.resolve.source_data import check_classes, check_input, warn_if_data_changed
from runners.resolve.sources import Source
from strategies.base import SourceFacts
from strategies.planning import Planning, Values
from strategies.settings import LOSS_CHANGING, ModelSettings, RunSettings
from strategies.tasks.base import Task
from utilities.data.catalog import is_own
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.schedules import RateHistory
from utilities.snapshots import Snapshot, flattened
from utilities.store.logits import Recording, read_logits
from utilities.store.run import DESCRIPTION, Run
from utilities.store.weights import read_weights
from utilities.tensors import Weights

logger = logging.getLogger("prunelab")


class StoredSource(Source):
    @abstractmethod
    def weights(self) -> Weights: ...

    @abstractmethod
    def load(self, description: ModelDescription, device: torch.device) -> nn.Module: ...

    @abstractmethod
    def teacher(
        self, description: ModelDescription, settings: RunSettings, device: torch.device
    ) -> nn.Module:
        """The model, for `--teacher`."""

    def recorded_logits(self, task: Task) -> Recording | None:
        return None

    def check_input(self, task: Task) -> None:
        check_input(self.name, self.described(), task)

    def check_data(self, task: Task) -> None:
        self.check_input(task)
        check_classes(self.name, self.described(), task)

    def model(self, task: Task) -> nn.Module:
        self.check_data(task)
        return self.load(task.description, task.device)

    def backbone(self, task: Task) -> tuple[nn.Module, bool]:
        self.check_input(task)
        stored, wanted = self.described(), task.description
        keeps_head = stored is None or stored.class_names == wanted.class_names
        return load_backbone(wanted, self.weights(), self.name, task.device, keeps_head)


class RunSource(StoredSource):
    def __init__(self, run: Run) -> None:
        self.run, self.name, self.path = run, run.name, run.path

    if not TYPE_CHECKING:  # in release 0.1, a job's source was the run itself

        def __getattr__(self, name: str) -> Any:
            return getattr(object.__getattribute__(self, "run"), name)

    def described(self) -> ModelDescription:
        try:
            return ModelDescription.model_validate(self.run.description())
        except ValidationError:
            raise InputError(
                f"{self.path / DESCRIPTION} is damaged, or from a later prunelab. Restore it, or "
                "update."
            ) from None

    def made_by(self) -> str:
        return str(self.run.config()["strategy"])

    def data_dir(self) -> str | None:
        return self.run.data_dir()

    def reference(self, out_dir: str | Path | None) -> str:
        """Within its store it goes by name, so that the store can move."""
        is_here = self.run.store_path == expanded_path(out_dir or "runs").resolve()
        place = self.name if is_here else str(self.path.absolute())
        return f"{place}/{self.run.variant}.safetensors" if self.run.variant else place

    def handed_on(self, strategy: type[Planning[Any]], given: Values) -> dict[str, Any]:
        return inheritance.from_run(strategy, self.run, self.described(), given)

    def refuse_contradictions(self, strategy: type[Planning[Any]], stated: Values) -> None:
        inheritance.refuse_contradictions(strategy, stated, self.run)

    def weights(self) -> Weights:
        return self.run.weights()

    def check_input(self, task: Task) -> None:
        warn_if_data_changed(self.run, task)
        super().check_input(task)

    def load(
        self, description: ModelDescription, device: torch.device, stock: nn.Module | None = None
    ) -> nn.Module:
        """`stock` takes the place of a newly built model."""
        model = load_model(description, self.weights(), self.name, device, stock=stock)
        trained_as = self.run.recipe()["settings"]["arch"]
        if stock is None and "@" in trained_as and identifying_name(description.arch) != trained_as:
            logger.warning(
                "%s has been edited since %s was trained, so the model may compute something else.",
                description.arch.rpartition(":")[0],
                self.name,
            )
        return model

    def teacher(
        self, description: ModelDescription, settings: RunSettings, device: torch.device
    ) -> nn.Module:
        if settings.loss.teacher_arch:
            raise InputError(f"{self.name} knows its architecture. Leave --teacher_arch out.")
        trust.refuse_unnamed_file(description.arch, self.run)
        return self.load(description, device)

    def facts(self, model: nn.Module, settings: RunSettings, task: Task) -> SourceFacts:
        if self.run.variant:  # only a run's final model has masks and measurements
            return super().facts(model, settings, task)
        history = self.history(settings, task.steps_per_epoch)
        return SourceFacts(self.run.masks(), history, self._summary(settings, task))

    def history(self, settings: RunSettings, steps_per_epoch: int) -> RateHistory | None:
        return self.run.history() or super().history(settings, steps_per_epoch)

    def early_weights(self, epoch: int, task: Task) -> Weights:
        if not self.run.has_epoch_weights(epoch):
            how = f" with --keep_epochs [{epoch}], or leave --checkpoint out" if epoch else ""
            raise InputError(
                f"{self.name} comes without the weights of epoch {epoch}. Start from a run that "
                f"trained from scratch{how}."
            )
        weights = self.run.epoch_weights(epoch)
        return load_model(task.description, weights, self.name, task.device).state_dict()

    def place(self) -> dict[str, str]:
        return {"run": self.name}

    def recipe(self, digest: str, history: RateHistory | None) -> dict[str, Any]:
        return self.run.recipe()

    def may_have_seen_validation(self, task: Task) -> bool:
        """Not if its whole training was on this data's training split."""
        recipe = self.run.recipe()
        while recipe.get("data") == task.data.fingerprint and "source" in recipe:
            recipe = recipe["source"]
        return recipe.get("data") != task.data.fingerprint or "pretrained" in recipe["settings"]

    def _summary(self, settings: RunSettings, task: Task) -> Snapshot | None:
        """The run's own measurements, if this run would measure the same on the same data."""
        result, provenance = self.run.result(), self.run.provenance()
        is_comparable = (
            provenance["data"]["identity"] == task.data.identity != ""
            and result["config"].get("test_duplicates", 1) == settings.data.test_duplicates
            and result["config"].get("scoring", True)
            and settings.monitoring.scoring
            and not any(key in provenance["recipe"]["settings"] for key in LOSS_CHANGING)
            and provenance["source"] is None
            and result.keys() & {"trained", "phases"} == {"trained"}
        )
        return flattened(result["trained"]) | flattened(result["final"]) if is_comparable else None


class FileSource(StoredSource):
    def __init__(self, path: Path, use_ema: bool | None = None) -> None:
        self.path, self.name, self.use_ema = path, path.name, use_ema

    def described(self) -> ModelDescription | None:
        """Most of what `export` writes has a description."""
        metadata = read_metadata(self.path)
        return metadata.description if metadata else None

    def reference(self, out_dir: str | Path | None) -> str:
        return str(self.path.absolute())

    def handed_on(self, strategy: type[Planning[Any]], given: Values) -> dict[str, Any]:
        return inheritance.from_file(strategy, self.path, given)

    def weights(self) -> Weights:
        return read_weights(self.path, self.use_ema)

    def load(self, description: ModelDescription, device: torch.device) -> nn.Module:
        return load_model(description, self.weights(), str(self.path), device)

    def recorded_logits(self, task: Task) -> Recording | None:
        return read_logits(self.path, task.data.identity)

    def teacher(
        self, description: ModelDescription, settings: RunSettings, device: torch.device
    ) -> nn.Module:
        # A weights file never chooses code to run.
        own = settings.arch if is_from_file(description.arch) else description.arch
        trust.remember(arch := canonical_arch(settings.loss.teacher_arch or own))
        description = description.model_copy(update={"arch": arch})
        return load_model(description, self.weights(), str(self.path), device, "teacher_arch")

    def history(self, settings: RunSettings, steps_per_epoch: int) -> RateHistory | None:
        if (path := self.path.with_name(AUTHORS_HISTORY)).is_file():
            return read_history(path, settings.training, steps_per_epoch)
        return super().history(settings, steps_per_epoch)

    def early_weights(self, epoch: int, task: Task) -> Weights:
        if epoch or not (path := self.path.with_name(AUTHORS_INITIAL_MODEL)).is_file():
            raise InputError(
                f"{self.name} comes without the weights of epoch {epoch}. A weights file can only "
                f"be rewound to epoch 0, with {AUTHORS_INITIAL_MODEL} beside it."
            )
        return FileSource(path).model(task).state_dict()

    def place(self) -> dict[str, str]:
        return {"file": str(self.path.absolute())}


class OnnxSource(FileSource):
    """It can be measured, and not trained."""

    def handed_on(self, strategy: type[Planning[Any]], given: Values) -> dict[str, Any]:
        """The user's own data has no default architecture, and this file needs none."""
        dataset = given.get("dataset")
        stand_in = {"arch": f"{LIVE}OnnxModel"} if dataset and is_own(dataset) else {}
        return stand_in | super().handed_on(strategy, given)

    def runnable(self, task: Task) -> nn.Module:
        from models.export.onnx_file import OnnxModel

        self.check_data(task)
        model = OnnxModel.read(self.path)
        example = task.example(model)
        if task.has_pixels:
            model.check_fit(task.description.input_shape, len(task.data.class_names))
        elif not model.takes(*example.positional, **example.keywords):
            raise InputError(f"{self.name} takes inputs of other sizes. Check --dataset.")
        return model

    def weighed(self, model: Any, settings: ModelSettings, task: Task) -> tuple[str, Snapshot]:
        return model.digest, model.weight_counts()
