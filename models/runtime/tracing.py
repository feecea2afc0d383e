"""A graph of one call of a module, for calls of the same form."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils import _pytree as pytree

from models.quantized.model import QuantizedModel
from models.runtime.reading import module_of
from models.structure.layers import weight_axes
from models.structure.operators import bypass
from utilities.calls import Arguments
from utilities.copying import copy_of

CALLED = "called"  # the traced module's name in its graph
CONSTANTS = (type(None), bool, int, float, str)


def split(call: Arguments) -> tuple[list[Tensor], Any]:
    """The tensors of a call, and its form, which has all the rest."""
    leaves, structure = pytree.tree_flatten((call.positional, dict(call.keywords)))
    others = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], (structure, others)


def is_plain(call: Arguments) -> bool:
    return all(other is Tensor or isinstance(other, CONSTANTS) for other in split(call)[1][1])


class _OnTensors(nn.Module):
    def __init__(self, module: nn.Module, form: Any) -> None:
        super().__init__()
        self.add_module(CALLED, module)
        self.form = form

    def forward(self, tensors: Any) -> Any:
        structure, others = self.form
        numbers = iter(range(len(others)))
        leaves = [tensors[next(numbers)] if other is Tensor else other for other in others]
        positional, keywords = pytree.tree_unflatten(leaves, structure)
        return self.get_submodule(CALLED)(*positional, **keywords)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        """A module with hooks is called as it is, so that they run each time."""
        has_hooks = module._forward_hooks or module._forward_pre_hooks
        return bool(has_hooks or weight_axes(module)) or super().is_leaf_module(module, name)


def traced_call(module: nn.Module, call: Arguments) -> fx.GraphModule:
    """It takes the list of the call's tensors. Raises whatever the module's code raises."""
    twin = copy_of(module, shared=(*module.parameters(), *module.buffers()))
    twin._forward_hooks.clear()  # they run around the graph, as they did around `forward`
    twin._forward_pre_hooks.clear()
    root = _OnTensors(twin, split(call)[1])
    graph = _graph_of(twin) if isinstance(twin, QuantizedModel) else _Tracer().trace(root)
    held = (
        value
        for part in twin.modules()
        for value in (*vars(part).values(), *part._buffers.values())
    )
    if any(isinstance(leaf, fx.Proxy) for value in held for leaf in pytree.tree_leaves(value)):
        raise ValueError("it keeps values between calls")
    network = fx.GraphModule(root, graph)
    for node in list(graph.nodes):
        if isinstance(module_of(node), nn.Identity | _DropoutNd) and len(node.all_input_nodes) == 1:
            bypass(node)
        elif node.target is torch._assert:
            _drop_if_about_axes(node)
    network.recompile()
    return network


def _graph_of(model: QuantizedModel) -> fx.Graph:
    """Its own graph, whose nodes know how they move quantized values."""
    graph = copy.deepcopy(model.traced_graph)
    for node in graph.nodes:
        if node.op in ("call_module", "get_attr"):
            node.target = f"{CALLED}.{node.target}"
    images = next(iter(graph.nodes))
    with graph.inserting_after(images):
        first = graph.call_function(operator.getitem, (images, 0))
    images.replace_all_uses_with(first, lambda user: user is not first)
    images.target, images.args, images.type = "tensors", (), None
    first.meta = dict(images.meta)
    return graph


def _drop_if_about_axes(check: fx.Node) -> None:
    """timm's norms assert their input's `ndim`, which would part them from the layer before."""
    chain = [check]
    while len(chain) < 3 and len(chain[-1].all_input_nodes[:1]) == 1:
        chain.append(chain[-1].all_input_nodes[0])
    if len(chain) < 3 or chain[2].target is not getattr or chain[2].args[1] != "ndim":
        return
    for node in (*chain, *check.all_input_nodes[1:]):
        if not node.users:
            node.graph.erase_node(node)
