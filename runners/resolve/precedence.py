"""Which value a setting gets: from the preset, the data, the strategy, the source or a flag."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from statistics import fmean
from typing import Any, TypeVar

from models.loading import hubs
from models.registry import ARCHITECTURES, FOR_LARGE_IMAGES
from runners.resolve.known_settings import NO_DATASET
from runners.resolve.own_data import (
    IMAGE_SETTINGS,
    OwnData,
    naming_users_line,
    open_data,
    refuse_unfit_settings,
)
from runners.resolve.sources import Source
from strategies.base import N_SAMPLES, Strategy, Values
from strategies.pruning.recipes import HAS_OWN_LOSS
from strategies.registry import STRATEGIES
from strategies.settings import ModelSettings, RunSettings
from utilities.data.catalog import DATASETS, FOLDER, info_of, is_own
from utilities.data.folder.layout import Folder
from utilities.errors import InputError
from utilities.settings.fields import traits
from utilities.settings.presets import Preset, choose_preset, preset_values

S = TypeVar("S", bound=ModelSettings)

SMALL_IMAGE_SIZE = 32
# Pixels lie in [0, 1], so a constant above its limit was meant for 0 to 255.
LARGEST_CONSTANTS = {"mean": 1, "std": 10}

_is_data_wanted = ContextVar("is_data_wanted", default=True)


def resolve_settings(
    cls: type[S],
    given: Mapping[str, Any],
    source: Source | None = None,
    own_data: OwnData | None = None,
) -> S:
    """Each layer overrides the one before: preset, strategy, source run, what was given."""
    given = cls.parsed(given)
    # Settings that name no strategy, such as those of `evaluate`, get the base class's defaults.
    strategy: type[Strategy[Any]] = STRATEGIES.get(given.get("strategy", ""), Strategy)
    _refuse_byte_scale(given)  # only what is given: a stored model keeps its own constants
    handed_on = source.handed_on(strategy, given) if source else {}
    inherited = cls.parsed({key: v for key, v in handed_on.items() if given.get(key) is None})
    if (dataset := given.get("dataset") or inherited.get("dataset")) is None:
        raise InputError(NO_DATASET)
    if is_own_data := is_own(dataset):
        refuse_unfit_settings(strategy, cls, given)
        inherited = {key: value for key, value in inherited.items() if key not in IMAGE_SETTINGS}
    stated = _merged(cls, inherited, given)
    size = stated.get("preset", "full")
    arch = stated.get("arch") or strategy.default_arch(dataset, size)
    if is_own_data and not arch:
        raise InputError(
            "Data of your own has no default model. Pass --arch FILE.py:FACTORY, or for batches of "
            "(images, labels) a name such as ResNet20."
        )
    preset = strategy.adapted(choose_preset(dataset, size, arch, stated.get("optimizer")), stated)
    if stated.get("pretrained"):
        preset = preset.for_fine_tuning()
    n_epochs = stated.get("n_epochs", preset.n_epochs)
    if source:
        source.refuse_contradictions(strategy, stated)
    # How an existing model was trained is a fact, for which a preset cannot stand in.
    fallback = preset_values(preset) | ({} if source else preset.schedule(n_epochs))
    if is_own_data:
        fallback |= _own_data_defaults(own_data, stated, given, preset)
        inherited |= {"batch_size": fallback["batch_size"]}
    else:
        fallback |= _image_defaults(stated, preset.arch, whole=not issubclass(cls, RunSettings))
    facts = {key: fallback.get(key) for key in (N_SAMPLES, HAS_OWN_LOSS)}
    values = _merged(cls, fallback, inherited, given) | facts
    defaults = strategy.defaults(preset, n_epochs, values)
    return cls.create(_merged(cls, fallback, defaults, inherited, given))


def stated_values(cls: type[ModelSettings], given: Mapping[str, Any]) -> dict[str, Any]:
    """Parse what was given of these settings, and drop what is None."""
    return {key: value for key, value in cls.parsed(given).items() if value is not None}


@contextmanager
def without_data() -> Iterator[None]:
    """Resolve settings without looking at the data, for a plan that is only shown. The defaults
    that the data would decide are then stand-ins.
    """
    token = _is_data_wanted.set(False)
    try:
        yield
    finally:
        _is_data_wanted.reset(token)


def scan_if_folder(values: Mapping[str, Any], whole: bool = False) -> Folder | None:
    if values.get("dataset") != FOLDER or not _is_data_wanted.get():
        return None
    from utilities.data.folder.scan import scan_for

    return scan_for({**values, "data_dir": values.get("data_dir") or "data"}, whole)


def fits_hub_head(values: Mapping[str, Any]) -> bool:
    """Tell whether `--pretrained` gives a classifier with as many classes as the data has."""
    arch, dataset = (values.get(key) for key in ("arch", "dataset"))
    if not (values.get("pretrained") and dataset and arch):
        return False
    if values.get("keep_head"):
        return True
    folder = scan_if_folder(values, whole=True)
    n_classes = len(folder.class_names) if folder else info_of(dataset).n_classes
    return hubs.is_from_hub(arch) and hubs.card(arch).n_classes == n_classes


def _image_defaults(stated: Values, arch: str, whole: bool) -> dict[str, Any]:
    """Choose the images' size and normalisation by the architecture and the data."""
    info, folder = DATASETS[stated["dataset"]], scan_if_folder(stated, whole)
    card = hubs.card(arch) if hubs.is_from_hub(arch) else None
    pretrained = stated.get("pretrained")
    values: dict[str, Any] = {"mean": info.mean, "std": info.std}
    values[N_SAMPLES] = folder and len(folder.splits.get("train", ()))
    if card:
        values["channels"] = 3  # so that the weights fit the stock class
    if card and (pretrained or info.streamed):
        values |= {"mean": card.mean, "std": card.std, "interpolation": card.interpolation}
        values |= {"crop_share": card.crop_share} if info.streamed else {}

    own_size = folder.common_size() if folder else None
    if card and (pretrained or card.is_size_fixed):
        values["image_size"] = card.image_size
    elif own_size and own_size <= info.input_shape[1]:
        values |= {"image_size": own_size, "crop_share": 1.0}
    elif card and info.streamed:
        values["image_size"] = card.image_size
    elif folder:
        is_small = arch in ARCHITECTURES and arch not in FOR_LARGE_IMAGES
        values["image_size"] = SMALL_IMAGE_SIZE if is_small else info.input_shape[1]

    channels = stated.get("channels") or values.get("channels", info.input_shape[0])
    for name in (name for name in ("mean", "std") if len(values[name]) != channels):
        values[name] = (round(fmean(values[name]), 4),) * channels
    return values


