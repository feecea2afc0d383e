"""Finding the residual branches of a model, which add to a stream and so can go altogether.

One pass is watched. Each layer's output starts a new autograd graph, so the leaves behind a tensor
name the layers that it was computed from.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.overrides import TorchFunctionMode

from models.structure.widths import Widths, layer_widths, makes_channels
from utilities.calls import Arguments
from utilities.modes import evaluating, unfused_transformers
from utilities.nesting import tensors_in

ADDITIONS = (torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__)
MODEL_OUTPUT = ""  # stands among the readers of a layer


@dataclass(frozen=True)
class Branch:
    last: str  # the layer whose output is added to the stream
    scale: Tensor  # what multiplies each of its channels on the way, as a BatchNorm does
    source: str  # a module whose input is the stream, and that is called before `last`
    layers: tuple[str, ...]  # `last`, and the layers that serve only it
    block: str | None  # for a branch of convolutions, the module that holds it and the sum

    def emptied_widths(self, model: nn.Module) -> Widths:
        """Return the widths that remove the branch, or nothing if it cannot be removed."""
        if self.block:
            return {self.block: (0, 0)}
        if any(isinstance(model.get_submodule(name), _ConvNd) for name in self.layers):
            return {}
        widths = layer_widths(model)
        inner = {name: (widths[name][0], 0) for name in self.layers}
        return inner | {self.last: (0, widths[self.last][1])}


def channels_last(layer: nn.Module, values: Tensor) -> Tensor:
    """Move the channels of a layer's inputs or outputs to the last axis."""
    return values.movedim(-1 - len(layer.kernel_size), -1) if isinstance(layer, _ConvNd) else values


def find_branches(model: nn.Module, example: Arguments) -> dict[str, Branch]:
    """Return the branches by their last layer. None has a layer that runs several times."""
    watcher = _Watcher(model)
    with ExitStack() as hooks, evaluating(model), unfused_transformers(), torch.enable_grad():
        for name, module in list(model.named_modules())[1:]:
            hooks.enter_context(module.register_forward_pre_hook(partial(watcher.enter, name)))
            hooks.enter_context(module.register_forward_hook(partial(watcher.leave, name)))
        with watcher:
            watcher.note_reader(MODEL_OUTPUT, example.copy()(model))
    return {branch.last: branch for branch in watcher.branches()}


class _Watcher(TorchFunctionMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.calls: list[tuple[str, tuple[Any, ...]]] = []  # each module with its arguments
        self.returned: dict[str, Any] = {}
        self.leaves: dict[Tensor, str] = {}  # the layers' outputs, in the order of their calls
        self.readers: dict[str, set[str]] = defaultdict(set)  # by layer
        # By last layer: the scale, the modules that were given the stream, and the sum.
        self.sums: dict[str, tuple[Tensor, list[str], Tensor]] = {}

    def enter(self, name: str, module: nn.Module, positional: tuple[Any, ...]) -> None:
        self.calls.append((name, positional))
        if makes_channels(module):
            self.note_reader(name, positional)

    def leave(self, name: str, module: nn.Module, _inputs: object, output: Any) -> Any:
        self.returned[name] = output
        if not (makes_channels(module) and isinstance(output, Tensor)):
            return None
        leaf = output.detach().requires_grad_()
        self.leaves[leaf] = name
        return leaf.clone()

    def note_reader(self, name: str, values: Any) -> None:
        for leaf in self._leaves_behind(values):
            self.readers[self.leaves[leaf]].add(name)

    def _leaves_behind(self, values: Any) -> list[Tensor]:
        seen: set[Any] = set()
        nodes = [tensor.grad_fn for tensor in tensors_in(values)]
        while nodes:
            if (node := nodes.pop()) is not None and node not in seen:
                seen.add(node)
                nodes += [earlier for earlier, _ in node.next_functions]
        return [node.variable for node in seen if getattr(node, "variable", None) in self.leaves]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in ADDITIONS and not kwargs and len(tensors_in(args)) == len(args) == 2:
            self._note_sum(*args)
            self._note_sum(*args[::-1])
        return func(*args, **(kwargs or {}))

    def _note_sum(self, added: Tensor, stream: Tensor) -> None:
        leaves = self._leaves_behind(added)
        if len(leaves) != 1 or not leaves[0].shape == added.shape == stream.shape:
            return
        last, names = self.leaves[leaves[0]], [name for name, _ in self.calls]
        earlier = self.calls[: names.index(last) + 1]
        sources = [name for name, given in earlier if given and given[0] is stream]
        scale = _channel_scale(self.model.get_submodule(last), leaves[0], added)
        if sources and scale is not None:
            self.sums[last] = scale, sources, (added + stream).detach()

    def branches(self) -> list[Branch]:
        names, found = [name for name, _ in self.calls], []
        for last, (scale, sources, total) in self.sums.items():
            layers = [last]
            for name in reversed(self.leaves.values()):
                if self.readers[name] and self.readers[name] <= set(layers):
                    layers.append(name)
            sources = [name for name in sources if names.count(name) == 1]
            if sources and all(names.count(name) == 1 for name in layers):
                blocks = (name for name in sources[::-1] if self._is_block(name, layers, total))
                if block := next(blocks, None):  # with its depthwise layers and norms
                    layers = [f"{block}.{n}" for n in layer_widths(self.model.get_submodule(block))]
                found.append(Branch(last, scale, sources[-1], tuple(layers), block))
        return found

    def _is_block(self, name: str, layers: list[str], total: Tensor) -> bool:
        """Tell whether a module holds just these convolutions, and returns the sum or its ReLU."""
        inside = self.model.get_submodule(name).named_modules(prefix=name)
        makers = {path for path, module in inside if makes_channels(module)}
        output = self.returned[name]
        return (
            makers == set(layers)
            and isinstance(self.model.get_submodule(layers[0]), _ConvNd)
            and isinstance(output, Tensor)
            and any(torch.equal(output, wanted) for wanted in (total, total.relu()))
        )


def _channel_scale(layer: nn.Module, output: Tensor, added: Tensor) -> Tensor | None:
    """Return the factors if each channel of `added` is a multiple of `output`'s plus a constant."""
    (slopes,) = torch.autograd.grad(added, output, torch.ones_like(added), retain_graph=True)
    slopes, before, after = (
        channels_last(layer, t.detach()).flatten(0, -2).float() for t in (slopes, output, added)
    )
    shifts = after - slopes[0] * before
    is_affine = (shifts - shifts[0]).norm() <= 0.02 * after.norm()  # loose enough for 16 bits
    return slopes[0].clone() if is_affine and torch.allclose(slopes, slopes[0]) else None
