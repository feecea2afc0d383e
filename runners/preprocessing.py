"""The default size and normalisation of the images, which the architecture and the data decide."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

from models import hubs
from models.registry import ARCHITECTURES, FOR_LARGE_IMAGES
from strategies.settings import ModelSettings
from utilities.data.catalog import DATASETS, FOLDER
from utilities.data.formats.own_folder import Folder, scan

SMALL_IMAGE_SIZE = 32


def scan_if_folder(values: Mapping[str, Any], whole: bool = False) -> Folder | None:
    if ModelSettings.typed(values, "dataset", None) != FOLDER:
        return None
    return scan(Path(ModelSettings.typed(values, "data_dir", "data")).expanduser(), whole)


def fits_hub_head(values: Mapping[str, Any]) -> bool:
    """Whether `--pretrained` gives a classifier with as many classes as the data has."""
    arch, dataset = (ModelSettings.typed(values, key, None) for key in ("arch", "dataset"))
    if not (ModelSettings.typed(values, "pretrained", False) and dataset and arch):
        return False
    folder = scan_if_folder(values, whole=True)
    n_classes = len(folder.class_names) if folder else DATASETS[dataset].n_classes
    return hubs.is_from_hub(arch) and hubs.card(arch).n_classes == n_classes


def preprocessing_defaults(
    stated: Mapping[str, Any], arch: str, folder: Folder | None
) -> dict[str, Any]:
    info = DATASETS[ModelSettings.typed(stated, "dataset", None)]
    card = hubs.card(arch) if hubs.is_from_hub(arch) else None
    pretrained = ModelSettings.typed(stated, "pretrained", False)
    values: dict[str, Any] = {"mean": info.mean, "std": info.std}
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

    channels = ModelSettings.typed(stated, "channels", values.get("channels", info.input_shape[0]))
    for name in (name for name in ("mean", "std") if len(values[name]) != channels):
        values[name] = (round(fmean(values[name]), 4),) * channels
    return values
