"""Attention in standard operators, and faster forms of a transformer's parts for ONNX Runtime."""

import math
from typing import Any

import numpy as np
from onnxscript import ir, opset20

from models.export.editing import Nodes, made_by, only_reader, replace, sizes_of, stored_array
from models.export.simplifying import drop_needless_moves

CONTRIBUTED = "com.microsoft"  # the domain of ONNX Runtime's own operators
SWAPS_HEADS_AND_TOKENS = [0, 2, 1, 3]
op: Any = opset20  # Its annotations are for scripts, and not for the exporter's values.


def attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Translate `scaled_dot_product_attention`, whose parameters these are.

    PyTorch gives zeros to a query whose keys are all hidden. The exporter's own translation would
    give it their mean.
    """

    def number(amount: float) -> Any:
        return op.Constant(value=ir.tensor(amount, dtype=query.dtype))

    def repeated(heads: Any) -> Any:
        n_own, n_wanted = heads.shape[-3], query.shape[-3]
        places = [head * n_own // n_wanted for head in range(n_wanted)]
        return op.Gather(heads, op.Constant(value_ints=places), axis=-3)

    rank = len(key.shape)
    if enable_gqa and key.shape[-3] != query.shape[-3]:
        key, value = repeated(key), repeated(value)
    if scale is not None:
        factor = number(scale) if isinstance(scale, int | float) else op.CastLike(scale, query)
    elif isinstance(width := query.shape[-1], int):
        factor = number(width**-0.5)
    else:
        factor = op.Reciprocal(op.Sqrt(op.CastLike(op.Shape(query, start=-1), query)))
    transposed = op.Transpose(key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores, hidden = op.Mul(op.MatMul(query, transposed), factor), number(-math.inf)
    if is_causal:
        lengths = (op.Shape(side, start=-2, end=-1) for side in (query, key))
        later = op.Trilu(op.Expand(hidden, op.Concat(*lengths, axis=0)), op.Constant(value_int=1))
        scores = op.Add(scores, later)
    if attn_mask is None:
        return op.MatMul(op.Softmax(scores, axis=-1), value)
    if attn_mask.dtype == ir.DataType.BOOL:
        attn_mask = op.Where(attn_mask, number(0), hidden)
    sees_any = op.Greater(op.ReduceMax(attn_mask, op.Constant(value_ints=[-1])), hidden)
    weights = op.Softmax(op.Add(scores, op.Where(sees_any, attn_mask, number(0))), axis=-1)
    return op.Mul(op.MatMul(weights, value), op.Cast(sees_any, to=query.dtype))


def fuse_attention(graph: ir.Graph) -> None:
    """Replace the nodes of each attention by ONNX Runtime's MultiHeadAttention."""
    biases: dict[Any, ir.Value] = {}
    for node in list(graph):
        if node.op_type == "MatMul" and (parts := _attention_parts(node)):
            _fuse(node, biases, *parts)
            graph.opset_imports[CONTRIBUTED] = 1
    drop_needless_moves(graph)


def _attention_parts(product: Any) -> tuple[Any, ...] | None:
    """Return the queries, keys, values, scale and mask, if the nodes are those of `attention`."""
    weights, values = product.inputs
    softmax = made_by(weights, "Softmax")
    if not softmax or softmax.attributes.get_int("axis", -1) not in (-1, 3):
        return None
    scores, mask, scale = softmax.inputs[0], None, 1.0
    if adding := made_by(scores, "Add"):
        scores, mask = adding.inputs
    if scaling := made_by(scores, "Mul", "Div"):
        scores, factor = scaling.inputs[0], stored_array(scaling.inputs[1])
        if factor is None or factor.size != 1 or not factor.item():
            return None
        scale = factor.item() if scaling.op_type == "Mul" else 1 / factor.item()
    if not (pair := made_by(scores, "MatMul")) or values.dtype != ir.DataType.FLOAT:
        return None
    shapes = [sizes_of(tensor) for tensor in (*pair.inputs, values)]
    if any(len(shape) != 4 for shape in shapes) or (mask and len(sizes_of(mask)) > 4):
        return None
    heads = {(*shape[:2], shape[axis]) for shape, axis in zip(shapes, (3, 2, 3), strict=True)}
    is_plain = len(heads) == 1 and all(isinstance(size, int) for size in heads.pop()[1:])
    return (*pair.inputs, values, scale, mask) if is_plain else None


