"""What an exported file holds: metadata with a checksum, and in three formats plain weights."""

import hashlib
import io
import math
import mmap
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from pydantic import BaseModel, ValidationError, field_validator
from safetensors import SafetensorError, safe_open
from torch import nn

from models.description import ModelDescription
from models.export import compact
from models.export.registry import SPARSE_ONNX, is_onnx
from models.kernels.build import sparse_library
from models.loading.user_code import portable_name
from models.loading.weights import load_model
from models.quantized.dynamic import coded_weights, plan_of
from models.quantized.model import Quantization, QuantizedModel, with_codes
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.files import write_bytes
from utilities.seeding import CPU
from utilities.tensors import Weights, serialise

LIBRARY_NAME = "libprunelab.so"
METADATA_KEY = "prunelab"
# These settings say how to feed the model. A file has no say in paths, code or anything else.
CARRIED_SETTINGS = (
    *("dataset", "mean", "std", "image_size"),
    *("channels", "crop_share", "interpolation"),
)
# Loading may run the model on a sample. The rest of the metadata must confirm a sample of more
# values than the first number, and one beyond the second is never believed.
MOST_UNCONFIRMED_VALUES, MOST_VALUES = 2**18, 2**28
# A checksum has the SHA-256 of the file with this blank in its place, and the file's length.
BLANK_CHECKSUM = f"sha256:{'0' * 64}/{'0' * 16}"
CHECKSUM_PATTERN = re.compile(rb"sha256:[0-9a-f]{64}/(\d{16})")
MOST_ONNX_BYTES = 2**31  # the limit of a protocol buffer


class FileMetadata(BaseModel):
    """What a file says about its model. It is stored as JSON under `METADATA_KEY`."""

    run: str
    description: ModelDescription
    settings: dict[str, Any]
    checksum: str = BLANK_CHECKSUM  # `with_checksum` fills it in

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
        claimed = []
        if isinstance(plan, Quantization):
            claimed.append(plan.input_shape or described.input_shape)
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


def read_metadata(path: Path) -> FileMetadata | None:
    """Return None for a file that has none, as one from another tool."""
    if (text := _metadata_entries(path).get(METADATA_KEY)) is None:
        return None
    refuse_if_damaged(path)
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


def _metadata_entries(path: Path) -> dict[str, str]:
    if is_onnx(path):
        from models.export.onnx_model import read_graph  # onnx is slow to import

        return {entry.key: entry.value for entry in read_graph(path).metadata_props}
    try:
        with safe_open(path, "pt") as file:
            return file.metadata() or {}
    except (SafetensorError, OSError):  # another format; reading its weights tells if it is none
        return {}


def with_checksum(content: bytes) -> bytes:
    """Fill in the blank checksum, if the content has one."""
    checksum = _checksum(hashlib.sha256(content), len(content))
    return content.replace(BLANK_CHECKSUM.encode(), checksum, 1)


def refuse_if_damaged(path: Path) -> None:
    """Damage leaves a file's length as it is, or breaks its format. A tool that edits a model and
    passes its metadata on gives another length, so such a file is not checked.
    """
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not (found := CHECKSUM_PATTERN.search(content)) or int(found[1]) != len(content):
            return
        digest = hashlib.sha256(content[: found.start()] + BLANK_CHECKSUM.encode())
        digest.update(content[found.end() :])
        if found[0] != _checksum(digest, len(content)):
            raise InputError(
                f"{path} is damaged: its content does not match its checksum. Copy or export it "
                "again. If you have edited it, remove the checksum from its metadata."
            )


def _checksum(digest: "hashlib._Hash", length: int) -> bytes:
    return f"sha256:{digest.hexdigest()}/{length:016}".encode()


def write_exported(path: Path, content: bytes) -> None:
    """Write a file, and beside a sparse graph the library that computes its layers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.name.lower().endswith(SPARSE_ONNX.suffix):
        write_bytes(path.with_name(LIBRARY_NAME), sparse_library().read_bytes())
    write_bytes(path, content)


def write_state_dict(model: nn.Module, _metadata: dict[str, str], **_for_graphs: Any) -> bytes:
    content = io.BytesIO()
    torch.save({key: tensor.contiguous() for key, tensor in model.state_dict().items()}, content)
    return content.getvalue()


def write_safetensors(model: nn.Module, metadata: dict[str, str], **_for_graphs: Any) -> bytes:
    return serialise(_stored_weights(model), metadata)


def write_compact(model: nn.Module, metadata: dict[str, str], **_for_graphs: Any) -> bytes:
    weights = with_codes(model) if isinstance(model, QuantizedModel) else _stored_weights(model)
    return serialise(compact.packed(weights), metadata)


def _stored_weights(model: nn.Module) -> Weights:
    return coded_weights(model, plan) if (plan := plan_of(model)) else model.state_dict()


def read_state_dict(content: bytes, described: ModelDescription, stock: Any) -> nn.Module:
    return _model_with(torch.load(io.BytesIO(content), weights_only=True), described, stock)


def read_safetensors(content: bytes, described: ModelDescription, stock: Any) -> nn.Module:
    """Read a plain or a compact file."""
    return _model_with(compact.unpacked(safetensors.torch.load(content), Path()), described, stock)


def _model_with(weights: Weights, described: ModelDescription, stock: Any) -> nn.Module:
    own = None if stock is None else copy_of(stock)
    return load_model(described, weights, "the export", CPU, stock=own).eval()


def refuse_if_too_large_for_onnx(model: nn.Module) -> None:
    if (size := onnx_bytes(model)) >= MOST_ONNX_BYTES:
        raise InputError(
            f"An ONNX file holds at most 2 GiB, and this model needs {size / 2**30:.1f} GiB. "
            "Choose another --format."
        )


def onnx_bytes(model: nn.Module) -> int:
    """Count what its tensors take in a graph, where a code is a byte and a bfloat16 is four."""
    tensors = (*model.parameters(), *model.buffers())
    sizes = {t: t.numel() * (4 if t.dtype == torch.bfloat16 else t.element_size()) for t in tensors}
    layers = model.quantized_layers().values() if isinstance(model, QuantizedModel) else ()
    sizes |= {one.weight: one.weight.numel() for one in layers if one.weight_quantizer.is_on}
    if plan := plan_of(model):
        sizes |= {weight: weight.numel() for weight in map(model.get_parameter, plan.bits)}
    return sum(sizes.values())
