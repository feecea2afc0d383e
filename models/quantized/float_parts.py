"""What a quantized model keeps in float, and why."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from models.quantized.quantizer import Quantizer
from utilities.metrics.layers import EMBEDDINGS, LeftAlone, layer_name, layer_weights
from utilities.names import listing

RUINOUS = "8 bits would spoil the outputs"


def float_parts(model: QuantizedModel) -> list[LeftAlone]:
    """Every parameter outside the quantized layers is in one of them, or is such a layer's bias."""
    reasons, sizes = dict(model.left_in_float), dict.fromkeys(model.left_in_float, 0)
    for name, tensor, reason in _float_tensors(model):
        reasons.setdefault(name, reason)
        sizes[name] = sizes.get(name, 0) + tensor.numel()
    for name in model.quantization.left_out:
        owner = model.get_submodule(name.rpartition(".")[0])
        part = model.rounded_by(name)
        reasons[part] = RUINOUS
        sizes[part] = owner.weight.numel() if isinstance(owner, QuantizedLayer) else 0
    return [LeftAlone(name, sizes[name], reason) for name, reason in reasons.items()]


def float_notices(parts: Sequence[LeftAlone]) -> list[str]:
    """One line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for part in parts:
        by_reason.setdefault(part.reason, []).append(part.name)
    return [f"In float, as {why}: {listing(names)}." for why, names in by_reason.items()]


def _float_tensors(model: QuantizedModel) -> Iterator[tuple[str, Tensor, str]]:
    """Each with the name of its part, and the reason unless the graph gave a better one."""
    weights = [w for w in layer_weights(model).values() if not isinstance(w.layer, QuantizedLayer)]
    for weight in weights:
        yield layer_name(weight.name), weight.form.stored, "it is not called as a layer"
    in_layers = {module for weight in weights for module in weight.layer.modules()}
    for path, module in model.named_modules():
        if module in in_layers or isinstance(module, QuantizedLayer | Quantizer):
            continue
        for key, tensor in module.named_parameters(path, recurse=False):
            yield layer_name(key).removesuffix(".bias"), tensor, _reason(module, tensor)
        for key, tensor in module.named_buffers(path, recurse=False):
            if tensor.is_floating_point() and tensor.squeeze().dim() > 1:
                yield layer_name(key), tensor, "it is a constant, not the weight of a known layer"


def _reason(owner: nn.Module, parameter: Tensor) -> str:
    if isinstance(owner, EMBEDDINGS):
        return "it is an embedding, which is looked up and not multiplied"
    if parameter.squeeze().dim() < 2:
        return "it holds only vectors, such as a normalisation's scale and shift"
    return "it is a bare parameter, not the weight of a known layer"
