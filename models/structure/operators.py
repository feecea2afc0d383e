"""The one table of operators, and the reading and editing of a captured graph's nodes.

Quantization meets an operator as the module, function or method that the model's code calls.
Channel removal meets it by its name in PyTorch's dispatcher, after `reshape` has become `view` and
a module has become its arithmetic.
"""

import operator
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn import functional


class Kind(Enum):
    """What a node means to quantization."""

    LAYER = auto()  # with quantized weights
    RELU = auto()
    RELU6 = auto()
    MOVING = auto()  # it only selects and moves values or adds zeros, so they stay on their grid
    COMBINING = auto()  # a sum, product or concatenation of activations
    AVERAGING = auto()
    SHAPE = auto()  # it reads no values
    OTHER = auto()


def _pools(stem: str) -> list[object]:
    classes = (f"{kind}{stem.title()}Pool{n}d" for kind in ("", "Adaptive") for n in "123")
    functions = (f"{kind}{stem}_pool{n}d" for kind in ("", "adaptive_") for n in "123")
    return [*(getattr(nn, c) for c in classes), *(getattr(functional, f) for f in functions)]


def _methods_and_functions(*names: str) -> list[object]:
    return [*names, *(getattr(torch, name) for name in names if hasattr(torch, name))]


_RESHAPES = ("view", "permute", "transpose", "squeeze", "unsqueeze")

# For quantization. The kinds decide where quantizers go, so a stored model needs the ones that
# made it: a further operator takes a new version of `Quantization`.
_OPERATORS: dict[Kind, list[object]] = {
    Kind.RELU: [nn.ReLU, functional.relu, *_methods_and_functions("relu")],
    Kind.RELU6: [nn.ReLU6, functional.relu6],
    Kind.MOVING: [
        *(nn.Flatten, nn.Unflatten, nn.ZeroPad2d, operator.getitem, functional.pad, *_pools("max")),
        *_methods_and_functions(*_RESHAPES, "reshape", "flatten", "unflatten"),
        *_methods_and_functions("contiguous", "clone"),
    ],
    Kind.COMBINING: [
        *(operator.add, operator.mul),
        *_methods_and_functions("add", "mul", "cat", "concat"),
    ],
    Kind.AVERAGING: [*_pools("avg"), *_methods_and_functions("mean")],
    Kind.SHAPE: ["size", "dim", "numel"],
}
_KINDS = {target: kind for kind, targets in _OPERATORS.items() for target in targets}
STATIC_ATTRIBUTES = ("shape", "ndim", "dtype")  # a tensor without values has them too

# For channel removal.
MOVES = {
    *(*_RESHAPES, "_unsafe_view", "t", "expand", "repeat", "roll", "flip", "unfold"),
    *("select", "slice", "split", "split_with_sizes", "unbind", "index", "index_select"),
    *("cat", "stack", "pixel_shuffle", "pixel_unshuffle"),
}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm"}  # their last two arguments are the factors
SPATIAL = ("pool", "upsample", "_pad")  # in the names of operators that stay within each channel


def classify(node: fx.Node, module: nn.Module | None) -> Kind:
    """Look up a node that calls `module`, or no module. Layers are marked later."""
    if node.target is getattr and node.args[1] in (*STATIC_ATTRIBUTES, "device"):
        return Kind.SHAPE
    is_call = node.op.startswith("call_")
    found = _KINDS.get(node.target if module is None else type(module)) if is_call else None
    if found is None or found is Kind.SHAPE:
        return found or Kind.OTHER
    if not is_activation(node) or len(operands(node)) < (2 if found is Kind.COMBINING else 1):
        return Kind.OTHER
    if node.target is functional.pad and any((*node.args[3:], node.kwargs.get("value"))):
        return Kind.OTHER  # it pads with another value than 0
    return found


def kind(node: fx.Node) -> Kind:
    return node.meta.get("kind", Kind.OTHER)


def is_activation(node: fx.Node) -> bool:
    """Tell whether the node is a float tensor that depends on the model's input."""
    return "n_dims" in node.meta


def operands(node: fx.Node) -> list[fx.Node]:
    return [source for source in node.all_input_nodes if is_activation(source)]


def readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if kind(user) is not Kind.SHAPE]


def final_readers(node: fx.Node) -> list[fx.Node]:
    """Return the nodes that compute with these values, wherever they are moved on the way."""
    return [
        reader
        for user in readers(node)
        for reader in (final_readers(user) if kind(user) is Kind.MOVING else [user])
    ]


def origin(node: fx.Node) -> fx.Node:
    """Return the node that computed these values, before they were moved."""
    return origin(operands(node)[0]) if kind(node) is Kind.MOVING else node


def activated(node: fx.Node) -> fx.Node:
    """Return the ReLU or ReLU6 that is the node's only reader, or else the node."""
    users = readers(node)
    return users[0] if len(users) == 1 and kind(users[0]) in (Kind.RELU, Kind.RELU6) else node


def called_module(root: nn.Module, node: fx.Node) -> nn.Module | None:
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def node_values(root: nn.Module, graph: fx.Graph, inputs: Tensor) -> Iterator[tuple[fx.Node, Any]]:
    """Run the graph, and yield each node with its value, which is freed after its last use."""
    interpreter = fx.Interpreter(root, graph=graph)
    for node in graph.nodes:
        value = inputs if node.op == "placeholder" else interpreter.run_node(node)
        interpreter.env[node] = value
        yield node, value
        for used_up in interpreter.user_to_last_uses.get(node, ()):
            del interpreter.env[used_up]


def insert_after(node: fx.Node, op: str, target: Any) -> fx.Node:
    """Add a node that takes `node`, and that all of its users take instead."""
    with node.graph.inserting_after(node):
        new = node.graph.create_node(op, target, (node,))
    node.replace_all_uses_with(new, lambda user: user is not new)
    if is_activation(node):
        new.meta["n_dims"] = node.meta["n_dims"]
    return new


def bypass(node: fx.Node) -> None:
    """Remove the node, and give its users its first input."""
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)
