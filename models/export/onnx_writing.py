"""Any model as ONNX. The exporters are slow to import, so that waits for the call."""

import torch
from torch import nn

from models.export.metadata import FileMetadata
from models.quantized.model import QuantizedModel
from models.structure.inputs import ModelInputs
from utilities.errors import InputError

MOST_BYTES = 2**31  # of a protocol buffer


def refuse_if_too_large(model: nn.Module) -> None:
    if (size := onnx_bytes(model)) >= MOST_BYTES:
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
    return sum(sizes.values())


def write_onnx(
    model: nn.Module,
    record: FileMetadata,
    inputs: ModelInputs | None = None,
    int8_weights: bool = False,
) -> bytes:
    from models.export.onnx_file import to_onnx
    from models.export.own_onnx import to_own_onnx
    from models.export.qdq import to_qdq

    refuse_if_too_large(model)
    if isinstance(model, QuantizedModel):
        return to_qdq(model, record, int8_weights, inputs)
    if inputs:
        return to_own_onnx(model, inputs, record.metadata())
    return to_onnx(model, record.description.input_shape, record.metadata())
