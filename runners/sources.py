"""The trained model that a command starts from: a stored run, or a weights file."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from models.description import ModelDescription
from models.loading import load_model
from runners.setup import Setup
from strategies.base import Source
from strategies.settings import PretrainedSettings
from utilities.errors import InputError
from utilities.metrics.layers import prunable_weights
from utilities.metrics.snapshots import Snapshot, flattened
from utilities.store.run import MODEL, Run
from utilities.store.store import Store
from utilities.store.weights import read_weights
from utilities.tensors import Weights
from utilities.training.history import RateHistory

logger = logging.getLogger("prunelab")

StoredSource = Run | Path

AUTHORS_HISTORY = "iteration-lr-dict.json"
AUTHORS_MODEL = "trained_model.pt"
AUTHORS_INITIAL_MODEL = "initial_model.pt"


def locate_source(given: Mapping[str, Any]) -> StoredSource | None:
    """What `--checkpoint` names, if it was given."""
    if given.get("checkpoint") is None:
        return None
    reference = str(given["checkpoint"])
    path = Path(reference).expanduser()
    if path.name == MODEL and Run(path.parent).started:
        reference = str(path.parent)
    elif files := [file for file in (path, path / AUTHORS_MODEL) if file.is_file()]:
        return files[0]
    run = Store(str(given.get("out_dir") or "runs")).find(reference)
    run.provenance()
    if not run.finished:
        raise InputError(
            f"{run.name} has not finished. Resume it with --config {run.path / 'config.yaml'}."
        )
    return run


def load_source_model(source: StoredSource, setup: Setup) -> nn.Module:
    description = setup.description
    if isinstance(source, Path):
        return load_model(description, read_weights(source), str(source), setup.device)
    stored = ModelDescription.model_validate(source.description())
    if stored.class_names != description.class_names:
        logger.warning("%s was trained on other classes than this data set's.", source.name)
    return load_model(description, source.weights(), source.name, setup.device)


def describe_source(
    source: StoredSource, model: nn.Module, settings: PretrainedSettings, setup: Setup
) -> Source:
    steps_per_epoch = setup.steps_per_epoch
    epoch = settings.source_epoch()
    early = None if epoch is None else _early_weights(source, epoch, setup)
    if isinstance(source, Run):
        history = source.history() or _rebuilt_history(settings, steps_per_epoch)
        return Source(source.masks(), history, _summary(source, setup), early)
    if (path := source.with_name(AUTHORS_HISTORY)).is_file():
        history = _read_history(path, settings, steps_per_epoch)
    else:
        history = _rebuilt_history(settings, steps_per_epoch)
    # A file has no masks, so its zeros stand for them.
    masks = {key: weight != 0 for key, weight in prunable_weights(model).items()}
    return Source(masks, history, early_weights=early)


def _early_weights(source: StoredSource, epoch: int, setup: Setup) -> Weights:
    if isinstance(source, Run):
        path = source.epoch_weights_path(epoch)
        remedy = "Start from a run that trained from scratch"
        remedy += f" with --keep_epochs [{epoch}], or leave --checkpoint out." if epoch else "."
    else:
        path = source.with_name(AUTHORS_INITIAL_MODEL)
        remedy = f"A weights file can only be rewound to epoch 0, with {path.name} beside it."
    if not path.is_file() or (isinstance(source, Path) and epoch):
        raise InputError(f"{source.name} comes without the weights of epoch {epoch}. {remedy}")
    return load_source_model(path, setup).state_dict()


def _summary(run: Run, setup: Setup) -> Snapshot | None:
    """The run's own measurements, if it ended its training on the data that this run sees."""
    result = run.result()
    if run.provenance()["data"]["identity"] != setup.data.identity or "phases" in result:
        return None
    return flattened(result["trained"]) | flattened(result["final"])


def _rebuilt_history(settings: PretrainedSettings, steps_per_epoch: int) -> RateHistory | None:
    if settings.learning_rate is None or settings.n_epochs is None:
        return None
    return settings.history(steps_per_epoch)


def _read_history(path: Path, settings: PretrainedSettings, steps_per_epoch: int) -> RateHistory:
    """The authors' record of the rates, which says nothing of epochs or warm-up."""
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
