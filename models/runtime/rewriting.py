"""Rewriting an ONNX graph, so that each run of layers is one node of the sparse kernels."""

import json
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript import ir
from scipy.cluster.hierarchy import DisjointSet
from torch import nn

from models.export.onnx_model import (
    COUNTS_KEY,
    SPARSE_DOMAIN,
    SPARSE_OPERATOR,
    OnnxModel,
    weight_counts,
)
from models.export.transformers import fuse_attention, halve_embeddings, keep_sums_from_norms
from models.quantized.dynamic import with_float_inputs
from models.runtime.fusion import Chain, find_chains, grid_of
from models.runtime.program import Program, Step
from models.structure.inputs import ModelInputs
from utilities.calls import Arguments
from utilities.nesting import compared

logger = logging.getLogger("prunelab")

INT16_TOLERANCE = 0.1  # of the largest output
N_CHECKED = 4  # of the calibration's batches
REPORTS = "prunelab_reports"


class Covered(NamedTuple):
    report: int  # the place of the layer's seconds among the reports
    arithmetic: str
    fused: tuple[str, ...]


class SparseGraph:
    """A graph whose layers run on the kernels, in float until `calibrate` is called.

    Args:
        dense: An ordinary graph with the shapes of its values. It is left as it is.
        is_wanted: Whether to take a layer that the kernels cover.
    """

    def __init__(
        self, dense: onnx.ModelProto, is_wanted: Callable[[Step], bool] = lambda _: True
    ) -> None:
        self.model: Any = ir.from_proto(dense)
        graph = self.model.graph
        self.model.metadata_props[COUNTS_KEY] = json.dumps(weight_counts(dense.graph))
        self.runs = _runs(graph, find_chains(graph, is_wanted))
        self.programs: dict[Any, Program] = {}
        # A node reports whether it saturated, and then the seconds of each step.
        *self.flags, self.n_reported = accumulate((1 + len(run) for run in self.runs), initial=0)
        for number, chains in enumerate(self.runs):
            node, program = _replace(graph, chains, f"sparse_{number}")
            self.programs[node] = program
        fuse_attention(graph)
        keep_sums_from_norms(graph)
        graph.sort()
        RemoveUnusedNodesPass()(self.model)
        if self.runs:
            graph.opset_imports[SPARSE_DOMAIN] = 1
        self._pack()

    def calibrate(self, feeds: Sequence[dict[str, np.ndarray]]) -> bool:
        """Go over to 16 bits, with room for what the graph computes from these inputs. Return
        False if the outputs are then too far off, or if nothing changes. The caller keeps its float
        graph in that case.
        """
        graph = self.model.graph
        programs = {node: one for node, one in self.programs.items() if not one.input_grids}
        if not (programs and feeds):
            return False
        read = dict.fromkeys(value for node in programs for value in node.inputs[1:])
        added = [value for value in read if not (value.is_graph_input() or value.is_graph_output())]
        in_float, n_outputs = OnnxModel(self._serialised(added)), len(graph.outputs)
        names, expected = [value.name for value in (*graph.outputs, *added)], []
        for number, feed in enumerate(feeds):
            found = in_float.run(feed)
            arrays = feed | dict(zip(names, found, strict=True))
            for node, program in programs.items():
                program.calibrate([torch.tensor(arrays[value.name]) for value in node.inputs[1:]])
            if is_checked(number, len(feeds)):
                expected.append((feed, list(map(torch.from_numpy, found[:n_outputs]))))
        self._pack()
        halve_embeddings(graph)
        run = OnnxModel(self.content()).run
        return are_close((list(map(torch.from_numpy, run(feed))), old) for feed, old in expected)

    def content(self, with_reports: bool = False) -> bytes:
        """Return the file. `with_reports` adds a last output, with every node's report in a row."""
        if not (with_reports and self.programs):
            return self._serialised([])
        joined = ir.node("Concat", [node.outputs[0] for node in self.programs], {"axis": 0})
        joined.outputs[0].name, joined.outputs[0].dtype = REPORTS, ir.DataType.FLOAT
        self.model.graph.append(joined)
        try:
            return self._serialised(joined.outputs)
        finally:
            self.model.graph.remove(joined, safe=True)

    def layers(self) -> dict[str, Covered]:
        """Describe the layers that the kernels compute, by their paths in the model."""
        runs = zip(self.flags, self.runs, self.programs.values(), strict=True)
        return {
            chain.layer: Covered(flag + number, program.arithmetic.name.lower(), chain.fused)
            for flag, run, program in runs
            for number, chain in enumerate(run, 1)
            if chain.is_layer
        }

    def _pack(self) -> None:
        for node, program in self.programs.items():
            stored: Any = node.inputs[0]
            stored.const_value = ir.tensor(np.frombuffer(program.packed(), np.uint8))
            stored.shape = stored.const_value.shape

    def _serialised(self, more_outputs: Sequence[ir.Value]) -> bytes:
        proto = ir.to_proto(self.model)
        proto.graph.output.extend(map(ir.to_proto, more_outputs))
        return bytes(proto.SerializeToString())