def _fuse(
    product: Any,
    biases: dict[Any, ir.Value],
    queries: Any,
    transposed_keys: Any,
    values: Any,
    scale: float,
    mask: Any,
) -> None:
    """The operator takes and gives tokens x features. The moves to that form and back cancel
    against the model's own. `biases` holds the masks that earlier layers have expanded.
    """
    nodes, (batch, n_heads, n_queries, width) = Nodes(product), queries.shape
    inputs: list[Any] = []
    orders = (SWAPS_HEADS_AND_TOKENS, [0, 3, 1, 2], SWAPS_HEADS_AND_TOKENS)
    for tensor, order in zip((queries, transposed_keys, values), orders, strict=True):
        by_token = nodes.add("Transpose", tensor, perm=order)
        inputs.append(nodes.add("Reshape", by_token, nodes.integers(0, 0, n_heads * width)))
        inputs[-1].dtype = ir.DataType.FLOAT
        inputs[-1].shape = ir.Shape([batch, tensor.shape[order[1]], n_heads * width])
    if mask:
        # ONNX Runtime 1.20 misreads a mask that the heads share, and earlier versions refuse it.
        wanted = (mask, n_heads, *(sizes_of(tensor)[1] for tensor in inputs[:2]))
        if len(sizes_of(mask)) == 4 and sizes_of(mask)[1:] == list(wanted[1:]):
            biases[wanted] = mask
        if wanted not in biases:
            lengths = [nodes.add("Shape", tensor, start=1, end=2) for tensor in inputs[:2]]
            shape = nodes.add("Concat", nodes.integers(1, n_heads), *lengths, axis=0)
            biases[wanted] = nodes.add("Expand", mask, shape)
        inputs += [None, None, biases[wanted]]
    result = nodes.add(
        "MultiHeadAttention", *inputs, domain=CONTRIBUTED, num_heads=n_heads, scale=scale
    )
    replaced, zeroing = product.outputs[0], only_reader(product.outputs[0], "Mul")
    if zeroing and sizes_of(factor := zeroing.inputs[1])[1::2] == [1, 1]:  # the same for all heads
        nodes, replaced = Nodes(zeroing), zeroing.outputs[0]
        result = nodes.add("Mul", result, nodes.add("Squeeze", factor, nodes.integers(1)))
    result.dtype, result.shape = ir.DataType.FLOAT, ir.Shape([batch, n_queries, n_heads * width])
    by_head = nodes.add("Reshape", result, nodes.integers(0, 0, n_heads, width))
    by_head.dtype, by_head.shape = result.dtype, ir.Shape([batch, n_queries, n_heads, width])
    replace(replaced, nodes.add("Transpose", by_head, perm=SWAPS_HEADS_AND_TOKENS))


def keep_sums_from_norms(graph: ir.Graph) -> None:
    """ONNX Runtime would fuse an Add with the LayerNorm that reads it, into an operator that takes
    ten times as long as the two. It leaves a Sum alone.
    """
    for node in graph:
        if node.op_type == "LayerNormalization" and (adding := made_by(node.inputs[0], "Add")):
            adding.op_type = "Sum"


def halve_embeddings(graph: ir.Graph) -> None:
    """Store tables in float16, whose error is below that of the 16-bit layers."""
    for table in list(graph.initializers.values()):
        readers, rows = table.consumers(), stored_array(table)
        is_table = all(node.op_type == "Gather" and node.inputs[0] is table for node in readers)
        if not (is_table and rows.dtype == np.float32 and rows.ndim == 2 and rows.size):
            continue
        if 1e-2 < abs(rows).max() < np.finfo(np.float16).max:
            table.const_value, table.dtype = ir.tensor(rows.astype(np.float16)), ir.DataType.FLOAT16
            for reader in readers:
                nodes, axis = Nodes(reader), reader.attributes.get_int("axis", 0)
                narrow = nodes.add("Gather", *reader.inputs, axis=axis)
                replace(reader.outputs[0], nodes.add("Cast", narrow, to=ir.DataType.FLOAT))
                graph.remove(reader, safe=True)
