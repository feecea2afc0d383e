"""The file formats and the CPU runtimes, a row each. Reading these tables imports no torch."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from utilities.errors import InputError
from utilities.names import canonical
from utilities.own_modules import deferred

PYTORCH = "pytorch"
ONNXRUNTIME = "onnxruntime"
ONNXRUNTIME_INT8 = "onnxruntime_int8"
OPENVINO = "openvino"
PRUNELAB = "prunelab"

# Each takes a `Deployment` and example arguments, and returns a module to call like the model.
RUNTIMES = {
    PYTORCH: deferred("models.export.runtimes:in_pytorch"),
    ONNXRUNTIME: deferred("models.export.runtimes:in_onnxruntime"),
    ONNXRUNTIME_INT8: deferred("models.export.runtimes:in_onnxruntime_int8"),
    OPENVINO: deferred("models.export.runtimes:in_openvino"),
    PRUNELAB: deferred("models.export.runtimes:on_sparse_kernels"),
}


@dataclass(frozen=True)
class Format:
    suffix: str
    # It takes a model and its metadata, and `inputs`, `int8_weights` and `calibration`.
    write: Callable[..., bytes]
    # It takes those bytes, a description, and an instance of the model's class or None.
    read: Callable[..., Any]
    is_graph: bool = False  # the file runs in ONNX Runtime; otherwise it has weights for PyTorch

    @property
    def runtime(self) -> str:
        return "ONNX Runtime" if self.is_graph else "PyTorch"


FORMATS = {
    "state_dict": Format(
        ".pt",
        deferred("models.export.files:write_state_dict"),
        deferred("models.export.files:read_state_dict"),
    ),
    "safetensors": Format(
        ".safetensors",
        deferred("models.export.files:write_safetensors"),
        deferred("models.export.files:read_safetensors"),
    ),
    "compact": Format(
        ".compact.safetensors",
        deferred("models.export.files:write_compact"),
        deferred("models.export.files:read_safetensors"),
    ),
    "onnx": Format(
        ".onnx",
        deferred("models.export.onnx_export:write_onnx"),
        deferred("models.export.onnx_model:read_onnx"),
        is_graph=True,
    ),
    "sparse_onnx": Format(
        ".sparse.onnx",
        deferred("models.runtime.rewriting:write_sparse_onnx"),
        deferred("models.export.onnx_model:read_onnx"),
        is_graph=True,
    ),
}


SPARSE_ONNX = FORMATS["sparse_onnx"]


def chosen_format(name: str | None, output: str | None) -> str:
    """Return the format that was named, or else the one that the output's ending stands for."""
    if name is not None:
        return canonical(name, FORMATS, "format")
    usual = {format.suffix: key for key, format in FORMATS.items()}
    known = usual | {".pth": "state_dict"}
    if endings := [suffix for suffix in known if (output or "").lower().endswith(suffix)]:
        return known[max(endings, key=len)]
    raise InputError(
        f"--format is required, unless the file ends in {', '.join(usual)}. Choose from: "
        f"{', '.join(FORMATS)}."
    )


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"
