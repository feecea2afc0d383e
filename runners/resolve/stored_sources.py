"""The sources on disk: a run, a weights file and an ONNX file.

This module finds them, says which settings they hand on, and checks that they suit the data.
"""

import json
import logging
import math
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import nn

from models.description import ModelDescription
from models.export.files import read_metadata
from models.export.registry import is_onnx
from models.loading.user_code import identifying_name, is_from_file, portable_name
from models.loading.weights import load_backbone, load_model, read_weights
from models.registry import LIVE
from runners.earlier_runs import had_class_folders
from runners.resolve import plugins
from runners.resolve.sources import Source
from runners.resolve.trust import refuse_unnamed_file
from strategies.base import SourceFacts, Strategy, Values
from strategies.settings import LOSS_CHANGING, CheckpointSettings, ModelSettings, RunSettings
from strategies.tasks.base import Task
from utilities.data.catalog import FOLDER, OWN, info_of, is_own
from utilities.data.folder.names import paired
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import listing
from utilities.schedules import RateHistory
from utilities.settings.common import LAYOUT_SETTINGS, ScheduleSettings
from utilities.snapshots import Snapshot, flattened
from utilities.store import CONFIG, DESCRIPTION, MODEL, VARIANTS, Run, Store
from utilities.tensors import Weights

logger = logging.getLogger("prunelab")

# The files that the code of the paper's authors writes for a trained model.
AUTHORS_HISTORY = "iteration-lr-dict.json"
AUTHORS_MODEL = "trained_model.pt"
AUTHORS_INITIAL_MODEL = "initial_model.pt"


class StoredSource(Source):
    path: Path

    @abstractmethod
    def weights(self) -> Weights: ...

    @abstractmethod
    def load(self, description: ModelDescription, device: torch.device) -> nn.Module: ...

    def model(self, task: Task) -> nn.Module:
        self.check_data(task)
        return self.load(task.description, task.device)

    def backbone(self, task: Task) -> tuple[nn.Module, bool]:
        self.check_input(task)
        stored, wanted = self.described(), task.description
        keeps_head = stored is None or stored.class_names == wanted.class_names
        return load_backbone(wanted, self.weights(), self.name, task.device, keeps_head)

    def check_input(self, task: Task) -> None:
        """Refuse images of another size. A model of the user's own data may take many sizes."""
        stored, shape = self.described(), task.description.input_shape
        if stored and not stored.has_own_data and stored.input_shape != shape:
            raise InputError(
                f"{self.name} takes images of {' x '.join(map(str, stored.input_shape))}. Leave "
                "--dataset, --image_size and --channels out."
            )

    def check_data(self, task: Task) -> None:
        """Check the task's input and its classes against the model's."""
        self.check_input(task)
        stored = self.described()
        if stored is None or stored.is_backbone or not stored.class_names:
            return
        own, wanted = stored.class_names, task.description.class_names
        pairs, is_folder = paired(wanted, own), task.data.info.name == FOLDER
        unknown = [name for name in wanted if name not in pairs]
        if (is_folder and unknown) or len(own) != len(wanted):
            remedy = "Check --dataset and --data_dir."
            if is_folder:
                remedy += " To pair the names, pass --class_map FOLDER=MODEL,FOLDER=MODEL."
            raise InputError(
                f"{self.name} tells {len(own)} classes apart ({listing(own)}), and this data set "
                f"has {len(wanted)}, among them {listing(unknown or wanted)}. {remedy}"
            )
        if own != wanted:
            logger.warning("%s was trained on other classes than this data set's.", self.name)


