"""Finding the chains of an ONNX graph's nodes that the kernels compute in one step.

A chain is a layer with its bias, BatchNorm, sum and activation, or what lies between two layers.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnxscript import ir

from models.export.onnx_model import WITH_NORM
from models.runtime.program import Activation, Axis, Curve, Grid, Step

LAYERS = ("Conv", "Gemm", "MatMul")
TO_THE_END = 2**31 - 1  # A slice that ends here or later takes an axis of any size.
MOST_WINDOW, MOST_DISTANCE = 2**12, 2**16  # The kernels' loader refuses more.


@dataclass(frozen=True)
class Chain:
    step: Step
    nodes: tuple[ir.Node, ...]
    n_axes: int  # as for a `Program`
    fused: tuple[str, ...] = ()  # what follows the first node, in words

    @property
    def is_layer(self) -> bool:
        return self.nodes[0].op_type in LAYERS

    @property
    def layer(self) -> str:
        """The export puts the layer's path before the name of its node."""
        return str(self.nodes[0].name).rpartition("/")[0]

    @property
    def result(self) -> ir.Value:
        return self.nodes[-1].outputs[0]

    def extended(self, *nodes: ir.Node, fused: str = "", **changes: Any) -> "Chain":
        step = replace(self.step, result=_name(nodes[-1].outputs[0]), **changes)
        return Chain(step, self.nodes + nodes, self.n_axes, self.fused + (fused,) * bool(fused))


def find_chains(graph: ir.Graph, is_wanted: Callable[[Step], bool]) -> list[Chain]:
    """Layers come first, so that they get the nodes that they can fuse."""
    chains, taken = [], set[ir.Node]()
    for start in (_layer, _pooling, _selection, _elementwise):
        for node in graph:
            is_free = node not in taken and not node.domain and node.inputs and node.inputs[0]
            if not (is_free and _is_activation(node.inputs[0]) and (chain := start(node))):
                continue
            if not chain.is_layer or is_wanted(chain.step):
                chains.append(_in_integers(chain, taken) or _with_tail(chain, taken))
                taken.update(chains[-1].nodes)
    return chains


def _name(value: ir.Value | None) -> str:
    assert value and value.name
    return value.name


def _is_activation(value: Any) -> bool:
    return value.dtype == ir.DataType.FLOAT and value.shape is not None and not _is_constant(value)


def _is_constant(value: ir.Value) -> bool:
    """Say whether it is stored, or only a stored tensor in another form."""
    if (node := value.producer()) is None:
        return value.const_value is not None and not value.is_graph_input()
    forms = ("Constant", "DequantizeLinear", "Transpose", "Slice", "Split", "Reshape", "Cast")
    return node.op_type in forms and all(map(_is_constant, filter(None, node.inputs)))


def constant(value: ir.Value | None) -> Any:
    """Return the value's array, or None if it depends on an input."""
    if value is None or not _is_constant(value):
        return None
    if (node := value.producer()) is None:
        return value.const_value.numpy()  # type: ignore[union-attr]
    feed = {_name(source): constant(source) for source in node.inputs if source}
    evaluator = ReferenceEvaluator(ir.to_proto(node), {"": node.graph.opset_imports[""]})  # type: ignore[union-attr]
    return evaluator.run([_name(value)], feed)[0]  # type: ignore[index, unused-ignore]


def _operands(node: ir.Node, *defaults: Any) -> list[Any]:
    """Return the constants after the first input. One that is left out gets its default."""
    given = [*node.inputs[1:], *[None] * len(defaults)]
    return [
        constant(value) if value else usual for value, usual in zip(given, defaults, strict=False)
    ]


def _attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def _sizes(value: Any) -> list[int | None]:
    return [size if isinstance(size, int) else None for size in value.shape or ()]


def _start(node: ir.Node, n_channels: int, n_axes: int, **fields: Any) -> Chain:
    step = Step(_name(node.inputs[0]), _name(node.outputs[0]), n_channels, **fields)
    return Chain(step, (node,), n_axes)


