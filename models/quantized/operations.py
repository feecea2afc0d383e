"""What the nodes of a traced graph mean to a quantizer."""

import operator
from enum import Enum, auto

import torch
from torch import nn
from torch.fx import Node
from torch.nn import functional


class Kind(Enum):
    LAYER = auto()  # with quantized weights
    RELU = auto()
    RELU6 = auto()
    MOVING = auto()  # it only selects and moves values or adds zeros, so they stay on their grid
    COMBINING = auto()  # a sum, product or concatenation of activations
    AVERAGING = auto()
    SHAPE = auto()  # it reads no values
    OTHER = auto()


def _pools(stem: str, function_stem: str) -> list[object]:
    classes = (f"{kind}{stem}Pool{n}d" for kind in ("", "Adaptive") for n in "123")
    functions = (f"{kind}{function_stem}_pool{n}d" for kind in ("", "adaptive_") for n in "123")
    return [*(getattr(nn, c) for c in classes), *(getattr(functional, f) for f in functions)]


def _tensor_operations(*names: str) -> list[object]:
    """As methods, and as functions of torch."""
    return [*names, *(getattr(torch, name) for name in names if hasattr(torch, name))]


_OPERATIONS: dict[Kind, list[object]] = {
    Kind.RELU: [nn.ReLU, functional.relu, *_tensor_operations("relu")],
    Kind.RELU6: [nn.ReLU6, functional.relu6],
    Kind.MOVING: [
        *(nn.Flatten, nn.Unflatten, nn.ZeroPad2d, operator.getitem, functional.pad),
        *_pools("Max", "max"),
        *_tensor_operations("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"),
        *_tensor_operations("permute", "transpose", "contiguous", "clone"),
    ],
    Kind.COMBINING: [
        *(operator.add, operator.mul),
        *_tensor_operations("add", "mul", "cat", "concat"),
    ],
    Kind.AVERAGING: [*_pools("Avg", "avg"), *_tensor_operations("mean")],
    Kind.SHAPE: ["size", "dim", "numel"],
}
_KINDS = {operation: kind for kind, operations in _OPERATIONS.items() for operation in operations}
SHAPE_ATTRIBUTES = ("shape", "ndim", "dtype", "device")


def classify(node: Node, module: nn.Module | None) -> Kind:
    """`module` is the one that the node calls. Layers are marked apart."""
    if node.target is getattr and node.args[1] in SHAPE_ATTRIBUTES:
        return Kind.SHAPE
    is_call = node.op.startswith("call_")
    found = _KINDS.get(node.target if module is None else type(module)) if is_call else None
    if found is None or found is Kind.SHAPE:
        return found or Kind.OTHER
    if not is_activation(node) or len(operands(node)) < 1 + (found is Kind.COMBINING):
        return Kind.OTHER
    pads_with_other_value = node.target is functional.pad and any(
        (*node.args[3:], node.kwargs.get("value"))
    )
    return Kind.OTHER if pads_with_other_value else found


def kind(node: Node) -> Kind:
    return node.meta.get("kind", Kind.OTHER)


def is_activation(node: Node) -> bool:
    """Whether it is a float tensor that depends on the images."""
    return "n_dims" in node.meta


def operands(node: Node) -> list[Node]:
    """The activations that a node takes."""
    return [source for source in node.all_input_nodes if is_activation(source)]


def readers(node: Node) -> list[Node]:
    return [user for user in node.users if kind(user) is not Kind.SHAPE]


def final_readers(node: Node) -> list[Node]:
    """Those that compute with the values, wherever they were moved to on the way."""
    return [
        reader
        for user in readers(node)
        for reader in (final_readers(user) if kind(user) is Kind.MOVING else [user])
    ]


def origin(node: Node) -> Node:
    """The node that computed these values."""
    return origin(operands(node)[0]) if kind(node) is Kind.MOVING else node


def activated(node: Node) -> Node:
    """The ReLU or ReLU6 that is the node's only reader, or else the node."""
    users = readers(node)
    return users[0] if len(users) == 1 and kind(users[0]) in (Kind.RELU, Kind.RELU6) else node