class RunSource(StoredSource):
    def __init__(self, run: Run) -> None:
        self.run, self.name, self.path = run, run.name, run.path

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
        """Name the run by its path, or within its store by its name, so that the store can move."""
        is_here = self.run.store_path == expanded_path(out_dir or "runs").resolve()
        place = self.name if is_here else str(self.path.absolute())
        return f"{place}/{self.run.variant}.safetensors" if self.run.variant else place

    def handed_on(self, strategy: type[Strategy[Any]], given: Values) -> dict[str, Any]:
        description, config = self.described(), self.run.config() | {"data_dir": self.data_dir()}
        for key in (key for key in ("arch", "dataset") if given.get(key) is None):
            refuse_unnamed_file(config[key], self.run, key)
            plugins.load_for_run(self.run, {key: config[key]})
        keys = (*strategy.inherited, *ScheduleSettings.model_fields)
        values = {key: config[key] for key in keys if key in config}
        if values["dataset"] == FOLDER and (own := values["data_dir"]):
            # --data_dir may name the parent of a directory that is called `folder`.
            named = given.get("data_dir") and expanded_path(given["data_dir"]).resolve()
            if named and Path(own).resolve() not in (named, named / FOLDER):
                values |= dict.fromkeys(LAYOUT_SETTINGS)  # they say nothing of another folder
            elif "class_folders" not in values and had_class_folders(own, description, given):
                values["class_folders"] = True
        return _for_other_data(strategy, values, description, given.get("dataset"))

    def refuse_contradictions(self, strategy: type[Strategy[Any]], stated: Values) -> None:
        config = self.run.config()
        facts = ["arch", *(ScheduleSettings.model_fields if config["learning_rate"] else ())]
        for key in (key for key in facts if stated.get(key) is not None and key in config):
            old, new = config[key], stated[key]
            has_moved = key == "arch" and (portable_name(new) == portable_name(old) or LIVE in old)
            if new != old and not has_moved:
                raise InputError(
                    f"--{key} describes the source, and {self.name} has {old}, not {new}. Leave "
                    f"--{key} out."
                )
        strategy.check_source(stated, config)
        old, new = info_of(config["dataset"]), info_of(stated["dataset"])
        differ = (old.input_shape, old.n_classes) != (new.input_shape, new.n_classes)
        # A folder and the user's own data are checked once they have been read.
        if differ and not strategy.takes_any_backbone and old.n_classes and new.n_classes:
            raise InputError(
                f"{self.name} was trained on {old.name}, whose images or classes differ from "
                f"{new.name}'s. Leave --dataset out."
            )

    def weights(self) -> Weights:
        return self.run.weights()

    def check_input(self, task: Task) -> None:
        self._warn_if_data_changed(task)
        super().check_input(task)

    def load(
        self, description: ModelDescription, device: torch.device, stock: nn.Module | None = None
    ) -> nn.Module:
        """Load the weights into `stock`, or without one into a newly built model."""
        model = load_model(description, self.weights(), self.name, device, stock=stock)
        trained_as = self.run.unseeded_identity()["settings"]["arch"]
        if stock is None and "@" in trained_as and identifying_name(description.arch) != trained_as:
            logger.warning(
                "%s has been edited since %s was trained, so the model may compute something else.",
                description.arch.rpartition(":")[0],
                self.name,
            )
        return model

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

    def unseeded_identity(self, digest: str, history: RateHistory | None) -> dict[str, Any]:
        return self.run.unseeded_identity()

    def may_have_seen_validation(self, task: Task) -> bool:
        """A run has not seen it if all its training was on this data's training split."""
        first, data = self.run.unseeded_identity(), task.data.fingerprint
        while first.get("data") == data and "source" in first:
            first = first["source"]
        return first.get("data") != data or "pretrained" in first["settings"]

    def _warn_if_data_changed(self, task: Task) -> None:
        data, dataset = task.data, self.run.config()["dataset"]
        if data.fingerprint in ("", self.run.provenance()["data"]["fingerprint"]):
            return
        if task.description.has_own_data:
            if is_from_file(dataset):
                logger.warning(
                    "This data, with its loss and metric, is not what %s was trained on, so its "
                    "figures may not compare with new ones.",
                    self.name,
                )
        # Without a training set the fingerprints do not compare, and another folder than the
        # run's is other data on purpose.
        elif data.train and data.directory and data.info.name == dataset:
            place = self.data_dir()
            if dataset != FOLDER or (place and data.directory.samefile(place)):
                leak = ", and it may have trained on images that now validate or test"
                logger.warning(
                    "The data in %s is not what %s was trained on. Its figures do not compare with "
                    "new ones%s.",
                    *(data.directory, self.name, "" if self.run.image_splits() else leak),
                )

    def _summary(self, settings: RunSettings, task: Task) -> Snapshot | None:
        """Return the run's measurements, if the new run would measure the same on the same data."""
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
        """Return the description, which most of the files that `export` writes have."""
        metadata = read_metadata(self.path)
        return metadata.description if metadata else None

    def reference(self, out_dir: str | Path | None) -> str:
        return str(self.path.absolute())

    def handed_on(self, strategy: type[Strategy[Any]], given: Values) -> dict[str, Any]:
        path = self.path
        if given.get("pretrained"):
            raise InputError(
                f"--pretrained and --checkpoint {path} both give the weights. Keep one."
            )
        if (metadata := read_metadata(path)) is None:
            return {}
        arch, values = metadata.description.arch, dict(metadata.settings)
        # A weights file never chooses code to run.
        if not is_from_file(arch):
            values["arch"] = arch
        elif given.get("arch") is None and not is_onnx(path):
            raise InputError(f"{path} was built by {arch}. Name that file's place with --arch.")
        if is_own(values.get("dataset", OWN)):
            values["dataset"] = None
        return _for_other_data(strategy, values, metadata.description, given.get("dataset"))

    def weights(self) -> Weights:
        return read_weights(self.path, self.use_ema)

    def load(self, description: ModelDescription, device: torch.device) -> nn.Module:
        return load_model(description, self.weights(), str(self.path), device)

    def history(self, settings: RunSettings, steps_per_epoch: int) -> RateHistory | None:
        if (path := self.path.with_name(AUTHORS_HISTORY)).is_file():
            return _authors_history(path, settings.training, steps_per_epoch)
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
    """An ONNX file can be measured, but not trained."""

    def handed_on(self, strategy: type[Strategy[Any]], given: Values) -> dict[str, Any]:
        """Add a placeholder for `--arch`, which own data demands and this file does not need."""
        dataset = given.get("dataset")
        stand_in = {"arch": f"{LIVE}OnnxModel"} if dataset and is_own(dataset) else {}
        return stand_in | super().handed_on(strategy, given)

    def runnable(self, task: Task) -> nn.Module:
        from models.export.onnx_model import OnnxModel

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