def _axes(node: ir.Node, window: Any) -> tuple[Axis, Axis] | None:
    """Return None for a form of window that the kernels lack."""
    n_axes, padding = len(window), _attribute(node, "auto_pad", "NOTSET")
    strides, dilations = (_attribute(node, key, [1] * n_axes) for key in ("strides", "dilations"))
    pads = _attribute(node, "pads", [0] * 2 * n_axes)
    if padding == "SAME_UPPER" and set(strides) == {1}:
        spans = [(size - 1) * dilation for size, dilation in zip(window, dilations, strict=True)]
        pads = [span // 2 for span in spans] + [span - span // 2 for span in spans]
    elif padding not in ("NOTSET", "VALID"):
        return None
    if n_axes > 2 or max(window) > MOST_WINDOW or max(*strides, *dilations, *pads) > MOST_DISTANCE:
        return None
    axes = [Axis(), *map(Axis, window, strides, dilations, pads[:n_axes], pads[n_axes:])]
    return axes[-2], axes[-1]


def _as_kernel(node: ir.Node, weight: np.ndarray) -> np.ndarray:
    weight = weight if node.op_type == "Conv" or _attribute(node, "transB") else weight.T
    return weight.reshape(*weight.shape[:2], *(1, 1, *weight.shape[2:])[-2:])


def _layer(node: ir.Node) -> Chain | None:
    if node.op_type not in LAYERS:
        return None
    weight, bias = _operands(node, None, np.zeros(1, np.float32))
    if weight is None or bias is None or bias.ndim > 1 or not weight.size:
        return None
    if node.op_type == "Conv":
        n_axes, axes = weight.ndim - 2, _axes(node, weight.shape[2:])
    else:
        scaling = [_attribute(node, key, 1) for key in ("alpha", "beta")]
        is_plain = weight.ndim == 2 and scaling == [1, 1] and not _attribute(node, "transA")
        n_axes, axes = 0, (Axis(), Axis()) if is_plain else None
    if axes is None:
        return None
    kernel, groups = _as_kernel(node, weight), _attribute(node, "group", 1)
    chain = _start(node, len(kernel), n_axes, axes=axes, weight=kernel, bias=bias, groups=groups)
    return replace(chain, fused=("BatchNorm",) * str(node.name).endswith(WITH_NORM))


def _n_image_channels(node: ir.Node) -> int | None:
    sizes = _sizes(node.inputs[0])
    return sizes[1] if len(sizes) == 4 and not any(map(ir.Value.uses, node.outputs[1:])) else None


def _pooling(node: ir.Node) -> Chain | None:
    if node.op_type != "MaxPool" or not (n_channels := _n_image_channels(node)):
        return None
    axes = _axes(node, _attribute(node, "kernel_shape"))
    if not axes or any(axis.before != axis.after for axis in axes):
        return None
    return _start(node, n_channels, 2, axes=axes, rounds_up=bool(_attribute(node, "ceil_mode")))


def _picked(node: ir.Node, channels: np.ndarray) -> tuple[np.ndarray, list[int]] | None:
    """Apply a Slice or a Pad to a list of channels, in which -1 is a channel of zeros. Also return
    its strides. The result is None if it does anything else to the pixels.
    """
    strides = [1, 1, 1, 1]
    if node.op_type == "Pad" and _attribute(node, "mode", "constant") == "constant":
        pads, filler, axes = _operands(node, None, 0, "all")
        is_plain = pads is not None and filler == 0 and isinstance(axes, str)
        if is_plain and pads.min() >= 0 and pads.sum() == pads[1] + pads[5]:
            return np.pad(channels, (pads[1], pads[5]), constant_values=-1), strides[2:]
    if node.op_type != "Slice" or any(p is None for p in _operands(node, None, None, None, None)):
        return None
    for start, end, axis, stride in zip(*_operands(node, None, None, None, None), strict=True):
        if axis % 4 == 1 and stride > 0:
            channels = channels[start:end:stride]
        elif axis % 4 > 1 and start == 0 and end >= TO_THE_END and 0 < stride < 2**8:
            strides[axis] = int(stride)
        else:
            return None
    return (channels, strides[2:]) if len(channels) else None


def _selection(node: ir.Node) -> Chain | None:
    """The shortcuts of the CIFAR ResNets pick pixels and add channels of zeros."""
    if not (n_channels := _n_image_channels(node)):
        return None
    nodes, channels, strides, following = (
        list[ir.Node](),
        np.arange(n_channels),
        np.ones(2, int),
        node,
    )
    while following and len(nodes) < 3 and (picked := _picked(following, channels)):
        nodes.append(following)
        channels, strides, following = (
            picked[0],
            strides * picked[1],
            _sole_reader(following.outputs[0]),
        )
    if not nodes or strides.max() > MOST_DISTANCE:
        return None
    weight = (channels[:, None] == np.arange(n_channels)).astype(np.float32)[..., None, None]
    axes = tuple(Axis(stride=int(stride)) for stride in strides)
    step = replace(
        _start(node, len(channels), 2, axes=axes, weight=weight).step,
        result=_name(nodes[-1].outputs[0]),
    )
    return Chain(step, tuple(nodes), 2)


def _elementwise(node: ir.Node) -> Chain | None:
    """A BatchNorm, sum or activation that follows no layer starts from the identity."""
    if not (n_channels := _n_image_channels(node)):
        return None
    ones = np.ones((n_channels, 1, 1, 1), np.float32)
    identity = replace(_start(node, n_channels, 2, weight=ones, groups=n_channels), nodes=())
    source: Any = node.inputs[0]
    return (
        _after_norm(identity, node, source)
        or _after_sum(identity, node, source)
        or _after_activation(identity, node)
    )


def _sole_reader(value: ir.Value, taken: Collection[ir.Node] = ()) -> Any:
    readers = [use.node for use in value.uses()]
    is_sole = len(readers) == 1 and not value.is_graph_output() and readers[0].graph is value.graph
    return readers[0] if is_sole and readers[0] not in taken and not readers[0].domain else None


def _with_tail(chain: Chain, taken: Collection[ir.Node]) -> Chain:
    """Fuse as much as follows of a bias or BatchNorm, a sum and an activation, in that order."""
    if chain.step.weight is None or chain.step.activation != Activation():
        return chain
    while (node := _sole_reader(chain.result, taken)) and not chain.step.residual:
        if not (
            longer := _after_norm(chain, node, chain.result)
            or _after_sum(chain, node, chain.result)
        ):
            break
        chain = longer
    if node:
        return _after_activation(chain, node) or chain
    # SiLU is exported as a product with a sigmoid.
    readers = {use.node.op_type: use.node for use in chain.result.uses()}
    is_shared = len(chain.result.uses()) != 2 or chain.result.is_graph_output()
    if (
        is_shared
        or readers.keys() != {"Sigmoid", "Mul"}
        or _sole_reader(readers["Sigmoid"].outputs[0]) is not readers["Mul"]
    ):
        return chain
    silu = Activation(Curve.SILU)
    return chain.extended(readers["Sigmoid"], readers["Mul"], fused="activation", activation=silu)


def _other_summand(node: ir.Node, value: ir.Value) -> Any:
    return node.inputs[node.inputs[0] is value] if node.op_type == "Add" else None


def _after_norm(chain: Chain, node: ir.Node, value: ir.Value) -> Chain | None:
    """Fold a BatchNorm or a linear layer's bias into the step."""
    step, added = chain.step, constant(_other_summand(node, value))
    if added is not None and chain.n_axes == 0 and added.shape == (step.n_channels,):
        return chain.extended(node, bias=step.bias + added)
    if node.op_type == "Sum" and len(node.inputs) == 1:
        return chain.extended(node)
    if (
        node.op_type != "BatchNormalization"
        or _attribute(node, "training_mode")
        or len(_sizes(value)) != 2 + chain.n_axes
    ):
        return None
    scale, shift, mean, variance = parts = _operands(node, None, None, None, None)
    if any(part is None for part in parts):
        return None
    factor = scale / np.sqrt(variance + np.float32(_attribute(node, "epsilon", 1e-5)))
    weight, bias = step.weight * factor[:, None, None, None], (step.bias - mean) * factor + shift
    return chain.extended(node, fused="BatchNorm", weight=weight, bias=bias)


def _after_sum(chain: Chain, node: ir.Node, value: ir.Value) -> Chain | None:
    """A linear layer gets no residual, since transposing that costs as much as adding it."""
    other = _other_summand(node, value)
    if other and chain.n_axes and _is_activation(other) and _sizes(other) == _sizes(value):
        return chain.extended(node, fused="sum", residual=_name(other))
    return None


def _after_activation(chain: Chain, node: ir.Node) -> Chain | None:
    match node.op_type:
        case "Relu":
            activation = Activation(low=0.0)
        case "Clip" if all(p is not None for p in _operands(node, -math.inf, math.inf)):
            activation = Activation(Curve.CLAMP, *map(float, _operands(node, -math.inf, math.inf)))
        case "LeakyRelu" if abs(slope := _attribute(node, "alpha", 0.01)) <= 1:
            activation = Activation(Curve.LEAKY, slope)
        case "HardSwish":
            activation = Activation(Curve.HARD_SWISH)
        case "Gelu":
            is_exact = _attribute(node, "approximate", "none") == "none"
            activation = Activation(Curve.GELU if is_exact else Curve.GELU_TANH)
        case _:
            return None
    return chain.extended(node, fused="activation", activation=activation)


def grid_of(value: Any) -> Grid | None:
    """Return the grid of a value that has passed QuantizeLinear, perhaps a Clip, and back."""
    node = value.producer()
    if not node or node.op_type != "DequantizeLinear" or _is_constant(value):
        return None
    (step, zero), clip = _operands(node, None, None), node.inputs[0].producer()
    limits = _operands(clip, 0, 255) if clip and clip.op_type == "Clip" else [0, 255]
    if any(np.ndim(p) or p is None for p in (step, zero, *limits)) or zero.dtype != np.uint8:
        return None
    return Grid(float(step), int(zero), *(int(limit) - int(zero) for limit in limits))


def _up_to_grid(chain: Chain, taken: Collection[ir.Node]) -> Chain | None:
    """Fuse a bias, a clamping and the quantizer that follows."""
    while (node := _sole_reader(chain.result, taken)) and node.op_type in ("Add", "Sum"):
        if chain.step.residual or not (longer := _after_norm(chain, node, chain.result)):
            return None
        chain = longer
    if node and node.op_type in ("Relu", "Clip") and chain.step.weight is not None:
        chain = _after_activation(chain, node) or chain
    nodes = [_sole_reader(chain.result, taken)]
    while nodes[-1] and nodes[-1].op_type == ("QuantizeLinear", "Clip", "")[len(nodes) - 1]:
        nodes.append(_sole_reader(nodes[-1].outputs[0], taken))
    if len(nodes) == 1 or not nodes[-1] or not (grid := grid_of(nodes[-1].outputs[0])):
        return None
    is_alike = _operands(nodes[0], None, None) == [grid.step, grid.zero_point]
    return chain.extended(*nodes, grid=grid) if is_alike else None


def _weight_levels(node: ir.Node) -> dict[str, np.ndarray] | None:
    """Return a layer's int8 weights and their steps, if each output has one symmetric grid."""
    source = node.inputs[1].producer()  # type: ignore[union-attr]
    while source and source.op_type == "Transpose":
        source = source.inputs[0].producer()  # type: ignore[union-attr]
    if not source or source.op_type != "DequantizeLinear":
        return None
    weight, steps = _as_kernel(node, constant(node.inputs[1])), _operands(source, None)[0].ravel()
    if len(steps) not in (1, len(weight)):
        return None
    levels = (weight / steps[:, None, None, None]).round()
    is_exact = np.array_equal(levels * steps[:, None, None, None], weight)
    fits = is_exact and levels.min() >= -128 and levels.max() <= 127
    return {"weight": levels.astype(np.int8), "weight_steps": steps} if fits else None


def _in_integers(chain: Chain, taken: Collection[ir.Node]) -> Chain | None:
    """Return the chain in eight bits, if it lies between quantizers."""
    step, source_grid = chain.step, grid_of(chain.nodes[0].inputs[0])
    if not source_grid or (chain.fused and not chain.is_layer):
        return None
    if step.weight is not None:
        levels: Any = (
            _weight_levels(chain.nodes[0])
            if chain.is_layer
            else {"weight": step.weight.astype(np.int8)}
        )
        if not levels:
            return None
        chain = replace(chain, step=replace(step, **levels))
    if not (alone := _up_to_grid(chain, taken)) or step.weight is None:
        return alone if alone and alone.step.grid == source_grid else None
    node = _sole_reader(alone.result, taken)
    summed = (
        node and alone.step.activation == Activation() and _after_sum(alone, node, alone.result)
    )
    if not (summed and grid_of(_other_summand(node, alone.result))):
        return alone
    return (
        _up_to_grid(replace(summed, step=replace(summed.step, own_grid=alone.step.grid)), taken)
        or alone
    )
