"""Which layers of a traced graph can be quantized, and why the others cannot."""

from collections import Counter
from operator import attrgetter

from torch import fx, nn

from models.quantized.layers import quantized_class
from models.quantized.operations import Kind, operands
from models.quantized.tracing import called_module
from utilities.metrics.layers import (
    PRUNABLE_LAYERS,
    is_transposed_linear,
    layer_name,
    layer_weights,
    weight_axes,
)


def mark_layers(network: fx.GraphModule, version: int = 1) -> dict[str, str]:
    """Mark the layers that can be quantized, and return the reason for each other one.

    `version` is that of `Quantization`.
    """
    nodes = [node for node in network.graph.nodes if node.meta["kind"] is not Kind.SHAPE]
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
    for node in nodes:
        name = layer_name(node.target) if node.op == "get_attr" else None
        is_weight = name and name != node.target and attrgetter(node.target)(network).dim() > 1
        if name and is_weight and name not in called:
            reasons[name] = "its weights are used without calling it"
    return reasons


def _obstacle_of_class(module: nn.Module, version: int) -> str | None:
    kind = type(module).__name__
    if isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return f"{kind} is a recurrent layer, whose gates and states the graph does not show"
    if not (isinstance(module, PRUNABLE_LAYERS) or is_transposed_linear(module)):
        return f"{kind} is no plain convolution or linear layer"
    if quantized_class(module) is None or (version > 1 and _convolves_its_own_way(module)):
        return f"{kind} has a forward of its own"
    if version == 1 and weight_axes(module)["weight"][1]:
        return f"{kind} was not quantized by the prunelab that made this run"
    return None


def _obstacle_of_call(node: fx.Node, module: nn.Module, uses: Counter[int]) -> str | None:
    if any(uses[id(parameter)] > 1 for parameter in module.parameters()):
        return "its weights are used more than once"
    if not operands(node):
        return "its input does not depend on the images"
    if len(node.args) != 1 or node.kwargs:
        return "it is called with a keyword or a second argument, such as an output size"
    return None


def _convolves_its_own_way(module: nn.Module) -> bool:
    method = getattr(type(module), "_conv_forward", None)
    return method is not getattr(quantized_class(module), "_conv_forward", None)
