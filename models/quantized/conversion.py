"""Converting a captured graph: choosing its layers, folding BatchNorms, placing quantizers."""

from collections import Counter
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.conv import _ConvNd

from models.quantized.layers import (
    FULL_BITS,
    MOST_RANGE,
    Form,
    QuantizedLayer,
    Quantizer,
    Site,
    quantized_class,
)
from models.structure.layers import (
    PRUNABLE_LAYERS,
    is_transposed_linear,
    layer_name,
    layer_weights,
    weight_axes,
)
from models.structure.operators import (
    Kind,
    activated,
    bypass,
    called_module,
    final_readers,
    insert_after,
    is_activation,
    kind,
    operands,
    origin,
    readers,
)

QUANTIZERS = "activation_quantizers"  # the name of their ModuleList
ACTIVATIONS = {Kind.RELU: nn.ReLU, Kind.RELU6: nn.ReLU6}
NORM_TENSORS = ("running_mean", "running_var", "weight", "bias")


def mark_layers(network: fx.GraphModule, version: int) -> dict[str, str]:
    """Mark the layers that can be quantized, and return the reason for each other one.

    `version` is that of `Quantization`.
    """
    nodes = [node for node in network.graph.nodes if kind(node) is not Kind.SHAPE]
    uses: Counter[int] = Counter()
    for node in nodes:
        if (module := called_module(network, node)) is not None:
            uses.update(map(id, module.parameters()))
        elif node.op == "get_attr":
            uses[id(attrgetter(node.target)(network))] += 1
    reasons: dict[str, str] = {}
    for node in nodes:
        if (module := called_module(network, node)) is None:
            continue
        if reason := _obstacle_of_class(module, version) or _obstacle_of_call(node, module, uses):
            names = (f"{node.target}.{weight.name}" for weight in layer_weights(module).values())
            reasons |= dict.fromkeys(map(layer_name, names), reason)
        else:
            node.meta["kind"] = Kind.LAYER
    called = {node.target for node in nodes if node.op == "call_module"}
    for key in (node.target for node in nodes if node.op == "get_attr"):
        name = layer_name(key)
        if name != key and name not in called and attrgetter(key)(network).dim() > 1:
            reasons[name] = "its weights are used without calling it"
    return reasons


def _obstacle_of_class(module: nn.Module, version: int) -> str | None:
    name = type(module).__name__
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return f"{name} is a recurrent layer, whose gates and states the graph does not show"
    if not (isinstance(module, PRUNABLE_LAYERS) or is_transposed_linear(module)):
        return f"{name} is no plain convolution or linear layer"
    quantized = quantized_class(module)
    own, usual = (getattr(cls, "_conv_forward", None) for cls in (type(module), quantized))
    if quantized is None or (version > 1 and own is not usual):
        return f"{name} has a forward of its own"
    if version == 1 and weight_axes(module)["weight"][1]:
        return f"{name} was not quantized by the prunelab that made this run"
    return None


def _obstacle_of_call(node: fx.Node, module: nn.Module, uses: Counter[int]) -> str | None:
    if any(uses[id(parameter)] > 1 for parameter in module.parameters()):
        return "its weights are used more than once"
    if not operands(node):
        return "its input does not depend on the images"
    if len(node.args) != 1 or node.kwargs:
        return "it is called with a keyword or a second argument, such as an output size"
    return None


@dataclass(frozen=True)
class FoldedNorm:
    """A folded BatchNorm, whose outputs had the mean β and the deviation |γ| in each channel."""

    gamma: Tensor
    beta: Tensor
    eps: float


@torch.no_grad()
def fold_norms(network: fx.GraphModule) -> tuple[dict[str, FoldedNorm], dict[str, str]]:
    """Return what was folded, by layer, and the reason for each BatchNorm that stays."""
    folded, reasons = {}, {}
    for node in list(network.graph.nodes):
        if not (found := _norm_of(network, node)) or not operands(node):
            continue
        (name, norm), source = found, operands(node)[0]
        layer = called_module(network, source)
        if kind(source) is not Kind.LAYER or not isinstance(layer, QuantizedLayer):
            reasons[name] = "it does not follow a quantized layer"
        elif norm.running_mean is None:
            reasons[name] = "it has no running statistics"
        elif len(readers(source)) > 1:
            reasons[name] = f"it is not the only reader of {source.target}"
        elif layer.channel_axis % source.meta["n_dims"] != 1:
            reasons[name] = f"it normalises another axis than the outputs of {source.target}"
        else:
            gamma = torch.ones_like(layer.bias) if norm.weight is None else norm.weight.detach()
            beta = torch.zeros_like(layer.bias) if norm.bias is None else norm.bias.detach()
            layer.fold(gamma / (norm.running_var + norm.eps).sqrt(), norm.running_mean, beta)
            folded[str(source.target)] = FoldedNorm(gamma, beta, norm.eps)
            bypass(node)
    network.graph.eliminate_dead_code()
    return folded, reasons


