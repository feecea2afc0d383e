"""Faster or smaller forms of the parts of a transformer that ONNX Runtime keeps."""

from typing import Any

import numpy as np
from onnxscript import ir

from models.runtime.fusion import constant

CONTRIBUTED = "com.microsoft"  # the domain of ONNX Runtime's own operators
SWAPS_HEADS_AND_TOKENS = [0, 2, 1, 3]


class _Nodes(list[ir.Node]):
    """It collects the nodes that replace another, and names their outputs after it."""

    def __init__(self, replaced: ir.Node) -> None:
        super().__init__()
        self.replaced = replaced

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes, domain=domain)
        node.outputs[0].name = f"{self.replaced.outputs[0].name}.{len(self)}"
        self.append(node)
        return node.outputs[0]

    def integers(self, *numbers: int) -> ir.Value:
        return self.add("Constant", value_ints=list(numbers))

    def put_in(self, graph: ir.Graph) -> None:
        old = self.replaced
        ir.convenience.replace_nodes_and_values(
            graph, old, [old], self, old.outputs, self[-1].outputs
        )


def _inputs_of(value: Any, *operators: str) -> Any:
    """Go up through these operators by their first inputs, and return the inputs of the last."""
    inputs = [value]
    for operator in operators:
        if not (node := inputs[0].producer()) or node.op_type != operator or node.domain:
            return None
        inputs = list(node.inputs)
    return inputs


def fuse_attention(graph: ir.Graph) -> None:
    """Replace the two dozen nodes of each `scaled_dot_product_attention` by MultiHeadAttention."""
    for node in list(graph):
        is_named = "scaled_dot_product_attention" in str(node.outputs[0].name)
        if is_named and node.op_type == "MatMul" and (parts := _attention_parts(node)):
            _attention(node, *parts).put_in(graph)
            graph.opset_imports[CONTRIBUTED] = 1


def _attention_parts(product: Any) -> tuple[Any, ...] | None:
    """Return the queries, keys, values, scale and mask, if the nodes are as the exporter writes."""
    weights, values = product.inputs
    guarded = _inputs_of(weights, "Where", "IsNaN", "Softmax")
    if not (scores := guarded or _inputs_of(weights, "Softmax")):
        return None
    scores, mask = _inputs_of(scores[0], "Add") or (scores[0], None)
    sides = [_inputs_of(side, "Mul") for side in _inputs_of(scores, "MatMul") or ()]
    if not (
        sides
        and all(sides)
        and (keys := _inputs_of(sides[1][0], "Reshape", "Transpose", "Reshape"))
    ):
        return None
    tensors, factors = (sides[0][0], keys[0], values), [constant(side[1]) for side in sides]
    shapes: list[Any] = [tensor.shape or () for tensor in tensors]
    if any(f is None or f.size != 1 for f in factors) or any(len(shape) != 4 for shape in shapes):
        return None
    heads = {(str(shape[0]), shape[1], shape[3]) for shape in shapes}
    is_plain = len(heads) == 1 and all(isinstance(size, int) for size in heads.pop()[1:])
    scale = (factors[0] * factors[1]).item()
    fits = is_plain and scale and tensors[0].dtype == ir.DataType.FLOAT
    return (*tensors, scale, mask, bool(guarded)) if fits else None


def _attention(
    product: ir.Node,
    queries: Any,
    keys: Any,
    values: Any,
    scale: float,
    mask: Any,
    is_guarded: bool,
) -> _Nodes:
    nodes, (_, n_heads, _, width) = _Nodes(product), queries.shape
    merged = nodes.integers(0, 0, n_heads * width)
    # ONNX Runtime cancels these transpositions against the model's own.
    inputs: list[Any] = [
        nodes.add("Reshape", nodes.add("Transpose", tensor, perm=SWAPS_HEADS_AND_TOKENS), merged)
        for tensor in (queries, keys, values)
    ]
    if mask:
        lengths = [nodes.add("Shape", tensor, start=1, end=2) for tensor in inputs[:2]]
        mask = nodes.add(
            "Expand", mask, nodes.add("Concat", nodes.integers(1, 1), *lengths, axis=0)
        )
        lowest = nodes.add("Constant", value_float=float(np.finfo(np.float32).min))
        inputs += [None, None, nodes.add("Max", mask, lowest) if is_guarded else mask]
    result = nodes.add(
        "MultiHeadAttention", *inputs, domain=CONTRIBUTED, num_heads=n_heads, scale=scale
    )
    result = nodes.add("Reshape", result, nodes.integers(0, 0, n_heads, width))
    if mask and is_guarded:  # PyTorch gives zeros to a query whose keys are all hidden.
        largest = nodes.add("ReduceMax", mask, nodes.integers(-1))
        sees_any = nodes.add(
            "Cast", nodes.add("GreaterOrEqual", largest, lowest), to=ir.DataType.FLOAT
        )
        result = nodes.add(
            "Mul", result, nodes.add("Transpose", sees_any, perm=SWAPS_HEADS_AND_TOKENS)
        )
    nodes.add("Transpose", result, perm=SWAPS_HEADS_AND_TOKENS)
    return nodes


def keep_sums_from_norms(graph: ir.Graph) -> None:
    """ONNX Runtime would fuse an Add with the LayerNorm that reads it, into an operator that takes
    ten times as long as the two. It leaves a Sum alone.
    """
    for node in graph:
        if node.op_type == "LayerNormalization" and _inputs_of(node.inputs[0], "Add"):
            node.inputs[0].producer().op_type = "Sum"  # type: ignore[union-attr]


def halve_embeddings(graph: ir.Graph) -> None:
    """Store tables in float16, whose error is below that of the 16-bit layers."""
    for table in list(graph.initializers.values()):
        readers, rows = table.consumers(), constant(table)
        is_table = all(node.op_type == "Gather" and node.inputs[0] is table for node in readers)
        if not (is_table and rows.dtype == np.float32 and rows.ndim == 2 and rows.size):
            continue
        if 1e-2 < abs(rows).max() < np.finfo(np.float16).max:
            table.const_value, table.dtype = ir.tensor(rows.astype(np.float16)), ir.DataType.FLOAT16
            for reader in readers:
                nodes = _Nodes(reader)
                narrow = nodes.add(
                    "Gather", *reader.inputs, axis=reader.attributes.get_int("axis", 0)
                )
                nodes.add("Cast", narrow, to=ir.DataType.FLOAT)
                nodes.put_in(graph)
