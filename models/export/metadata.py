"""What an exported file says about its model, as JSON under the metadata key `prunelab`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError, field_validator
from safetensors import SafetensorError, safe_open

from models.description import ModelDescription
from models.export import checksums
from models.loading.user_code import portable_name
from utilities.errors import InputError

METADATA_KEY = "prunelab"
# How to feed the model. A file has no say in paths, code or anything else.
CARRIED_SETTINGS = (
    "dataset",
    "mean",
    "std",
    "image_size",
    "channels",
    "crop_share",
    "interpolation",
)
# Loading may run the model on a sample. The rest of the metadata must confirm a sample of more
# values than the first number, and one beyond the second is never believed.
MOST_UNCONFIRMED_VALUES, MOST_VALUES = 2**18, 2**28


class FileMetadata(BaseModel):
    run: str
    description: ModelDescription
    settings: dict[str, Any]
    checksum: str = checksums.BLANK  # which `checksums.sealed` fills in

    @classmethod
    def of(cls, run: str, description: ModelDescription, config: Mapping[str, Any]) -> Self:
        portable = description.model_copy(update={"arch": portable_name(description.arch)})
        dataset = {"dataset": portable_name(config["dataset"])} if config.get("dataset") else {}
        return cls(run=run, description=portable, settings={**config, **dataset})

    @field_validator("settings")
    @classmethod
    def _only_carried(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: values[key] for key in CARRIED_SETTINGS if values.get(key) is not None}

    def implausible_shape(self) -> tuple[int, ...] | None:
        """Return the shape of a sample that is too large to be taken on trust, if there is one."""
        described, plan = self.description, self.description.quantization
        recorded = [t.shape for t in described.inputs.tensors] if described.inputs else []
        claimed = [plan.input_shape or described.input_shape] if plan else []
        confirmed: list[Any] = [*recorded, *(shape[1:] for shape in recorded)]
        if not described.has_own_data:
            side = self.settings.get("image_size")
            claimed.append(described.input_shape)
            confirmed = [(1, side, side), (3, side, side)]
        for shape in (*claimed, *recorded):
            most = MOST_VALUES if shape in confirmed else MOST_UNCONFIRMED_VALUES
            if min(shape, default=0) < 0 or math.prod(shape) > most:
                return shape
        return None

    def metadata(self) -> dict[str, str]:
        return {METADATA_KEY: self.model_dump_json()}


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_metadata(path: Path) -> FileMetadata | None:
    if (text := _metadata(path).get(METADATA_KEY)) is None:
        return None
    checksums.refuse_if_damaged(path)
    try:
        metadata = FileMetadata.model_validate_json(text)
    except ValidationError:
        raise InputError(
            f"The description in {path} is damaged, or from a later prunelab. Export it again."
        ) from None
    if shape := metadata.implausible_shape():
        raise InputError(
            f"{path} claims samples of {list(shape)}, which is too large or at odds with the rest "
            "of its description. Export it again."
        )
    return metadata


def _metadata(path: Path) -> dict[str, str]:
    if is_onnx(path):
        from models.export.onnx_file import read_graph

        return {entry.key: entry.value for entry in read_graph(path).metadata_props}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):  # another format; reading its weights tells if it is none
        return {}
