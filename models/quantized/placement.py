"""Where in the graph activations are quantized."""

from torch import fx, nn
from torch.nn.modules.conv import _ConvNd

from models.quantized.layers import QuantizedLayer, Site
from models.quantized.operations import (
    Kind,
    activated,
    final_readers,
    is_activation,
    kind,
    operands,
    origin,
)
from models.quantized.quantizer import Form, Quantizer
from models.quantized.tracing import called_module, insert_after

QUANTIZERS = "activation_quantizers"
ACTIVATIONS = {Kind.RELU: nn.ReLU, Kind.RELU6: nn.ReLU6}


def place_quantizers(
    network: fx.GraphModule, is_deployed: bool, version: int = 1
) -> list[list[str | None]]:
    """Returns, for each quantizer, the layers that read it; None stands for any other reader."""
    graph, quantizers = network.graph, nn.ModuleList()
    network.add_module(QUANTIZERS, quantizers)
    layers = [node for node in graph.nodes if kind(node) is Kind.LAYER]
    ends = {node: activated(node) for node in layers}

    def new_target(source: fx.Node) -> str:
        form = Form.UNSIGNED if kind(source) in ACTIVATIONS else Form.AFFINE
        is_capped = kind(source) is Kind.RELU6
        quantizers.append(Quantizer(8, form, ceiling=6) if is_capped else Quantizer(8, form))
        return f"{QUANTIZERS}.{len(quantizers) - 1}"

    if is_deployed:
        points = sorted(_deployed_tensors(network, version))
        placed = [insert_after(point, "call_module", new_target(point)) for point in points]
    else:
        placed = []
        for node in layers:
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
