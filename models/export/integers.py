"""The graph of a dynamically quantized model: its float graph, with codes for the weights."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from onnxscript import ir

from models.export.editing import Nodes, made_by, only_reader, replace, sizes_of, stored_array
from models.export.onnx_model import WITH_NORM
from models.export.simplifying import drop_unread
from models.quantized.dynamic import DynamicQuantization, encoded
from models.quantized.layers import FULL_BITS

# A BatchNorm that the exporter folds into a weight moves it off its grid by up to this share.
FOLDING_ERROR = 1e-4
N_TRIED_CHANNELS = 4
UNSIGNED_ZERO = 128


class Codes(NamedTuple):
    values: np.ndarray  # int8
    steps: np.ndarray  # They broadcast against the values.
    axis: int
    bits: int


class Product(NamedTuple):
    """A linear layer's nodes, which end with any bias."""

    node: ir.Node
    weight: ir.Value
    is_transposed: bool  # Then the weight is stored outputs x inputs.
    bias: np.ndarray | None
    result: ir.Value


def use_integers(graph: ir.Graph, plan: DynamicQuantization, int8_weights: bool) -> None:
    """Store every weight as its codes, and multiply in integers in the plan's layers.

    Weights of 8 bits are multiplied as uint8 unless `int8_weights` is set: without VNNI, an x86
    processor saturates on int8 codes beyond ±63.
    """
    widths, groups = sorted(set(plan.bits.values())), defaultdict(list)
    codes: dict[ir.Value, Codes] = {}
    for node in graph:
        if (product := _product(node)) and _is_within(node, plan.integer_layers):
            axes = [0 if product.is_transposed else 1]
            if own := codes.get(product.weight) or _codes(product.weight, axes, widths):
                codes[product.weight] = own
                if own.axis in axes:
                    groups[node.inputs[0], own.bits == FULL_BITS].append(product)
    stored: dict[ir.Value, ir.Value] = {}
    for (_, is_wide), products in groups.items():
        _multiply(products, codes, stored, is_unsigned=is_wide and not int8_weights)
    drop_unread(graph)
    for weight in list(graph.initializers.values()):
        if own := codes.get(weight) or _codes(weight, range(len(sizes_of(weight))), widths):
            _decode(weight, own, stored.get(weight))
    drop_unread(graph)


def _is_within(node: ir.Node, layers: Collection[str]) -> bool:
    """The export puts the layer's path before the name of its node."""
    return str(node.name).rpartition("/")[0] in layers


def _product(node: Any) -> Product | None:
    if node.op_type not in ("MatMul", "Gemm"):
        return None
    options = {name: attribute.value for name, attribute in node.attributes.items()}
    weight, is_transposed, result = node.inputs[1], bool(options.get("transB")), node.outputs[0]
    if transposing := made_by(weight, "Transpose"):  # as of a head that is tied to an embedding
        weight, is_transposed = transposing.inputs[0], not is_transposed
    is_plain = options.get("alpha", 1) == options.get("beta", 1) == 1 and not options.get("transA")
    if not (is_plain and weight.is_initializer() and len(weight.shape) == 2):
        return None
    added = node.inputs[2] if len(node.inputs) > 2 else None
    wanted = (weight.shape[0 if is_transposed else 1],)
    adding = None if added else only_reader(result, "Add")
    if adding and np.shape(stored_array(adding.inputs[1])) == wanted:
        added, result = adding.inputs[1], adding.outputs[0]
    if added and np.shape(stored_array(added)) != wanted:
        return None
    return Product(node, weight, is_transposed, stored_array(added), result)


