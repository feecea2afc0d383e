"""What a node of a traced graph computes, in the terms of the kernels."""

import math
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.nn import functional

from models.quantized import layers as quantized
from models.quantized.layers import Quantizer
from models.runtime.native import Curve
from models.runtime.steps import Activation, Grid, Pair
from models.structure.operators import Kind, kind, origin

SIZE = "size"  # in a node's `meta`: its shape on the example, if it is a float32 tensor
# By the class that PTQ would give a layer: the axes that follow the channels.
N_AXES = {
    quantized.QuantizedLinear: 0,
    quantized.Conv1D: 0,
    quantized.QuantizedConv1d: 1,
    quantized.QuantizedConv2d: 2,
}
ADDITIONS = (operator.add, operator.iadd, torch.add, "add", "add_")
RELU = Activation(low=0.0)
PLAIN_ACTIVATIONS: dict[Any, Activation] = {
    **dict.fromkeys((nn.ReLU, functional.relu, torch.relu, torch.relu_, "relu", "relu_"), RELU),
    **dict.fromkeys((nn.ReLU6, functional.relu6), Activation(low=0.0, high=6.0)),
    **dict.fromkeys((nn.SiLU, functional.silu), Activation(Curve.SILU)),
    **dict.fromkeys((nn.Hardswish, functional.hardswish), Activation(Curve.HARD_SWISH)),
}


def called_by(node: fx.Node) -> nn.Module:
    assert node.graph.owning_module is not None
    return node.graph.owning_module.get_submodule(str(node.target))


def module_of(node: fx.Node) -> Any:
    """The module that the node calls; None for one with hooks, which have to see its call."""
    if node.op != "call_module":
        return None
    module = called_by(node)
    return None if module._forward_hooks or module._forward_pre_hooks else module


def operation_of(node: fx.Node) -> Any:
    """A module's class, a function, or a method's name."""
    if node.op == "call_module":
        return type(module_of(node))
    return node.target if node.op.startswith("call_") else None


def operand_of(node: fx.Node) -> fx.Node | None:
    """The first argument, if both it and the result are float tensors."""
    first = node.args[0] if node.args else None
    return (
        first if isinstance(first, fx.Node) and SIZE in first.meta and SIZE in node.meta else None
    )


def options_of(node: fx.Node, **defaults: Any) -> dict[str, Any] | None:
    """A module's attributes, or the arguments after the first, which `defaults` lists in order.
    None if one of them is only known when the graph runs.
    """
    if module := module_of(node):
        return {name: getattr(module, name, default) for name, default in defaults.items()}
    given = defaults | dict(zip(defaults, node.args[1:], strict=False)) | dict(node.kwargs)
    for name, value in given.items():
        if isinstance(value, fx.Node) and value.op == "get_attr":
            given[name] = operator.attrgetter(str(value.target))(node.graph.owning_module)
    is_known = all(n is node.args[0] or n.op == "get_attr" for n in node.all_input_nodes)
    return given if is_known else None


def n_axes_of(layer: nn.Module) -> int | None:
    """None for a layer that the kernels do not cover."""
    is_quantized = isinstance(layer, quantized.QuantizedLayer)
    return N_AXES.get(type(layer) if is_quantized else quantized.quantized_class(layer))


def activation_of(node: fx.Node) -> Activation | None:
    operation = operation_of(node)
    if operation in (nn.GELU, functional.gelu) and (given := options_of(node, approximate="none")):
        return Activation(Curve.GELU if given["approximate"] == "none" else Curve.GELU_TANH)
    if operation in (nn.LeakyReLU, functional.leaky_relu):
        given = options_of(node, negative_slope=0.01)
        return Activation(Curve.LEAKY, given["negative_slope"]) if given else None
    return PLAIN_ACTIVATIONS.get(operation)


def normalisation_of(node: fx.Node) -> tuple[np.ndarray, np.ndarray] | None:
    """BatchNorm's factor and shift for each channel."""
    if operation_of(node) not in (nn.BatchNorm1d, nn.BatchNorm2d, functional.batch_norm):
        return None
    tensors = dict.fromkeys(("running_mean", "running_var", "weight", "bias"))
    given = options_of(node, **tensors, training=False, momentum=0.1, eps=1e-5)
    if given is None or given["training"] or given["running_var"] is None:
        return None
    mean, variance, scale, shift = (
        default if given[name] is None else array_of(given[name]).astype(np.float64)
        for name, default in zip(tensors, (0.0, 1.0, 1.0, 0.0), strict=True)
    )
    factor = scale / np.sqrt(variance + given["eps"])
    return factor, shift - mean * factor


def summands_of(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    """Of a sum of two tensors of one shape."""
    if operation_of(node) not in ADDITIONS or node.kwargs or len(node.all_input_nodes) != 2:
        return None
    first, second = node.all_input_nodes
    sizes = {other.meta.get(SIZE) for other in (node, first, second)}
    return (first, second) if len(sizes) == 1 and SIZE in node.meta else None


def pooling_of(node: fx.Node) -> dict[str, Any] | None:
    """The fields of a `MaxPool`."""
    if operation_of(node) not in (nn.MaxPool2d, functional.max_pool2d):
        return None
    given = options_of(node, kernel_size=1, stride=None, padding=0, dilation=1, ceil_mode=False)
    if given is None or pair_of(given["dilation"]) != (1, 1):
        return None
    return {
        "window": pair_of(given["kernel_size"]),
        "stride": pair_of(given["stride"] or given["kernel_size"]),
        "padding": tuple((pad, pad) for pad in pair_of(given["padding"])),
        "rounds_up": bool(given["ceil_mode"]),
    }


def selection_of(node: fx.Node, n_channels: int) -> tuple[np.ndarray, Pair] | None:
    """For slicing or zero-padding the channels of images, as a CIFAR ResNet's shortcut does: the
    matrix that picks them, and the stride.
    """
    identity = np.eye(n_channels, dtype=np.float32)
    if node.target is operator.getitem and len(node.all_input_nodes) == 1:
        index: Any = node.args[1]
        if not (isinstance(index, tuple) and all(isinstance(part, slice) for part in index)):
            return None
        parts: list[slice] = [*index, *[slice(None)] * (4 - len(index))]
        batch, channels, *sides = parts
        if batch == slice(None) and all(side.start is side.stop is None for side in sides):
            return identity[channels], (sides[0].step or 1, sides[1].step or 1)
    if node.target in (functional.pad, torch._C._nn.pad):
        given = options_of(node, pad=(), mode="constant", value=None)
        if given and given["mode"] == "constant" and not given["value"] and len(given["pad"]) == 6:
            *sides, before, after = given["pad"]
            if not any(sides):
                return np.eye(before + n_channels + after, n_channels, -before, np.float32), (1, 1)
    return None


def grid_of(node: fx.Node) -> Grid | None:
    """That of the quantizer which made these values, however they were moved since."""
    quantizer = module_of(origin(node) if kind(node) is Kind.MOVING else node)
    if not (isinstance(quantizer, Quantizer) and quantizer.is_on) or quantizer.code_limits[0]:
        return None
    zero_point = int(quantizer.zero_point())
    return Grid(float(quantizer.step()), zero_point, -zero_point, quantizer.n_steps - zero_point)


def array_of(tensor: Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def pair_of(value: Any) -> Pair:
    values = (value,) if isinstance(value, int) else tuple(value)
    return values[0], values[-1]


def n_values(node: fx.Node) -> int:
    return math.prod(node.meta[SIZE])
