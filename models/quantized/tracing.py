"""From a float model to a graph for evaluation, in which nothing works in place."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, get_args

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from models.loading.fitting import takes_contiguous_images
from models.quantized.operations import Kind, classify
from models.quantized.shape_tracing import OneInputTracer, Undecidable, trace_with_shapes
from models.structure.nesting import compared
from utilities.errors import InputError
from utilities.metrics.layers import PRUNABLE_LAYERS, weight_axes
from utilities.metrics.reparametrizations import copy_of

# What the model's code learns of sizes while it is traced: nothing, as in plain torch.fx; the
# outcomes of its comparisons; or the sizes as plain numbers. Each leaves fewer sizes free.
Sizes = Literal["unknown", "compared", "fixed"]
TOLERANCE = 1e-3


class _Tracer(OneInputTracer):
    def __init__(self, version: int) -> None:
        super().__init__()
        self.version, self.was_asked = version, False

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_layer = weight_axes(module) if self.version > 1 else isinstance(module, PRUNABLE_LAYERS)
        return bool(is_layer) or super().is_leaf_module(module, name)

    # The model's code may catch the error that these raise, and go on as if it had an answer.
    def to_bool(self, obj: fx.Proxy) -> bool:
        self.was_asked = True
        return super().to_bool(obj)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Proxy(fx.Proxy):
    tracer: _Tracer

    def __hash__(self) -> int:
        self.tracer.was_asked = True
        return id(self)


def most_general_sizes(model: nn.Module, samples: Tensor, version: int) -> Sizes:
    """The first way of tracing whose graph computes what the model does, also at other sizes."""
    trials = [(images, _output(model, images)) for images in _in_other_sizes(samples)]
    *general, last = get_args(Sizes)
    for sizes in general:
        with suppress(Exception):  # the model's own code can raise anything on a tracer's nodes
            _check_graph(traced(model, trials[0][0], version, sizes), model, trials)
            return sizes
    _check_graph(traced(model, trials[0][0], version, last), model, trials)
    return last


def stored_sizes(model: nn.Module, images: Tensor, version: int) -> Sizes:
    """For a model that was stored without its `Sizes`. Fixed sizes make constants, which are stored
    with the weights, so only a graph without constants can be traced more generally.
    """
    with suppress(Exception):
        _Tracer(version).trace(copy_of(model).eval())
        return "unknown"
    keys = traced(model, images, version, "fixed").state_dict().keys()
    with suppress(Exception):
        network = traced(model, images, version, "compared")
        _check_graph(network, model, [(images, _output(model, images))])
        if network.state_dict().keys() == keys:
            return "compared"
    return "fixed"


def traced(
    model: nn.Module, images: Tensor, version: int = 1, sizes: Sizes = "unknown"
) -> fx.GraphModule:
    """Trace a copy, and note each node's kind. `version` is that of `Quantization`."""
    model = copy_of(model).eval()
    if version > 2:  # a cache is then filled, whether or not this instance has ever run
        model(images.clone())
    graph = _graph_of(model, images, _Tracer(version), sizes)
    network = fx.GraphModule(model, graph)
    for node in list(graph.nodes):
        _simplify(node, called_module(network, node))
    if takes_contiguous_images(model):
        insert_after(next(iter(graph.nodes)), "call_method", "clone").kwargs = {
            "memory_format": torch.contiguous_format
        }
    graph.eliminate_dead_code()
    needed = {graph.output_node()}
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    for node, value in evaluate(network, graph, images):
        if node not in needed:  # it only serves a condition
            node.meta["kind"] = Kind.SHAPE
            continue
        is_float = isinstance(value, Tensor) and value.is_floating_point()
        if is_float and (node.op == "placeholder" or any(map(_depends, node.all_input_nodes))):
            node.meta["n_dims"] = value.dim()
        node.meta["kind"] = classify(node, called_module(network, node))
    return network


def refuse_other_outputs(model: nn.Module, found: Any, expected: Any) -> None:
    if not compared(found, expected, TOLERANCE)[1]:
        raise InputError(
            f"{type(model).__name__} computes other logits once it is traced, so it cannot be "
            "quantized. Does it have hooks, change a shared tensor in place, or draw random "
            "numbers in evaluation?"
        )


def evaluate(root: nn.Module, graph: fx.Graph, images: Tensor) -> Iterator[tuple[fx.Node, Any]]:
    """Each node with its value, which is freed after its last use. The logits come last."""
    interpreter = fx.Interpreter(root, graph=graph)
    for node in graph.nodes:
        value = images if node.op == "placeholder" else interpreter.run_node(node)
        interpreter.env[node] = value
        yield node, value
        for used_up in interpreter.user_to_last_uses.get(node, ()):
            del interpreter.env[used_up]


