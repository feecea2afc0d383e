"""The dense int8 files that ONNX Runtime's quantizer and NNCF make at their best settings.

They start from PyTorch's own export, so nothing of prunelab's helps or hinders them. NNCF and
OpenVINO come from `pip install nncf openvino`.
"""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from onnxruntime.transformers.optimizer import optimize_model
from torch import nn

from models.export.onnx_model import OnnxModel
from models.export.runtimes import OPENVINO_TELEMETRY, OpenVinoModel
from utilities.calls import Arguments
from utilities.devices import has_exact_int8

Feeds = list[dict[str, np.ndarray]]
IN_OPENVINO = "NNCF in OpenVINO"


def dense_int8(
    model: nn.Module, batches: Sequence[Arguments], folder: Path
) -> dict[str, nn.Module]:
    """Return each tool's file in its runtime, by name. The files are kept in the folder."""
    # With this package, both tools would report their use over the network.
    sys.modules[OPENVINO_TELEMETRY] = None  # type: ignore[assignment]
    import openvino

    folder = folder / ("vnni" if has_exact_int8() else "avx2")
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=folder.parent))
        _write_files(model, batches, unfinished)
        unfinished.rename(folder)
    modules: dict[str, nn.Module] = {
        path.stem: OnnxModel(path.read_bytes()) for path in sorted(folder.glob("*.onnx"))
    }
    in_openvino = _FromFile(OnnxModel((folder / "ORT static.onnx").read_bytes()), openvino)
    in_openvino.path = folder / "openvino.xml"
    return modules | {IN_OPENVINO: in_openvino}


class _FromFile(OpenVinoModel):
    """The ONNX model only names the inputs and outputs of the file at `path`."""

    path: Path

    def _read(self) -> Any:
        return self._core.read_model(self.path)


def _write_files(model: nn.Module, batches: Sequence[Arguments], folder: Path) -> None:
    source, example = folder / "float", batches[0]
    is_transformer = any(isinstance(module, nn.LayerNorm) for module in model.modules())
    # The other axes are free only where the batches differ, since fixed sizes are faster.
    sizes = zip(*([tensor.shape for tensor in batch.tensors] for batch in batches), strict=True)
    axes = [
        {n: torch.export.Dim.AUTO for n, of_axis in enumerate(zip(*shapes, strict=True))
         if n == 0 or len(set(of_axis)) > 1}
        for shapes in sizes
    ]  # fmt: skip
    program = torch.onnx.export(
        model, example.positional, kwargs=dict(example.keywords), dynamic_shapes=axes, verbose=False
    )
    assert program
    program.save(source, external_data=False)
    feeds_of = OnnxModel(source.read_bytes()).feeds
    feeds = [feed for batch in batches for feed in feeds_of(*batch.positional, **batch.keywords)]
    _with_onnx_runtime(source, feeds, is_transformer)
    _with_nncf(source, feeds, is_transformer)
    source.unlink()


def _with_onnx_runtime(source: Path, feeds: Feeds, is_transformer: bool) -> None:
    """Signed weights are the fast ones, and without VNNI they need the reduced range."""
    prepared, remaining = source.with_name("prepared"), iter(feeds)
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    settings = {"per_channel": True, "reduce_range": not has_exact_int8()}
    quantization.quantize_static(
        prepared,
        source.with_name("ORT static.onnx"),
        SimpleNamespace(get_next=lambda: next(remaining, None)),
        activation_type=quantization.QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if is_transformer else None,
        **settings,
    )
    if is_transformer:
        quantization.quantize_dynamic(prepared, source.with_name("ORT dynamic.onnx"), **settings)
        fused = optimize_model(str(source), opt_level=0).model
        if all(opset.domain != "com.microsoft" for opset in fused.opset_import):
            fused.opset_import.add(domain="com.microsoft", version=1)
        quantization.quantize_dynamic(
            fused,
            source.with_name("ORT fused, dynamic.onnx"),
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
            **settings,
        )
    prepared.unlink()


def _with_nncf(source: Path, feeds: Feeds, is_transformer: bool) -> None:
    import nncf
    import openvino

    data = nncf.Dataset(feeds)
    settings: dict[str, Any] = {"subset_size": len(feeds)}
    settings |= {"model_type": nncf.ModelType.TRANSFORMER} if is_transformer else {}
    quantized = nncf.quantize(openvino.Core().read_model(source.read_bytes()), data, **settings)
    openvino.save_model(quantized, source.with_name("openvino.xml"), compress_to_fp16=False)
    if not is_transformer:  # ONNX Runtime runs NNCF's transformers no faster than its own.
        quantized = nncf.quantize(onnx.load(source, "protobuf"), data, **settings)
        onnx.save(quantized, source.with_name("NNCF in ORT.onnx"))