def is_checked(number: int, n_batches: int) -> bool:
    """Choose a few calibration batches from all over, since outputs may take much memory."""
    return number % math.ceil(n_batches / N_CHECKED) == 0


def are_close(outputs: Iterable[tuple[Any, Any]]) -> bool:
    """Compare each batch's outputs in 16 bits with those in float, and warn if they differ."""
    if not (is_close := all(compared(*pair, INT16_TOLERANCE)[1] for pair in outputs)):
        logger.warning("16 bits are too coarse for this model, so it stays in float.")
    return is_close


def write_sparse_onnx(
    model: nn.Module,
    metadata: dict[str, str],
    inputs: ModelInputs,
    calibration: Sequence[Arguments] = (),
    **_for_others: Any,
) -> bytes:
    """Put every layer that the kernels cover on them, with `calibration` in 16 bits."""
    from models.export.onnx_export import to_onnx  # It is slow to import.

    graph = SparseGraph(to_onnx(with_float_inputs(model), inputs, metadata))
    content, layers = graph.content(), graph.layers()
    if calibration:
        feeds = OnnxModel(content).feeds
        if graph.calibrate([f for c in calibration for f in feeds(*c.positional, **c.keywords)]):
            content, layers = graph.content(), graph.layers()
    kinds = Counter(covered.arithmetic for covered in layers.values())
    counts = ", ".join(f"{count} in {kind}" for kind, count in kinds.items())
    logger.info("Layers on the sparse kernels: %s.", counts or "none")
    return content


def _runs(graph: ir.Graph, chains: list[Chain]) -> list[list[Chain]]:
    """Group the chains that one node can compute, each group in order.

    A node's stage counts how often the way to it changes between ONNX Runtime and a kind of
    program. Nothing else can lie between two chains of one stage and kind, so they may be merged.
    """
    by_last = {chain.nodes[-1]: chain for chain in chains}
    inner = {node for chain in chains for node in chain.nodes[:-1]}
    places: dict[ir.Node | None, tuple[int, Any]] = {None: (0, None)}
    for node in (node for node in graph if node not in inner):
        chain = by_last.get(node)
        kind = chain and (chain.n_axes, bool(chain.step.grid))
        values = _read_by(chain) if chain else list(filter(None, node.inputs))
        earlier = [places[value.producer()] for value in values]
        if any(attribute.type is ir.AttributeType.GRAPH for attribute in node.attributes.values()):
            earlier = list(places.values())  # A subgraph may read any earlier value.
        places[node] = max((n + (other != kind) for n, other in earlier), default=0), kind
    ordered = [by_last[node] for node in graph if node in by_last]
    linked = DisjointSet()
    for chain in ordered:
        keys = [(places[chain.nodes[-1]], name) for name in (chain.step.result, *chain.step.reads)]
        for key in keys:
            linked.add(key)
            linked.merge(keys[0], key)
    runs = defaultdict(list)
    for chain in ordered:
        runs[linked[places[chain.nodes[-1]], chain.step.result]].append(chain)
    return [run for run in runs.values() if any(chain.is_layer for chain in run)]


def _read_by(chain: Chain) -> list[ir.Value]:
    values = {value.name: value for node in chain.nodes for value in node.inputs if value}
    return [values[name] for name in chain.step.reads]


def _replace(graph: ir.Graph, chains: list[Chain], name: str) -> tuple[ir.Node, Program]:
    nodes = [node for chain in chains for node in chain.nodes]
    inside, n_axes = set(nodes), chains[0].n_axes
    inputs: dict[Any, int] = {}
    for chain in chains:
        step = chain.step
        n_read = step.n_channels if step.weight is None else step.weight.shape[1] * step.groups
        pairs = zip(_read_by(chain), (n_read, step.n_channels), strict=False)
        inputs |= {value: n for value, n in pairs if value.producer() not in inside}
    results: list[Any] = [
        chain.result
        for chain in chains
        if chain.result.is_graph_output() or not inside.issuperset(chain.result.consumers())
    ]
    program = Program(
        [chain.step for chain in chains],
        {value.name: n_channels for value, n_channels in inputs.items()},
        [value.name for value in results],
        n_axes,
        {v.name: v.meta.get("grid") or grid_of(v) for v in inputs if chains[0].step.grid},  # type: ignore[misc]
    )
    stored = ir.Value(
        name=f"{name}_program",
        const_value=ir.tensor(np.zeros(0, np.uint8)),
        type=ir.TensorType(ir.DataType.UINT8),
    )
    graph.register_initializer(stored)
    node = ir.node(
        SPARSE_OPERATOR,
        [stored, *inputs],
        domain=SPARSE_DOMAIN,
        num_outputs=1 + len(results),
        name=name,
    )
    node.outputs[0].name = f"{name}_report"
    for old, new in zip(results, node.outputs[1:], strict=True):
        new.meta["grid"] = grid_of(old)  # A later run may read it, when its quantizer is gone.
    ir.convenience.replace_nodes_and_values(
        graph, nodes[-1], nodes, [node], results, node.outputs[1:]
    )
    return node, program