def _own_data_defaults(
    own: OwnData | None, stated: Values, given: Values, preset: Preset
) -> dict[str, Any]:
    """Read the batch size, which a loader decides, and the number of samples from the data."""
    size = stated.get("batch_size", preset.batch_size)
    if not _is_data_wanted.get():
        return {"batch_size": size, N_SAMPLES: None}
    own = own or open_data(stated["dataset"], stated.get("data_dir", "data"), size)
    with naming_users_line(stated["dataset"], InputError):
        size = own.own_batch_size(given.get("batch_size")) or size
        return {
            "batch_size": size,
            N_SAMPLES: len(own.training_split),
            HAS_OWN_LOSS: bool(own.loss),
        }


def _refuse_byte_scale(given: Mapping[str, Any]) -> None:
    constants = {name: given.get(name) or () for name in LARGEST_CONSTANTS}
    wrong = [n for n, values in constants.items() if max(values, default=0) > LARGEST_CONSTANTS[n]]
    if wrong:
        divided = {name: [round(value / 255, 4) for value in constants[name]] for name in wrong}
        flags = " ".join(f'--{name} "{values}"' for name, values in divided.items())
        raise InputError(
            f"The values of --{' and --'.join(wrong)} suit pixels of 0 to 255, but pixels are "
            f"scaled to [0, 1] first. Divide them by 255: {flags}."
        )


def _merged(cls: type[ModelSettings], *layers: Mapping[str, Any]) -> dict[str, Any]:
    values = {}
    for layer in layers:
        for key in layer.keys() & cls.model_fields.keys():
            if layer[key] is not None:
                values[key] = layer[key]
            elif "if_none" in traits(cls.model_fields[key]):
                values[key] = traits(cls.model_fields[key])["if_none"]
    return values