def called_module(root: nn.Module, node: fx.Node) -> nn.Module | None:
    return root.get_submodule(str(node.target)) if node.op == "call_module" else None


def insert_after(node: fx.Node, op: str, target: Any, *arguments: Any) -> fx.Node:
    """A new node that takes `node`, and that all of its users take instead."""
    with node.graph.inserting_after(node):
        new = node.graph.create_node(op, target, (node, *arguments))
    node.replace_all_uses_with(new, lambda user: user is not new)
    new.meta |= {key: node.meta[key] for key in node.meta.keys() & {"n_dims"}}
    return new


def bypass(node: fx.Node) -> None:
    node.replace_all_uses_with(node.all_input_nodes[0])
    node.graph.erase_node(node)


def _in_other_sizes(samples: Tensor) -> Iterator[Tensor]:
    """Two samples, then three, then one, which is also repeated or cut along each axis."""
    yield from (samples[torch.arange(size) % len(samples)] for size in (2, 3, 1))
    for axis, size in list(enumerate(samples.shape))[1:]:
        for other in filter(None, (2 * size, size + 1, size // 2)):
            yield samples[:1].index_select(axis, torch.arange(other) % size)


def _output(model: nn.Module, images: Tensor) -> Any:
    """None if the model does not take this input. A copy runs, since a model may keep state."""
    with suppress(Exception):
        return copy_of(model, (*model.parameters(),))(images.clone())


def _check_graph(
    network: fx.GraphModule, model: nn.Module, trials: list[tuple[Tensor, Any]]
) -> None:
    """The graph may refuse an input, but must not crash or answer differently."""
    for images, expected in (trial for trial in trials if trial[1] is not None):
        try:
            found = fx.Interpreter(network).run(images)
        except InputError:
            continue
        except Exception as error:  # the model's own operations can raise anything
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{type(model).__name__} takes an input of {list(images.shape)}, but fails on it "
                f"once it is traced ({reason}), so it cannot be quantized."
            ) from None
        refuse_other_outputs(model, found, expected)


def _graph_of(model: nn.Module, images: Tensor, tracer: _Tracer, sizes: Sizes) -> fx.Graph:
    try:
        if sizes != "unknown":
            is_fixed = sizes == "fixed"
            return trace_with_shapes(model, images.shape[1:], tracer.is_leaf_module, is_fixed)
        graph = tracer.trace(model)
        if tracer.was_asked and tracer.version > 2:
            raise Undecidable("it asks about a size")
        return graph
    except Exception as error:  # the model's own code can raise anything
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        advice = (
            " Its forward may branch and loop on shapes, but not on a tensor's values or on the "
            "batch size, and must not pass those to int() or range()."
        )
        if not isinstance(error, Undecidable):
            reason = f"{type(error).__name__}: {reason}"
            advice = advice if "as an integer" in reason else ""
        raise InputError(
            f"{type(model).__name__} cannot be traced by torch.fx, so it cannot be quantized "
            f"({reason}).{advice}"
        ) from None


def _simplify(node: fx.Node, module: nn.Module | None) -> None:
    if node.target is torch._assert:
        node.graph.erase_node(node)
    elif isinstance(module, nn.Identity | _DropoutNd):
        bypass(node)
    elif _make_out_of_place(node, module):
        # Whatever read the changed tensor afterwards now reads the result.
        node.all_input_nodes[0].replace_all_uses_with(node, lambda user: user > node)


def _make_out_of_place(node: fx.Node, module: nn.Module | None) -> bool:
    """Whether it was in place. Values that are cached or observed must stay as they were."""
    if module is not None and hasattr(module, "inplace"):
        vars(module).setdefault("was_inplace", module.inplace)  # it may be called again
        vars(module)["inplace"] = False
        return bool(module.was_inplace)
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
        return True
    name = str(node.target if node.op == "call_method" else getattr(node.target, "__name__", ""))
    if name.endswith("_") and callable(getattr(torch.Tensor, name[:-1], None)):
        node.op, node.target = "call_method", name[:-1]
        return True
    return False


def _depends(node: fx.Node) -> bool:
    """On the images' values, as the tuple that `unbind` returns does too."""
    if node.meta["kind"] is Kind.SHAPE:
        return False
    return "n_dims" in node.meta or any(map(_depends, node.all_input_nodes))
