"""The quantized model, its stored form, and the parts of it that stay in float."""

import copy
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, Final, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, fx, nn

from models.quantized.conversion import QUANTIZERS, fold_norms, mark_layers, place_quantizers
from models.quantized.dynamic import matrices, plan_of
from models.quantized.layers import (
    FLOAT_BITS,
    FULL_BITS,
    QuantizedLayer,
    Quantizer,
    by_channel,
    quantized_layer,
)
from models.structure.capture import (
    Sizes,
    capture,
    most_general_sizes,
    refuse_other_outputs,
    stored_sizes,
)
from models.structure.layers import (
    EMBEDDINGS,
    LAST_LAYER_ATTRIBUTE,
    LeftAlone,
    layer_name,
    layer_weights,
    prunable_weights,
)
from models.structure.operators import (
    Kind,
    called_module,
    final_readers,
    kind,
    node_values,
    operands,
)
from models.structure.reparametrizations import plain_copy
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.modes import eagerly
from utilities.names import listing
from utilities.nesting import Outputs
from utilities.seeding import generator_for
from utilities.tensors import Weights

NEWEST_VERSION: Final = 3
RUINOUS = "8 bits would spoil the outputs"
Bits = Annotated[int, Field(ge=2, le=FULL_BITS)]
# By layer, in execution order: the widths of its weights and of its input.
LayerBits = dict[str, tuple[Bits, Bits]]