def _norm_of(network: fx.GraphModule, node: fx.Node) -> tuple[str, Any] | None:
    """Return the name and the tensors of the BatchNorm that the node calls, if it calls one. A
    subclass, such as timm's with an activation, is traced down to the function.
    """
    if isinstance(module := called_module(network, node), _BatchNorm):
        return str(node.target), module
    if node.target is not functional.batch_norm:
        return None
    given: Any = dict(zip(("input", *NORM_TENSORS), node.args, strict=False)) | node.kwargs
    sources = {name: given[name] for name in NORM_TENSORS if given.get(name) is not None}
    if any(source.op != "get_attr" for source in sources.values()):
        return None
    tensors = {name: attrgetter(source.target)(network) for name, source in sources.items()}
    name = next((source.target.rpartition(".")[0] for source in sources.values()), node.name)
    eps = given.get("eps", 1e-5)
    return name, SimpleNamespace(**dict.fromkeys(NORM_TENSORS) | tensors, eps=eps)


def place_quantizers(
    network: fx.GraphModule, is_deployed: bool, version: int
) -> list[list[str | None]]:
    """Return, for each quantizer, the layers that read it. None stands for any other reader."""
    graph, quantizers = network.graph, nn.ModuleList()
    network.add_module(QUANTIZERS, quantizers)
    ends = {node: activated(node) for node in graph.nodes if kind(node) is Kind.LAYER}

    def new_target(source: fx.Node) -> str:
        form = Form.UNSIGNED if kind(source) in ACTIVATIONS else Form.AFFINE
        ceiling = 6 if kind(source) is Kind.RELU6 else MOST_RANGE
        quantizers.append(Quantizer(FULL_BITS, form, ceiling=ceiling))
        return f"{QUANTIZERS}.{len(quantizers) - 1}"

    if is_deployed:
        points = sorted(_deployed_tensors(network, version))
        placed = [insert_after(point, "call_module", new_target(point)) for point in points]
    else:
        placed = []
        for node in ends:
            (source,) = operands(node)
            with graph.inserting_before(node):
                placed.append(graph.call_module(new_target(origin(source)), (source,)))
            placed[-1].meta["n_dims"] = source.meta["n_dims"]
            node.replace_input_with(source, placed[-1])

    for node, end in ends.items():
        layer, (source,) = called_module(network, node), operands(node)
        quantizer = called_module(network, origin(source))
        assert isinstance(layer, QuantizedLayer) and isinstance(quantizer, Quantizer)
        activation = ACTIVATIONS.get(kind(end), nn.Identity)()
        is_owned = final_readers(origin(source)) == [node]
        layer.site = Site(source.name, node.name, end.name, activation, quantizer, is_owned)
    return [
        [str(reader.target) if reader in ends else None for reader in final_readers(node)]
        for node in placed
    ]


def _deployed_tensors(network: fx.GraphModule, version: int) -> set[fx.Node]:
    """ONNX Runtime uses an integer kernel only between quantized tensors. A last linear layer may
    end in float, and then so do the logits.
    """
    feeds_a_layer: set[fx.Node] = set()
    points: set[fx.Node] = set()
    for node in reversed(network.graph.nodes):
        is_layer, is_early = kind(node) is Kind.LAYER, node in feeds_a_layer
        if is_layer or is_early:
            feeds_a_layer.update(node.all_input_nodes)
        if is_layer or (is_early and kind(node) is Kind.COMBINING):
            points.update(map(origin, operands(node)))
        is_convolution = is_layer and isinstance(called_module(network, node), _ConvNd)
        has_kernel = kind(node) in (Kind.LAYER, Kind.COMBINING, Kind.AVERAGING)
        if is_convolution or (is_early and has_kernel):
            points.add(activated(node))
        if version < 3 and node.op == "placeholder" and is_activation(node):
            points.add(node)
    return points
