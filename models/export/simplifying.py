"""Exact rewrites in standard operators, which spare a graph nodes and rows that nothing needs."""

from typing import Any

import numpy as np
from onnxscript import ir

from models.export.editing import Nodes, made_by, sizes_of, stored_array

ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Cast", "Where", "Greater"),
    *("Erf", "Tanh", "Sigmoid", "Gelu", "Relu", "LeakyRelu", "HardSwish", "Softplus", "Clip"),
)


def simplify(graph: ir.Graph) -> None:
    for node in graph:
        # The shape that an output is given may be what waits for the graph's conditions.
        if node.op_type == "Reshape" and not node.outputs[0].is_graph_output():
            _give_constant_shape(node)
    drop_needless_moves(graph)
    for node in list(graph):
        if node.op_type == "Gather":
            _compute_one_row(node)
    drop_unread(graph)


def drop_unread(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if not any(value.uses() or value.is_graph_output() for value in node.outputs):
            graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not (value.uses() or value.is_graph_output()):
            del graph.initializers[name]


def _give_constant_shape(reshaping: Any) -> None:
    """The exporter computes each shape from the inputs' sizes, in several nodes."""
    before, after = sizes_of(reshaping.inputs[0]), sizes_of(reshaping.outputs[0])
    shape = [
        size if isinstance(size, int) else 0 if before[axis : axis + 1] == [size] else -1
        for axis, size in enumerate(after)
    ]
    # A size that depends on the values may be 0, and then nothing tells what -1 stands for.
    is_clear = -1 not in shape or (shape.count(-1) == 1 and not _may_be_empty(after))
    if shape and is_clear and 0 not in after:
        reshaping.replace_input_with(1, Nodes(reshaping).integers(*shape))
        reshaping.attributes.pop("allowzero", None)


def _may_be_empty(sizes: list[Any]) -> bool:
    """The exporter writes u0, u1 and so on for the sizes that values decide."""
    return any(not isinstance(size, int | str) or "u" in str(size) for size in sizes)


def drop_needless_moves(graph: ir.Graph) -> None:
    """Join the Transposes that follow each other, and skip moves that end where they began."""
    for node in graph:
        if node.op_type not in ("Transpose", "Reshape") or node.outputs[0].is_graph_output():
            continue
        source: Any = node.inputs[0]
        if node.op_type == "Transpose" and (order := _order(node)):
            if first := _order(earlier := made_by(source, "Transpose")):
                order, source = [first[axis] for axis in order], earlier.inputs[0]
                node.replace_input_with(0, source)
                node.attributes["perm"] = ir.AttrInt64s("perm", order)
            if order == sorted(order):
                node.outputs[0].replace_all_uses_with(source)
        elif node.op_type == "Reshape" and (wanted := sizes_of(node.outputs[0])):
            while sizes_of(source) != wanted and (earlier := made_by(source, "Reshape")):
                source = earlier.inputs[0]
            if sizes_of(source) == wanted:
                node.outputs[0].replace_all_uses_with(source)
    drop_unread(graph)


def _order(transposing: Any) -> list[int]:
    return list(transposing.attributes.get_ints("perm", ())) if transposing else []


def _compute_one_row(selection: Any) -> None:
    """A classifier reads only one token of the last layer. So the selection moves up through all
    that works token by token, such as the MLP, the output projection and the queries.
    """
    source, index = selection.inputs[0], stored_array(selection.inputs[1])
    if index is None or index.size != 1 or not sizes_of(source):
        return
    # For each node that is to compute one row: the axis of its inputs, where they have such rows.
    row_axes = {selection: {0: selection.attributes.get_int("axis", 0) % len(source.shape)}}
    shrunk: dict[ir.Value, int] = {}
    for node in reversed(selection.graph):
        output = node.outputs[0]
        wanted = {row_axes.get(reader, {}).get(place) for reader, place in output.uses()}
        axis = wanted.pop() if len(wanted) == 1 and not output.is_graph_output() else None
        if axis is not None and (axes := _input_axes(node, axis)):
            row_axes[node], shrunk[output] = axes, axis
    if not any(node.op_type == "MatMul" for node in row_axes):
        return
    selection.replace_input_with(1, Nodes(selection).stored(np.zeros_like(index)))
    rows: dict[tuple[ir.Value, int], ir.Value] = {}
    for node, axes in reversed(row_axes.items()):
        nodes = Nodes(node)
        for place, axis in axes.items():
            if (whole := node.inputs[place]) not in shrunk:
                if (whole, axis) not in rows:
                    row = nodes.add("Gather", whole, nodes.integers(index.item()), axis=axis)
                    row.type, row.shape = whole.type, _with_one_row(whole, axis)
                    rows[whole, axis] = row
                node.replace_input_with(place, rows[whole, axis])
        if node.op_type == "Reshape":
            shape = stored_array(node.inputs[1]).copy()
            shape[axes[0]] = 1
            node.replace_input_with(1, nodes.stored(shape))
    for value, axis in shrunk.items():
        value.shape = _with_one_row(value, axis)


def _with_one_row(value: Any, axis: int) -> ir.Shape:
    return ir.Shape([1 if own == axis else size for own, size in enumerate(value.shape)])


def _input_axes(node: Any, axis: int) -> dict[int, int]:
    """Say, by their places, on which axis the inputs hold the rows that the output has on `axis`.
    The answer is empty if a row depends on other rows, or if that is not known.
    """
    after, kind = sizes_of(node.outputs[0]), node.op_type
    if node.domain or len(node.outputs) > 1 or not after or not node.inputs:
        return {}
    before = sizes_of(node.inputs[0])
    if kind in ELEMENTWISE:
        axes = {}
        for place, value in enumerate(node.inputs):
            if value and value.shape is None:
                return {}
            own = axis - len(after) + len(value.shape) if value else -1
            if own >= 0 and sizes_of(value)[own] != 1:
                axes[place] = own
        is_known = all(sizes_of(node.inputs[p])[own] == after[axis] for p, own in axes.items())
        return axes if is_known else {}
    if kind == "Transpose":
        return {0: _order(node)[axis]} if _order(node) else {}
    if kind == "Reshape":
        is_apart = stored_array(node.inputs[1]) is not None
    elif kind in ("LayerNormalization", "Softmax"):
        is_apart = axis < node.attributes.get_int("axis", -1) % len(after)
    elif kind == "MatMul" and (rank := len(sizes_of(node.inputs[1]))) >= 2:
        is_apart = axis == len(after) - 2 or (rank == 2 and axis < len(after) - 2)
        is_apart &= len(before) == len(after)
    else:
        return {}
    return {0: axis} if is_apart and before[: axis + 1] == after[: axis + 1] else {}
