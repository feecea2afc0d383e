"""Finding the chains of nodes that are one step: a layer with its BatchNorm, sum and activation."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import fx

from models.quantized.layers import Form, QuantizedLayer, Quantizer
from models.runtime import reading
from models.runtime.native import Curve
from models.runtime.reading import SIZE, array_of, grid_of, module_of, operand_of
from models.runtime.steps import Convolution, MaxPool, Step
from models.structure.layers import is_transposed_linear, weight_axes


@dataclass
class Chain:
    step: Any
    nodes: list[fx.Node]  # the step takes the place of the last
    n_axes: int  # as for a `Segment`
    layer: str | None = None  # without one, it is only worth it between other steps

    def following(self, taken: Collection[fx.Node]) -> fx.Node | None:
        """The one node that reads what the chain gives."""
        users = list(self.nodes[-1].users)
        return users[0] if len(users) == 1 and users[0] not in taken else None

    def extended(self, node: fx.Node, **changes: Any) -> "Chain":
        step = replace(self.step, result=node.name, **changes)
        return replace(self, step=step, nodes=[*self.nodes, node])


def find_chains(graph: fx.Graph, left_out: Collection[str]) -> tuple[list[Chain], dict[str, str]]:
    """Also returns, for each layer that the kernels do not cover, the reason."""
    chains, reasons, taken = [], {}, set[fx.Node]()
    for node in graph.nodes:
        is_layer = node.op == "call_module" and weight_axes(reading.called_by(node))
        if not is_layer or node.target in left_out:
            continue
        if obstacle := _obstacle(node):
            reasons[node.target] = obstacle
            continue
        chains.append(_in_integers(node, taken) or _with_tail(_layer_chain(node), taken))
        taken.update(chains[-1].nodes)
    for node in graph.nodes:
        if node not in taken and (chain := _joining_chain(node)):
            is_open = isinstance(chain.step, Convolution) and not chain.step.grid
            chains.append(_with_tail(chain, taken) if is_open else chain)
            taken.update(chains[-1].nodes)
    return chains, reasons


def _obstacle(node: fx.Node) -> str | None:
    if (layer := module_of(node)) is None:
        return "it has hooks"
    if (n_axes := reading.n_axes_of(layer)) is None:
        return f"the kernels have no {type(layer).__name__.removeprefix('Quantized')}"
    if not operand_of(node) or len(node.args) > 1 or node.kwargs or not reading.n_values(node):
        return "it does not get one float32 tensor"
    if n_axes and len(node.meta[SIZE]) != 2 + n_axes:
        return "its input has no batch axis"
    if n_axes and layer.padding_mode != "zeros":
        return f"the kernels have no {layer.padding_mode} padding"
    step = _layer_chain(node).step
    if any(step.gap(-a % 2) > max(3, node.meta[SIZE][-a] / 4) for a in range(1, 1 + n_axes)):
        return "it reaches so far that the kernels would compute mostly padding"
    return None


@torch.no_grad()
def _layer_chain(node: fx.Node) -> Chain:
    layer = module_of(node)
    n_axes, weight, bias = reading.n_axes_of(layer), layer.weight, layer.bias
    assert n_axes is not None
    if isinstance(layer, QuantizedLayer):
        weight, bias = layer.effective()
    form: dict[str, Any] = {}
    if n_axes:
        sides = [*layer._reversed_padding_repeated_twice, 0, 0]
        form = {
            "stride": (1, *layer.stride)[-2:],
            "dilation": (1, *layer.dilation)[-2:],
            "padding": (tuple(sides[2:4]), tuple(sides[:2])),
            "groups": layer.groups,
        }
    kernel = _as_kernel(layer, weight)
    shift = np.zeros(len(kernel), np.float32) if bias is None else array_of(bias)
    source = node.all_input_nodes[0].name
    step = Convolution(source=source, result=node.name, weight=kernel, bias=shift, **form)
    return Chain(step, [node], n_axes, str(node.target))


def _as_kernel(layer: Any, weight: torch.Tensor) -> np.ndarray:
    weight = weight.T if is_transposed_linear(layer) else weight
    return array_of(weight.reshape(*weight.shape[:2], *(1, 1, *weight.shape[2:])[-2:]))


def _with_tail(chain: Chain, taken: Collection[fx.Node]) -> Chain:
    """With as much as follows of BatchNorm, a sum and an activation."""
    is_bare = not chain.step.residual and chain.step.activation == reading.Activation()
    node = chain.following(taken)
    has_channels_second = chain.n_axes or len(chain.nodes[-1].meta[SIZE]) == 2
    if node and is_bare and has_channels_second and (norm := reading.normalisation_of(node)):
        weight = chain.step.weight * norm[0].astype(np.float32)[:, None, None, None]
        chain = chain.extended(node, weight=weight, bias=chain.step.bias * norm[0] + norm[1])
    # Between linear layers, a residual would have to be transposed, which costs what adding does.
    if is_bare and chain.n_axes and (found := _sum_after(chain, taken)):
        chain = chain.extended(found[0], residual=found[1].name)
    node = chain.following(taken)
    is_linear = chain.step.activation == reading.Activation()
    if node and is_linear and operand_of(node) and (activation := reading.activation_of(node)):
        chain = chain.extended(node, activation=activation)
    return chain


def _sum_after(chain: Chain, taken: Collection[fx.Node]) -> tuple[fx.Node, fx.Node] | None:
    """The sum that alone reads the chain, and its other summand."""
    node = chain.following(taken)
    if node is None or not (summands := reading.summands_of(node)):
        return None
    other = summands[summands[0] is chain.nodes[-1]]
    return None if _changes_shared_value(node) else (node, other)


def _changes_shared_value(node: fx.Node) -> bool:
    """Whether it works in place on a tensor that is read again, which a step would not change."""
    name = str(getattr(node.target, "__name__", node.target))
    is_in_place = node.kwargs.get("inplace") or getattr(module_of(node), "inplace", False)
    is_in_place = is_in_place or (node.op != "call_module" and name.endswith("_"))
    return bool(is_in_place) and any(user > node for user in node.all_input_nodes[0].users)


@torch.no_grad()
def _in_integers(node: fx.Node, taken: Collection[fx.Node]) -> Chain | None:
    """For a layer with symmetric weights that lies between quantizers."""
    layer, source_grid = module_of(node), grid_of(node.all_input_nodes[0])
    if not (isinstance(layer, QuantizedLayer) and source_grid):
        return None
    quantizer, chain = layer.weight_quantizer, _layer_chain(node)
    if quantizer.form is not Form.SYMMETRIC or not quantizer.is_on:
        return None
    chain.step = replace(
        chain.step,
        weight=_as_kernel(layer, quantizer.codes(layer.weight)).astype(np.int8),
        weight_steps=np.broadcast_to(array_of(quantizer.step()), len(chain.step.weight)),
        source_grid=source_grid,
    )
    if not (alone := _up_to_quantizer(chain, taken)):
        return None
    found = _sum_after(alone, taken) if alone.step.activation == reading.Activation() else None
    if not (found and (residual_grid := grid_of(found[1]))):
        return alone
    grids = {"own_grid": alone.step.grid, "residual_grid": residual_grid}
    return (
        _up_to_quantizer(alone.extended(found[0], residual=found[1].name, **grids), taken) or alone
    )


def _up_to_quantizer(chain: Chain, taken: Collection[fx.Node]) -> Chain | None:
    node = chain.following(taken)
    if node and (activation := reading.activation_of(node)) and activation.curve is Curve.CLAMP:
        chain = chain.extended(node, activation=activation)
        node = chain.following(taken)
    if node and isinstance(module_of(node), Quantizer) and (grid := grid_of(node)):
        return chain.extended(node, grid=grid)
    return None


def _joining_chain(node: fx.Node) -> Chain | None:
    """Pooling, or a BatchNorm, sum, activation or selection that follows no layer."""
    source = operand_of(node)
    if not source or len(source.meta[SIZE]) != 4 or not reading.n_values(node):
        return None
    n_channels, grid = source.meta[SIZE][1], grid_of(source)
    common: dict[str, Any] = {"source": source.name, "result": node.name}
    moved: dict[str, Any] = common | {"source_grid": grid, "grid": grid}
    step: Step
    if pooling := reading.pooling_of(node):
        step = MaxPool(**moved, **pooling)
    elif selection := reading.selection_of(node, n_channels):
        weight = selection[0][..., None, None].astype(np.int8 if grid else np.float32)
        ones = np.ones(len(weight), np.float32)
        step = Convolution(
            **moved, weight=weight, bias=0 * ones, weight_steps=ones, stride=selection[1]
        )
    elif grid or _changes_shared_value(node):
        return None
    else:
        factor, shift = np.ones(n_channels), np.zeros(n_channels)
        if norm := reading.normalisation_of(node):
            factor, shift = norm
        elif summands := reading.summands_of(node):
            common["residual"] = summands[1].name
        elif activation := reading.activation_of(node):
            common["activation"] = activation
        else:
            return None
        weight = factor.astype(np.float32).reshape(-1, 1, 1, 1)
        step = Convolution(**common, weight=weight, bias=shift, groups=n_channels)
    return Chain(step, [node], 2)