class Quantization(BaseModel):
    """The stored facts that rebuild a quantized model from its float architecture."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    placement: Literal["deploy", "inputs"]
    per_channel: bool
    bits: LayerBits = {}  # if empty, 8 and 8 in every layer
    # A stored model is rebuilt by the rules that made it. Version 1 leaves transposed convolutions
    # and Hugging Face's Conv1D in float, and a float layer keeps its weight or spectral norm.
    # Versions 1 and 2 round the raw input, even if no integer kernel reads it.
    version: Literal[1, 2, 3] = 1
    sizes: Sizes | None = Field(default=None, exclude_if=lambda value: value is None)
    # The quantizers that are off, since they would ruin the model.
    left_out: tuple[str, ...] = Field(default=(), exclude_if=lambda value: not value)
    # For the user's own data, the sample that it was traced for: a batch need not show its shape.
    input_shape: tuple[int, ...] | None = Field(default=None, exclude_if=lambda v: v is None)


class QuantizedModel(nn.Module):
    """A float model's graph, with its BatchNorms folded and with quantizers in it.

    The layers keep their names, so the other attributes have names that no model is likely to use.
    It has no training mode: dropout is gone, and any BatchNorm that is left keeps its statistics.
    """

    @eagerly()
    def __init__(
        self,
        model: nn.Module,
        input_shape: Sequence[int],
        plan: Quantization,
        samples: Tensor | None = None,
    ) -> None:
        """`model` is left as it is. The grids are still to be calibrated or loaded. A new graph is
        compared with the model on `samples`, as well as on noise.
        """
        super().__init__()
        device, is_deployed = next(model.parameters()).device, plan.placement == "deploy"
        # On the CPU, since a GPU's reduced precision would fail the closing check.
        model = copy_of(model).cpu().eval()
        inputs = torch.randn(2, *input_shape, generator=generator_for("trace"))
        with torch.no_grad():
            plain, version = plain_copy(model) if plan.version > 1 else model, plan.version
            if version > 2 and not plan.sizes:
                trial = inputs if samples is None else samples.cpu()
                plan = plan.model_copy(update={"sizes": most_general_sizes(plain, trial, version)})
            sizes = plan.sizes or stored_sizes(plain, inputs, version)
            network = capture(plain, inputs, version, sizes)
        # Why layers were not quantized and BatchNorms not folded. `float_parts` adds the rest.
        self.left_in_float = mark_layers(network, plan.version)
        self.layer_names = [str(n.target) for n in network.graph.nodes if kind(n) is Kind.LAYER]
        if not self.layer_names:
            reasons = listing([f"{name}: {why}" for name, why in self.left_in_float.items()])
            raise InputError(f"No layer of {type(model).__name__} can be quantized ({reasons}).")
        for name in self.layer_names:
            layer = quantized_layer(network.get_submodule(name), is_deployed, plan.per_channel)
            network.set_submodule(name, layer)
        self.folded_norms, unfolded = fold_norms(network)
        self.left_in_float |= unfolded
        self.quantizer_readers = place_quantizers(network, is_deployed, version)
        network.delete_all_unused_submodules()
        self.traced_graph, self.quantization = copy.deepcopy(network.graph), plan
        self._adopt(network)
        self.eval()
        setattr(self, LAST_LAYER_ATTRIBUTE, self.layer_names[-1])
        self.set_bits(plan.bits or dict.fromkeys(self.layer_names, (FULL_BITS, FULL_BITS)))
        self.leave_out(plan.left_out)
        self.traced_constants = dict(self.named_buffers()).keys() - plain.state_dict().keys()
        with torch.no_grad():
            refuse_other_outputs(model, self.in_float()(inputs), model(inputs))
        self.to(device)

    @property
    def input_name(self) -> str:
        """The name of the input in the float model's `forward`."""
        return str(next(iter(self.traced_graph.nodes)).target)

    def forward(self, inputs: Tensor | None = None, **by_name: Tensor) -> Any:
        inputs = by_name.pop(self.input_name, inputs) if by_name else inputs
        if inputs is None or by_name:
            raise TypeError(f"A quantized model takes one tensor, {self.input_name}.")
        for node, value in node_values(self, self.traced_graph, inputs):
            if node.op == "output":  # tracing makes a plain dict of Hugging Face's outputs
                return Outputs(value) if isinstance(value, dict) else value
        raise AssertionError("every graph has an output")

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def values_at(self, inputs: Tensor, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """Yield the names and values of these nodes. What comes after them is not run."""
        values = node_values(self, self.traced_graph, inputs)
        wanted = ((node.name, value) for node, value in values if node.name in names)
        return itertools.islice(wanted, len(names))

    def quantized_layers(self) -> dict[str, QuantizedLayer]:
        """Return the quantized layers in execution order."""
        return {name: self.get_submodule(name) for name in self.layer_names}  # type: ignore[misc]

    def all_quantizers(self) -> dict[str, Quantizer]:
        """Return the quantizers of activations and of weights, in execution order."""
        quantizers = {}
        for node in self.traced_graph.nodes:
            if isinstance(module := called_module(self, node), Quantizer):
                quantizers[node.target] = module
            elif kind(node) is Kind.LAYER:
                name = f"{node.target}.weight_quantizer"
                quantizers[name] = self.get_submodule(name)  # type: ignore[assignment]
        return quantizers

    def rounded_by(self, quantizer: str) -> str:
        """Name the tensor that a quantizer rounds, in the words of the float model."""
        if quantizer.endswith(".weight_quantizer"):
            return quantizer.removesuffix(".weight_quantizer")
        node = next(node for node in self.traced_graph.nodes if node.target == quantizer)
        for reader in final_readers(node):
            if kind(reader) is Kind.LAYER:
                return f"the input of {reader.target}"
        (source,) = operands(node)
        return f"the output of {source.target if kind(source) is Kind.LAYER else source.name}"

    def leave_out(self, names: Collection[str]) -> None:
        """Turn these quantizers off, and all others on."""
        quantizers = self.all_quantizers()
        for name, quantizer in quantizers.items():
            quantizer.is_on = name not in names
        for layer in self.quantized_layers().values():
            is_whole = layer.weight_quantizer.is_on and layer.site.quantizer.is_on
            layer.has_integer_bias = is_whole and self.quantization.placement == "deploy"
        left_out = tuple(name for name in quantizers if name in names)
        self.quantization = self.quantization.model_copy(update={"left_out": left_out})

    def tensor_quantizers(self) -> dict[str, Quantizer]:
        """Return the quantizers of the activations, in execution order."""
        quantizers = self.get_submodule(QUANTIZERS).named_children()
        return {f"{QUANTIZERS}.{n}": quantizer for n, quantizer in quantizers}  # type: ignore[misc]

    def set_bits(self, bits: Mapping[str, Sequence[int]]) -> None:
        """Give each tensor the largest width that a reader needs. All but layers need 8 bits."""
        if misfits := sorted(bits.keys() ^ set(self.layer_names)):
            raise InputError(
                f"This architecture's layers are not the ones that were quantized: "
                f"{listing(misfits)}. Check --arch."
            )
        widths = {name: (bits[name][0], bits[name][1]) for name in self.layer_names}
        self.quantization = self.quantization.model_copy(update={"bits": widths})
        for name, layer in self.quantized_layers().items():
            layer.weight_quantizer.bits = widths[name][0]
        quantizers = self.tensor_quantizers().values()
        for quantizer, readers in zip(quantizers, self.quantizer_readers, strict=True):
            quantizer.bits = max(widths[name][1] if name else FULL_BITS for name in readers)

    def project_grids(self) -> None:
        """Bring all grids back within their limits. Call this after any update."""
        for quantizer in self.tensor_quantizers().values():
            quantizer.project()
        for layer in self.quantized_layers().values():
            layer.project()

    def in_float(self) -> Self:
        """Return a copy with every quantizer off."""
        twin = copy.deepcopy(self)
        for quantizer in twin.all_quantizers().values():
            quantizer.is_on = False
        return twin

    def snap_weights(self) -> Self:
        """Round the stored weights, so that one that rounds to 0 is a zero. No output changes."""
        for layer in self.quantized_layers().values():
            layer.snap()
        return self

    def _adopt(self, network: fx.GraphModule) -> None:
        parameters = network.named_parameters(recurse=False)
        for name, part in (*network.named_children(), *parameters):
            if hasattr(self, name):
                raise InputError(f"A quantized model needs the name {name!r}. Rename that layer.")
            setattr(self, name, part)
        for name, buffer in network.named_buffers(recurse=False):
            self.register_buffer(name, buffer)


def is_quantized(model: nn.Module) -> bool:
    return isinstance(model, QuantizedModel) or plan_of(model) is not None


def stored_bytes(model: nn.Module) -> int:
    """Count the bytes of all tensors: each weight at its width, behind a bit mask where that is
    smaller, and scales, offsets and biases as float32. A tied one counts once, by its first key.
    """
    bits = dict.fromkeys(prunable_weights(model), FLOAT_BITS)
    if isinstance(model, QuantizedModel):
        layers = model.quantized_layers().items()
        bits |= {f"{name}.weight": layer.weight_quantizer.stored_bits for name, layer in layers}
        model = copy.deepcopy(model).snap_weights()
    total, weights = 0, model.state_dict(keep_vars=True)
    if plan := plan_of(model):
        bits |= plan.bits
        grids = (matrix for key, matrix in matrices(model).items() if key in plan.bits)
        total = sum(weight.shape[axis] * weight.element_size() for weight, axis in grids)
    for tensor, key in {tensor: key for key, tensor in reversed(weights.items())}.items():
        if key in bits:
            sparse = tensor.numel() + int(tensor.count_nonzero()) * bits[key]
            total += math.ceil(min(sparse, tensor.numel() * bits[key]) / 8)
        else:
            total += tensor.nbytes
    return total


@torch.no_grad()
def with_codes(model: QuantizedModel) -> Weights:
    """Return the `state_dict` for the compact format, with codes in place of quantized weights.

    A weight is stored as (code - zero point) modulo 2^bits, in a uint8. So a zero stays a zero.
    """
    weights = dict(model.state_dict())
    for name, layer in model.quantized_layers().items():
        if (quantizer := layer.weight_quantizer).is_on:
            levels = quantizer.codes(layer.weight) - _zero_points(layer)
            weights[f"{name}.weight"] = (levels % 2**quantizer.bits).to(torch.uint8)
    return weights


@torch.no_grad()
def decode_weights(model: QuantizedModel, loaded: Mapping[str, Tensor]) -> None:
    """Turn the weights that came as codes into values, after `loaded` has gone into the model."""
    for name, layer in model.quantized_layers().items():
        if loaded[f"{name}.weight"].dtype == torch.uint8:
            quantizer, (lowest, _) = layer.weight_quantizer, layer.weight_quantizer.code_limits
            shifted = layer.weight + _zero_points(layer) - lowest
            layer.weight.copy_(quantizer.decoded(shifted % 2**quantizer.bits + lowest))


def _zero_points(layer: QuantizedLayer) -> Tensor:
    quantizer = layer.weight_quantizer
    return by_channel(quantizer.zero_point(), layer.weight, quantizer.axis)


def float_parts(model: QuantizedModel) -> list[LeftAlone]:
    """List what stays in float, with the reasons. A layer's bias counts as part of its weight."""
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
    """Return one line for each reason."""
    by_reason: dict[str, list[str]] = {}
    for part in parts:
        by_reason.setdefault(part.reason, []).append(part.name)
    return [f"In float, as {why}: {listing(names)}." for why, names in by_reason.items()]


def _float_tensors(model: QuantizedModel) -> Iterator[tuple[str, Tensor, str]]:
    """Yield each float tensor with its part's name, and a reason in case the graph gave none."""
    weights = [w for w in layer_weights(model).values() if not isinstance(w.layer, QuantizedLayer)]
    for weight in weights:
        yield layer_name(weight.name), weight.form.stored, "it is not called as a layer"
    in_layers = {module for weight in weights for module in weight.layer.modules()}
    for path, module in model.named_modules():
        if module in in_layers or isinstance(module, QuantizedLayer | Quantizer):
            continue
        for key, tensor in module.named_parameters(path, recurse=False):
            yield (
                layer_name(key).removesuffix(".bias"),
                tensor,
                _why_in_float(module, tensor),
            )
        for key, tensor in module.named_buffers(path, recurse=False):
            if tensor.is_floating_point() and tensor.squeeze().dim() > 1:
                yield layer_name(key), tensor, "it is a constant, not the weight of a known layer"


def _why_in_float(owner: nn.Module, parameter: Tensor) -> str:
    if isinstance(owner, EMBEDDINGS):
        return "it is an embedding, which is looked up and not multiplied"
    if parameter.squeeze().dim() < 2:
        return "it holds only vectors, such as a normalisation's scale and shift"
    return "it is a bare parameter, not the weight of a known layer"