def _codes(weight: Any, axes: Collection[int], widths: list[int]) -> Codes | None:
    """Find the grids on which a weight lies. The exporter may have renamed or transposed it. A
    constant that only comes near a grid, such as a mask of ones, has to keep its values.
    """
    if weight.dtype != ir.DataType.FLOAT or len(weight.shape) < 2 or 0 in weight.shape:
        return None
    array = stored_array(weight)
    values = torch.from_numpy(array if array.flags.writeable else array.copy())
    is_folded = any(str(node.name).endswith(WITH_NORM) for node in weight.consumers())
    for axis, bits in ((axis, bits) for axis in axes for bits in widths):
        if values.shape[axis] == values.numel():  # One step for each value would save nothing.
            continue
        for part in (values.narrow(axis, 0, min(N_TRIED_CHANNELS, values.shape[axis])), values):
            codes, steps = encoded(part, axis, bits)
            grid = codes * steps
            if not (grid.allclose(part, FOLDING_ERROR, atol=0) if is_folded else grid.equal(part)):
                break
        else:
            return Codes(codes.to(torch.int8).numpy(), steps.numpy(), axis, bits)
    return None


def _multiply(
    products: list[Product],
    codes: dict[ir.Value, Codes],
    stored: dict[ir.Value, ir.Value],
    is_unsigned: bool,
) -> None:
    """Write one product for the layers that read one tensor, such as queries, keys and values.
    ONNX Runtime fuses its nodes into one. `stored` gets the codes that other nodes may read too.
    """
    first, nodes = products[0], Nodes(products[0].node)
    name, own = str(first.weight.name), [codes[product.weight] for product in products]
    if len(products) == 1 and not is_unsigned:
        if first.weight not in stored:
            stored[first.weight] = nodes.stored(own[0].values, name)
        matrix = stored[first.weight]
        matrix = nodes.add("Transpose", matrix, perm=[1, 0]) if first.is_transposed else matrix
    else:
        array = np.concatenate([np.moveaxis(one.values, one.axis, 1) for one in own], 1)
        matrix = nodes.stored(array.view(np.uint8) ^ UNSIGNED_ZERO if is_unsigned else array, name)
    steps = np.concatenate([one.steps.ravel() for one in own])
    inputs, step, zero_point = nodes.add("DynamicQuantizeLinear", first.node.inputs[0], n_outputs=3)
    zeros = [nodes.stored(np.full(len(steps), UNSIGNED_ZERO, np.uint8))] if is_unsigned else []
    sums = nodes.add("MatMulInteger", inputs, matrix, zero_point, *zeros)
    sums.producer().name = f"{first.node.name}_in_integers"
    factors = nodes.add("Mul", step, nodes.stored(steps, f"{name}_step"))
    result = nodes.add("Mul", nodes.add("Cast", sums, to=ir.DataType.FLOAT), factors)
    sizes = [one.steps.size for one in own]
    if any(product.bias is not None for product in products):
        pairs = zip(products, sizes, strict=True)
        biases = [np.zeros(n, np.float32) if p.bias is None else p.bias for p, n in pairs]
        result = nodes.add("Add", result, nodes.stored(np.concatenate(biases), f"{name}_bias"))
    parts = [result]
    if len(products) > 1:
        parts = nodes.add("Split", result, nodes.integers(*sizes), axis=-1, n_outputs=len(sizes))
    for product, part in zip(products, parts, strict=True):
        replace(product.result, part)


def _decode(weight: Any, codes: Codes, stored: ir.Value | None) -> None:
    """An embedding decodes only the rows that are looked up. A runtime decodes any other weight
    when it loads the file, which it would not do with DequantizeLinear.
    """
    nodes = Nodes(weight.graph[0])
    stored = stored or nodes.stored(codes.values, weight.name)
    steps = nodes.stored(codes.steps, f"{weight.name}_step")
    for reader in weight.consumers():
        is_lookup = reader.op_type == "Gather" and not reader.attributes.get_int("axis", 0)
        if is_lookup and codes.axis == 0:
            lookup = Nodes(reader)
            rows, own_steps = (lookup.add("Gather", t, reader.inputs[1]) for t in (stored, steps))
            rows = lookup.add("Cast", rows, to=ir.DataType.FLOAT)
            replace(reader.outputs[0], lookup.add("Mul", rows, own_steps))
    replace(weight, nodes.add("Mul", nodes.add("Cast", stored, to=ir.DataType.FLOAT), steps))