def named_source(given: Mapping[str, Any]) -> StoredSource | None:
    """Return what `--checkpoint` names, if it was given."""
    values = CheckpointSettings.parsed(given)
    if (reference := values.get("checkpoint")) is None:
        return None
    return source_at(reference, given.get("out_dir"), bool(values.get("use_ema")))


def source_at(reference: str, out_dir: str | None, use_ema: bool | None = None) -> StoredSource:
    """Find a source by its name or path. `use_ema` is None where that flag does not apply."""
    found = locate(reference, out_dir)
    if isinstance(found, Run) and use_ema:
        found = locate(str(found.path / "ema.safetensors"), out_dir)
    if isinstance(found, Run):
        return RunSource(found)
    if is_onnx(found) and use_ema:
        raise InputError(f"{found} has one set of weights. Leave --use_ema out.")
    return (OnnxSource if is_onnx(found) else FileSource)(found, use_ema)


def locate(reference: str, out_dir: str | None) -> Run | Path:
    """Find a run or a file. A run's own weights file gives the run, with its settings."""
    path, store = expanded_path(reference), Store(out_dir or "runs")
    is_in_a_run = path.name in (MODEL, *VARIANTS) and (
        Run(path.parent).started or not path.exists()
    )
    if is_in_a_run:
        run = Run(store.find(str(path.parent)).path, VARIANTS.get(path.name))
    elif files := [file for file in (path, path / AUTHORS_MODEL) if file.is_file()]:
        return files[0]
    else:
        run = store.find(reference)
    run.provenance()  # refuses another format
    if not run.finished:
        raise InputError(
            f"{run.name} has not finished. Resume it with --config {run.path / CONFIG}."
        )
    if run.variant and run.variant not in run.result():
        raise InputError(f"{run.name} has no {path.name}; see --ema_decay and --keep_best.")
    return run


def _for_other_data(
    strategy: type[Strategy[Any]],
    values: dict[str, Any],
    description: ModelDescription,
    dataset: str | None,
) -> dict[str, Any]:
    """If the data set changes, keep the model's input, and drop how the old data was read."""
    if dataset is None or portable_name(dataset) == portable_name(values.get("dataset") or ""):
        return values
    values |= dict.fromkeys(("data_dir", "flips", "pixel_range", *LAYOUT_SETTINGS))
    values["crop_share"] = description.crop_share if info_of(dataset).streamed else None
    if description.has_own_data:
        return values | {"mean": None, "std": None}
    if strategy.takes_any_backbone or FOLDER in (dataset, values.get("dataset")):
        values["channels"], values["image_size"], _ = description.input_shape
    return values


def _authors_history(path: Path, settings: ScheduleSettings, steps_per_epoch: int) -> RateHistory:
    """Read the authors' record of the rates, which says nothing of epochs or warm-up."""
    try:
        by_step = json.loads(path.read_bytes())
        rates = tuple(float(by_step[str(step + 1)]) for step in range(len(by_step)))
        if not (all(0 <= rate < math.inf for rate in rates) and max(rates) > 0):
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f'{path} should hold the rate of each step: {{"1": RATE, "2": RATE, ...}}. Restore '
            "it, or remove it and give --learning_rate and --n_epochs."
        ) from None
    n_epochs = settings.n_epochs or len(rates) // steps_per_epoch
    if not n_epochs or len(rates) % (settings.n_epochs or steps_per_epoch):
        raise InputError(
            f"The {len(rates):,} steps in {path} do not make whole epochs. Give the --n_epochs "
            "that the model was trained for."
        )
    n_epochs_warmup = settings.n_epochs_warmup
    if rates[0] == 0 and not n_epochs_warmup:
        n_epochs_warmup, rest = divmod(rates.index(max(rates)), len(rates) // n_epochs)
        if rest:
            raise InputError(f"{path} begins with a warm-up. Give its length as --n_epochs_warmup.")
    if n_epochs_warmup >= n_epochs:
        raise InputError(f"--n_epochs_warmup leaves nothing of the {n_epochs} epochs in {path}.")
    if settings.learning_rate is not None:
        logger.info("The rate history comes from %s, not from --learning_rate.", path)
    return RateHistory(rates, n_epochs, n_epochs_warmup)
