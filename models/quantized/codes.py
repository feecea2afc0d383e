"""A quantized model's weights as integer codes, for the compact format.

A weight is stored as (code - zero point) modulo 2^bits, in a uint8. So a zero stays a zero.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from models.quantized.quantizer import by_channel
from utilities.tensors import Weights


@torch.no_grad()
def with_codes(model: QuantizedModel) -> Weights:
    """The `state_dict`, with codes in place of the quantized weights."""
    weights = dict(model.state_dict())
    for name, layer in model.quantized_layers().items():
        if (quantizer := layer.weight_quantizer).is_on:
            levels = quantizer.codes(layer.weight) - _zero_points(layer)
            weights[f"{name}.weight"] = (levels % 2**quantizer.bits).to(torch.uint8)
    return weights


@torch.no_grad()
def decode_weights(model: QuantizedModel, loaded: Mapping[str, Tensor]) -> None:
    """After `loaded` went into the model: turn those of its weights that are codes into values."""
    for name, layer in model.quantized_layers().items():
        if loaded[f"{name}.weight"].dtype == torch.uint8:
            quantizer, (lowest, _) = layer.weight_quantizer, layer.weight_quantizer.code_limits
            shifted = layer.weight + _zero_points(layer) - lowest
            layer.weight.copy_(quantizer.decoded(shifted % 2**quantizer.bits + lowest))


def _zero_points(layer: QuantizedLayer) -> Tensor:
    quantizer = layer.weight_quantizer
    return by_channel(quantizer.zero_point(), layer.weight, quantizer.axis)
