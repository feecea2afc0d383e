"""Finding the channels that can only be removed together, and removing them.

The groups come from torch-pruning's dependency graph (Fang et al., "DepGraph", CVPR 2023). That
graph is silently wrong where a model pads, slices or reshapes its channels, as the CIFAR ResNets'
shortcuts do. So each group must pass a trial: removing some of its channels has to give the same
logits as masking them.
"""

import copy
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from models.widths import CONVOLUTIONS, is_channelwise, keep_channels, layer_widths, mixes_channels
from utilities.errors import InputError
from utilities.seeding import seeded

INPUTS, OUTPUTS = 0, 1  # as in `Widths`
N_TRIAL_IMAGES = 4
MOST_VISITS = 16  # of one edge, in the search for one group


@dataclass(frozen=True)
class Member:
    layer: str
    side: int
    positions: Tensor  # on that side of the layer
    channels: Tensor  # for each position, the group's channel; flattening gives one several


@dataclass(frozen=True)
class Group:
    name: str  # of a layer that produces the channels
    width: int
    members: tuple[Member, ...]


# For each group, the channels that go.
Removal = Iterable[tuple[Group, Tensor]]


def remove_channels(model: nn.Module, removal: Removal) -> None:
    for name, (inputs, outputs) in kept_positions(model, removal).items():
        keep_channels(model.get_submodule(name), inputs.nonzero()[:, 0], outputs.nonzero()[:, 0])


def mask_channels(model: nn.Module, removal: Removal) -> None:
    """Leave the shapes, but let no layer read those channels."""
    for name, (inputs, _) in kept_positions(model, removal).items():
        if mixes_channels(layer := model.get_submodule(name)):
            layer.get_parameter("weight").detach()[:, ~inputs] = 0


def kept_positions(model: nn.Module, removal: Removal) -> dict[str, list[Tensor]]:
    """For each layer that a removal touches, True at the inputs and outputs that stay."""
    widths = layer_widths(model)
    kept: dict[str, list[Tensor]] = {}
    for group, channels in removal:
        for member in group.members:
            whole = [torch.ones(width, dtype=torch.bool) for width in widths[member.layer]]
            sides = kept.setdefault(member.layer, whole)
            sides[member.side][member.positions[torch.isin(member.channels, channels)]] = False
    return kept


class Probe:
    """A copy of a model with random weights, so that what it finds depends on the architecture
    alone, and no dead channel hides a mismatch.
    """

    def __init__(self, model: nn.Module, input_shape: Sequence[int]) -> None:
        self.model = copy.deepcopy(model).cpu().float().eval()
        with seeded(0), torch.no_grad():
            self.images = torch.randn(N_TRIAL_IMAGES, *input_shape)
            for name, parameter in self.model.named_parameters():
                if not parameter.is_floating_point():
                    continue
                if parameter.requires_grad_(True).dim() > 1:
                    parameter.normal_(0, parameter[0].numel() ** -0.5)
                else:
                    parameter.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
            for layer in self.model.modules():
                if isinstance(layer, _BatchNorm):  # by batch, which keeps the signal alive
                    layer.running_mean = layer.running_var = None
            self.logits = self.model(self.images)

    def groups(self) -> tuple[list[Group], list[str]]:
        """The groups that can be narrowed, and the names of those that have to stay whole."""
        names = {layer: name for name, layer in self.model.named_modules()}
        uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
        tied = {layer for layer in names if any(uses[id(p)] > 1 for p in layer.parameters(False))}
        graph = _Graph(self.model, self.images[:2])
        traced, groups = graph.layers(), []
        whole = [names[layer] for layer in names if mixes_channels(layer) and layer not in traced]
        seen: set[nn.Module] = set()
        for layer in traced:
            if layer in seen:
                continue
            items = graph.dependants(layer)
            seen.update(item.dep.target.module for item in items if graph.is_output(item))
            group = _as_group(items, graph, names, tied) if items else None
            is_read = group and any(member.side == INPUTS for member in group.members)
            if group and not is_read and group.width == self.logits.shape[1]:
                continue  # the logits
            if group and is_read and self.agrees([(group, _some_channels(group))]):
                groups.append(group)
            else:
                whole.append(names[layer])
        order = list(names.values())
        return sorted(groups, key=lambda g: order.index(g.name)), sorted(whole, key=order.index)

    @torch.no_grad()
    def agrees(self, removal: Removal) -> bool:
        """Whether removing these channels gives the logits of masking them."""
        narrowed, masked = copy.deepcopy(self.model), copy.deepcopy(self.model)
        removal = list(removal)
        try:
            remove_channels(narrowed, removal)
            mask_channels(masked, removal)
            logits, expected = narrowed(self.images), masked(self.images)
        except Exception:  # a model's own checks of its shapes can raise anything
            return False
        tolerance = 0.01 * (expected - self.logits).norm() + 1e-4 * expected.norm()
        return bool(logits.shape == expected.shape and (logits - expected).norm() <= tolerance)


