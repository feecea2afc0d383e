"""The user's own data: passed to a function, or returned by `--dataset FILE.py:FACTORY`."""

import functools
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from models.loading import user_code
from models.loading.user_code import FACTORY_DATA
from strategies.base import Strategy, Values
from strategies.settings import ModelSettings
from strategies.tasks.base import Loss, Metric
from utilities import distributed
from utilities.data.catalog import DATASET_FACTORIES, DATASETS, OWN
from utilities.data.own_split import OwnSplit
from utilities.errors import InputError, RunError, memory_advice, users_line
from utilities.files import expanded_path
from utilities.names import suggestion
from utilities.seeding import all_forked, reseed_all
from utilities.settings.common import LAYOUT_SETTINGS, AugmentationSettings

# These say how to read and augment images, which the user's own data does by itself.
IMAGE_SETTINGS = (
    *("mean", "std", "image_size", "channels", "crop_share", "interpolation", "flips"),
    *("pixel_range", "limit_train", "limit_test", "test_duplicates"),
    *LAYOUT_SETTINGS,
    *AugmentationSettings.model_fields,
)


@dataclass(frozen=True)
class OwnData:
    """The fields are the keys that a factory may return."""

    train: Any
    validation: Any = None
    test: Any = None
    loss: Loss | None = None
    metric: Metric | None = None
    num_classes: int | None = None

    def __post_init__(self) -> None:
        _check_function("loss", self.loss, ("model", "batch"))
        _check_function("metric", self.metric, ("model",))
        if not (
            self.num_classes is None
            or (isinstance(self.num_classes, Integral) and self.num_classes > 0)
        ):
            raise InputError(
                f"num_classes must be a whole number above 0, not {self.num_classes!r}."
            )

    @functools.cached_property
    def training_split(self) -> OwnSplit:
        return OwnSplit.of("training", self.train)

    @functools.cached_property
    def _known_splits(self) -> dict[tuple[int, torch.device], list[OwnSplit]]:
        return {}

    def splits(self, batch_size: int, device: torch.device) -> list[OwnSplit]:
        """Return the same objects for every run, since counting or hashing one takes a pass."""
        if (batch_size, device) not in self._known_splits:
            named = {"training": self.train, "validation": self.validation, "test": self.test}
            self._known_splits[batch_size, device] = [
                replace(OwnSplit.of(name, data), batch_size=batch_size, device=device)
                for name, data in named.items()
            ]
        return self._known_splits[batch_size, device]

    def own_batch_size(self, given: int | None) -> int | None:
        """Return the size of the data's batches, or None if `--batch_size` groups its samples."""
        split = self.training_split
        size = len(split.first_batch)
        if isinstance(self.train, DataLoader) and self.train.batch_size and split.n_batches == 1:
            size = self.train.batch_size  # its only batch may be smaller
        if split.is_batched and given not in (None, size):
            raise InputError(
                f"The training data comes in batches of {size}, so --batch_size {given} has no "
                "effect. Leave it out, or pass a Dataset."
            )
        return size if split.is_batched else None

    def code_hashes(self, dataset: str) -> list[str]:
        """Hash the loss and the metric with what they use. A plugin's hash is in the settings."""
        if user_code.is_from_file(dataset):
            return [user_code.hash_of_file(Path(dataset.rpartition(":")[0]))]
        return list(
            map(user_code.hash_of_object, (self.loss, self.metric) if dataset == OWN else ())
        )


def _check_function(name: str, function: Any, arguments: tuple[str, ...]) -> None:
    if function is None:
        return
    wanted = f"The {name} must be a function of ({', '.join(arguments)})"
    if not callable(function):
        raise InputError(f"The {name} must be a function, not {function!r}.")
    if str(getattr(function, "__module__", "")).startswith(("torch.nn", "torch._C")):
        raise InputError(
            f"{wanted}, and PyTorch's own take outputs and targets. Wrap it, as in "
            "loss=lambda model, batch: criterion(model(batch[0]), batch[1])."
        )
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        raise InputError(f"{wanted}, and this one takes {inspect.signature(function)}.") from None


def refuse_unfit_settings(
    strategy: type[Strategy[Any]], cls: type[ModelSettings], given: Values
) -> None:
    fields = cls.model_fields
    if strategy.needs_images:
        raise InputError(f"{strategy.__name__} needs a built-in data set or a folder of images.")
    for key in (key for key in (*IMAGE_SETTINGS, "compile") if given.get(key) is not None):
        if key in fields and given[key] != fields[key].default:
            raise InputError(
                f"--{key} is for the built-in data sets and folders of images. With data of your "
                "own, leave it out."
            )
    if distributed.size() > 1:
        raise InputError(
            "Data of your own trains in one process. For several, use prunelab.Pruner in your loop."
        )


def open_data(dataset: str, data_dir: str, batch_size: int) -> OwnData:
    """Call the data set's factory, unless this command has called it before."""
    if dataset == OWN:
        raise InputError(
            "This run's data was passed in from Python, and is not stored with it. Pass --dataset "
            "FILE.py:FACTORY."
        )
    if user_code.is_from_file(dataset):
        user_code.canonical_file_name(dataset, "dataset")
    version = DATASET_FACTORIES.get(dataset) or user_code.identifying_name(dataset)
    place = (dataset, version, str(expanded_path(data_dir).absolute()))
    if (*place, batch_size) not in FACTORY_DATA:
        FACTORY_DATA.clear()
        own = _opened(dataset, {"data_dir": place[-1], "batch_size": batch_size})
        with naming_users_line(dataset, InputError):
            # A loader's own size becomes the setting, by which the data is then asked for.
            sizes = {batch_size, own.own_batch_size(None) or batch_size}
        FACTORY_DATA.update({(*place, size): own for size in sizes})
    return FACTORY_DATA[*place, batch_size]


@contextmanager
def naming_users_line(dataset: str, kind: type[Exception] = RunError) -> Iterator[None]:
    """Name the failing line of a factory's loss, metric or samples, which run after it returns."""
    try:
        yield
    except Exception as error:
        is_explained = isinstance(error, InputError | RunError) or memory_advice(error)
        if is_explained or dataset in (OWN, *DATASETS) or not (line := users_line(error)):
            raise
        raise kind(f"Your code failed at {line}: {type(error).__name__}: {error}") from error


def _opened(dataset: str, offered: dict[str, object]) -> OwnData:
    if factory := DATASET_FACTORIES.get(dataset):
        guarding = user_code.running_users_code(f"--dataset {dataset}", user_code.home_of(factory))
        with all_forked(), guarding:
            reseed_all(0)
            made = factory(**user_code.wanted_arguments(factory, offered, dataset))
    else:
        made = user_code.call_factory(dataset, offered, seed=0)
    name, keys = user_code.portable_name(dataset), [field.name for field in fields(OwnData)]
    if not isinstance(made, Mapping) or made.get("train") is None:
        found = (
            f"the keys {list(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        )
        raise InputError(
            f"{name} must return a dict, with the key train and any of {', '.join(keys[1:])}. It "
            f"returned {found}."
        )
    for key in made.keys() - keys:
        raise InputError(
            f"{name} returns the unknown key {key!r}.{suggestion(str(key), keys)} It may return "
            f"{', '.join(keys)}."
        )
    return OwnData(**made)
