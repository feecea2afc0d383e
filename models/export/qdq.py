"""A quantized model as ONNX's QuantizeLinear and DequantizeLinear, with its own grids and codes."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import onnx
import torch
from torch import Tensor, fx, nn
from torch.onnx.ops import symbolic

from models.export.onnx_model import WEIGHTED_OPERATORS, computed_from_inputs, open_session
from models.quantized.layers import FULL_BITS, Form, QuantizedLayer, Quantizer
from models.quantized.model import QuantizedModel
from models.structure.operators import (
    Kind,
    bypass,
    called_module,
    final_readers,
    insert_after,
    kind,
    operands,
)
from models.structure.reparametrizations import plain_copy
from utilities.errors import RunError
from utilities.nesting import compared


def code_names(model: QuantizedModel) -> list[str]:
    """Name the quantized activations in the graph, so that `check_steps` can find them."""
    return [f"codes_{number}" for number in range(len(_active(model)))]


@torch.no_grad()
def check_steps(
    model: QuantizedModel,
    content: bytes,
    images: Tensor,
    tolerance: float,
    int8_weights: bool = False,
) -> None:
    """Compare the graph with the simulation, from one quantized tensor to the next.

    A code that ONNX Runtime rounds the other way spreads through the later layers. So the
    simulation goes on from the runtime's codes, and must come within one step of the next ones.
    """
    quantizers, graph = _active(model), onnx.load_from_string(content)
    graph.graph.output.extend(onnx.ValueInfoProto(name=name) for name in code_names(model))
    session = open_session(graph.SerializeToString())
    feed = {session.get_inputs()[0].name: images.contiguous().numpy()}
    outputs = list(map(torch.from_numpy, session.run(None, feed)))
    n_outputs = len(outputs) - len(quantizers)
    expected, all_codes = outputs[:n_outputs], outputs[n_outputs:]
    codes = dict(zip(quantizers.values(), all_codes, strict=True))
    remedy = "The formats safetensors and compact hold the model exactly."
    if int8_weights:
        remedy = "A processor without VNNI does that with --int8_weights. Leave it out."

    def go_on_from_codes(quantizer: Any, inputs: tuple[Tensor, ...], _output: Tensor) -> Tensor:
        if (steps := (quantizer.codes(inputs[0]) - codes[quantizer]).abs().max()) > 1:
            raise RunError(
                f"ONNX Runtime is {steps:.0f} steps off the simulation at the output of "
                f"{_last_module_before(model, quantizer)}, so nothing was written. {remedy}"
            )
        return quantizer.decoded(codes[quantizer])

    with ExitStack() as hooks:
        for quantizer in quantizers.values():
            hooks.enter_context(quantizer.register_forward_hook(go_on_from_codes))
        logits = model(images)
    difference, is_close = compared(expected, logits, tolerance)
    if not is_close:
        raise RunError(
            f"From the same codes, ONNX Runtime's logits differ by {difference:.3g} from the "
            "simulation's, so nothing was written."
        )


def _active(model: QuantizedModel) -> dict[str, Quantizer]:
    return {name: grid for name, grid in model.tensor_quantizers().items() if grid.is_on}


def _last_module_before(model: QuantizedModel, quantizer: Quantizer) -> str:
    """Name the last module with parameters that runs before this quantizer."""
    name = "the first operations"
    for node in model.traced_graph.nodes:
        if (module := called_module(model, node)) is quantizer:
            break
        if module is not None and not isinstance(module, Quantizer) and list(module.parameters()):
            name = str(node.target)
    return name


def with_qdq_nodes(model: QuantizedModel, int8_weights: bool) -> fx.GraphModule:
    """Make the network that is traced. It returns the model's outputs and each quantizer's codes.

    Weights of 8 bits are uint8 unless `int8_weights` is set: without VNNI, an x86 processor
    saturates on int8 codes beyond ±63.
    """
    network = fx.GraphModule(plain_copy(model), copy.deepcopy(model.traced_graph))
    graph, quantizers = network.graph, _active(model)
    placed = [n for n in graph.nodes if n.op == "call_module" and n.target in quantizers]
    all_codes = []
    for node in placed:
        name = str(node.target)
        quantize = _Quantize(quantizers[name])
        dequantize = _Dequantize(quantize.scale, quantize.zero_point)
        network.set_submodule(name, nn.ModuleDict({"quantize": quantize, "dequantize": dequantize}))
        (source,) = operands(node)
        # The codes' limits do the clamping, and the node would keep the layer from being fused.
        if kind(source) in (Kind.RELU, Kind.RELU6) and len(source.users) == 1:
            bypass(source)
        for moved in list(_moved_on(node)):
            node_again = insert_after(moved, "call_module", f"{name}.quantize")
            insert_after(node_again, "call_module", f"{name}.dequantize")
        node.target = f"{name}.quantize"
        insert_after(node, "call_module", f"{name}.dequantize")
        all_codes.append(node)
    for name, layer in model.quantized_layers().items():
        if layer.weight_quantizer.is_on:
            network.set_submodule(name, _Layer(layer, int8_weights))
    output = graph.output_node()
    output.args = ((output.args[0], *all_codes),)
    network.recompile()
    return network


def shield_float_constants(graph: onnx.GraphProto) -> None:
    """By default, ONNX Runtime quantizes a layer's float weight and bias if the layer lies between
    DequantizeLinear and QuantizeLinear. A Sum of one term after the layer keeps it from that.
    """
    decoded = [node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"]
    settled, nodes = computed_from_inputs(graph, decoded), []
    with_constant = [n for n in graph.node if not settled.issuperset(filter(None, n.input))]
    # The runtime takes what is added to a MatMul for its bias.
    biased = {name for node in with_constant if node.op_type == "Add" for name in node.input}
    exposed = {node.output[0] for node in with_constant if node.op_type in WEIGHTED_OPERATORS}
    for node in graph.node:
        nodes.append(node)
        if (output := node.output[0]) in exposed or (node.op_type == "MatMul" and output in biased):
            node.output[0] = f"{output}_in_float"
            nodes.append(onnx.helper.make_node("Sum", node.output, [output], f"shield_{output}"))
    del graph.node[:]
    graph.node.extend(nodes)


def _moved_on(node: fx.Node) -> Iterator[fx.Node]:
    """A pooled or reshaped tensor must pass Q and DQ again for its reader to be fused."""
    for user in node.users:
        if kind(user) is Kind.MOVING and final_readers(user):
            yield user
            yield from _moved_on(user)


class _Quantize(nn.Module):
    def __init__(self, quantizer: Quantizer) -> None:
        super().__init__()
        self.scale = nn.Buffer(quantizer.step().detach())
        self.zero_point = nn.Buffer(quantizer.zero_point().detach().to(torch.uint8))
        self.lowest, self.highest = (
            nn.Buffer(torch.tensor(limit, dtype=torch.uint8)) for limit in quantizer.code_limits
        )
        self.is_narrow = quantizer.bits < FULL_BITS

    def forward(self, values: Tensor) -> Tensor:
        codes = _node("QuantizeLinear", torch.uint8, values, self.scale, self.zero_point)
        # The codes are clipped, since a Clip before the quantizer would prevent fusion.
        if self.is_narrow:
            return _node("Clip", torch.uint8, codes, self.lowest, self.highest)
        return codes


class _Dequantize(nn.Module):
    def __init__(self, scale: Tensor, zero_point: Tensor, axis: int = 0) -> None:
        super().__init__()
        self.axis = axis
        self.scale, self.zero_point = nn.Buffer(scale.detach()), nn.Buffer(zero_point.detach())

    def forward(self, codes: Tensor) -> Tensor:
        axis = {"axis": self.axis} if self.scale.dim() else {}
        return _node("DequantizeLinear", torch.float32, codes, self.scale, self.zero_point, **axis)


class _Layer(nn.Module):
    def __init__(self, layer: QuantizedLayer, int8_weights: bool) -> None:
        super().__init__()
        quantizer, self.compute = layer.weight_quantizer, layer.compute
        is_symmetric = quantizer.form is Form.SYMMETRIC
        is_signed = is_symmetric and (int8_weights or quantizer.bits < FULL_BITS)
        dtype = torch.int8 if is_signed else torch.uint8
        shift = 128 if is_symmetric and not is_signed else 0
        self.weight = nn.Buffer((quantizer.codes(layer.weight) + shift).to(dtype).contiguous())
        zero_point = (quantizer.zero_point() + shift).to(dtype)
        self.weight_grid = _Dequantize(quantizer.step(), zero_point, quantizer.axis)
        self.bias = nn.Buffer(layer.bias.detach())
        self.bias_grid: nn.Module = nn.Identity()
        if layer.has_integer_bias:
            step = layer.bias_step()
            self.bias = nn.Buffer((self.bias / step).round().int())
            self.bias_grid = _Dequantize(step, torch.zeros_like(step, dtype=torch.int32))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.compute(inputs, self.weight_grid(self.weight), self.bias_grid(self.bias))


def _node(operator: str, dtype: torch.dtype, *inputs: Tensor, **attributes: int) -> Tensor:
    return symbolic(f"::{operator}", inputs, dict(attributes), dtype=dtype, shape=inputs[0].shape)