class _Graph:
    """torch-pruning's graph, with a limit on its search, which reshapes can make endless."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        import torch_pruning

        self.graph = torch_pruning.DependencyGraph()
        try:
            with warnings.catch_warnings(action="ignore"), torch.enable_grad():
                self.graph.build_dependency(model, images, verbose=False)
        except Exception as error:  # it has no error of its own
            raise InputError(
                f"torch-pruning cannot follow this model's channels ({type(error).__name__}: "
                f"{error}). Choose another --pattern."
            ) from None
        self.most_positions = 4 * max(max(p.shape, default=1) for p in model.parameters())
        self.visits: Counter[int] = Counter()
        for node in self.graph.module2node.values():
            for edge in node.dependencies:
                edge.index_mapping.append(partial(self._visit, id(edge)))

    def layers(self) -> list[nn.Module]:
        return [m for m in self.graph.module2node if isinstance(m, (*CONVOLUTIONS, nn.Linear))]

    def dependants(self, layer: Any) -> list[Any]:
        """What goes with a layer's outputs; nothing if that cannot be found."""
        self.visits.clear()
        prune = self.graph.get_pruner_of_module(layer).prune_out_channels
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(self.graph.get_pruning_group(layer, prune, [*range(len(layer.weight))]))
        except (ArithmeticError, LookupError, TypeError):
            return []

    def is_output(self, item: Any) -> bool:
        return bool(self.graph.is_out_channel_pruning_fn(item.dep.handler))

    def _visit(self, edge: int, positions: list[Any]) -> list[Any]:
        self.visits[edge] += 1
        if self.visits[edge] > MOST_VISITS or len(positions) > self.most_positions:
            raise OverflowError
        return positions


def _as_group(
    items: Any, graph: _Graph, names: dict[nn.Module, str], tied: set[nn.Module]
) -> Group | None:
    """None if a layer in it cannot be narrowed, or mixes the channels' statistics."""
    members: dict[tuple[str, int], dict[int, int]] = {}
    for item in items:
        layer = item.dep.target.module
        if isinstance(layer, nn.Parameter) or layer in tied:
            return None
        if layer not in names:  # an operation without weights
            continue
        if not (mixes_channels(layer) or is_channelwise(layer)):
            if isinstance(layer, nn.PReLU):  # with one slope for all channels
                continue
            return None
        is_output = is_channelwise(layer) or graph.is_output(item)
        places = members.setdefault((names[layer], OUTPUTS if is_output else INPUTS), {})
        places.update(zip(item.idxs, item.root_idxs, strict=True))
    return Group(
        names[items[0].dep.target.module],
        len(items[0].idxs),
        tuple(
            Member(name, side, torch.tensor(list(places)), torch.tensor(list(places.values())))
            for (name, side), places in members.items()
            if places
        ),
    )


def _some_channels(group: Group) -> Tensor:
    """Irregular, so that no stride or split of the channels can agree by chance."""
    order = torch.randperm(group.width, generator=torch.Generator().manual_seed(group.width))
    return order[: max(1, group.width // 3)]
