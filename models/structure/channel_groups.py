"""Finding the channels that can only be removed together, and removing them.

One pass shows which channels are tied, but not whether the model's code has their number written
into it. So each group must pass a trial: removing some of its channels has to give the same outputs
as masking them.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from models.structure.channel_flow import INPUTS, NO_CHANNEL, OUTPUTS, ChannelFlow
from models.structure.reparametrizations import form_of, plain_copy
from models.structure.widths import (
    channels_of_weight,
    has_fixed_shape,
    is_channelwise,
    keep_channels,
    layer_widths,
    makes_channels,
    mixes_channels,
    sizes_following,
)
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.modes import execution_order, return_all_outputs, training_only_layers
from utilities.nesting import tensors_in
from utilities.seeding import seeded

N_TRIAL_SAMPLES = 4
ARE_OUTPUTS = "the model returns them"
DROPOUTS = {function for name, function in vars(functional).items() if "dropout" in name}


@dataclass(frozen=True)
class Member:
    """One side of a layer that holds some of a group's channels."""

    layer: str
    side: int
    positions: Tensor  # on that side of the layer
    channels: Tensor  # for each position, the group's channel; flattening gives one several


@dataclass(frozen=True)
class ChannelGroup:
    name: str  # of a layer that produces the channels
    width: int
    members: tuple[Member, ...]
    # For each channel, its part of a split, a padding or a grouped convolution, if there are
    # several. All parts have to lose the same share.
    parts: Tensor | None = None
    is_padding: bool = False  # then its layers have other channels too, and it may go altogether
    # Single channels of plain layers, not split or padded. A run of release 0.1 narrows only those.
    is_simple: bool = True

    def step(self, multiple: int) -> int:
        """Return the fewest channels that can go, if layers' widths stay a multiple of this."""
        made = next(m for m in self.members if (m.layer, m.side) == (self.name, OUTPUTS))
        fewest = multiple // math.gcd(multiple, len(made.positions) // self.width)
        sizes = [self.width] if self.parts is None else self.parts.bincount().tolist()
        return math.lcm(fewest, self.width // math.gcd(*sizes))

    def balanced(self, order: Tensor) -> Tensor:
        """Keep the order within each part, and let the parts take turns."""
        if self.parts is None:
            return order
        is_in = functional.one_hot(self.parts[order]).double()
        shares = ((is_in.cumsum(0) / is_in.sum(0)) * is_in).sum(1)
        return order[shares.argsort(stable=True)]


# For each group, the channels that go.
Removal = Iterable[tuple[ChannelGroup, Tensor]]
_Place = tuple[str, int, int]  # a layer, its side, and a position on it


def remove_channels(model: nn.Module, removal: Removal) -> None:
    with sizes_following(model):
        for name, sides in kept_positions(model, removal).items():
            keep_channels(model.get_submodule(name), *(side.nonzero()[:, 0] for side in sides))


def mask_channels(model: nn.Module, removal: Removal) -> None:
    """Leave the shapes, but let no layer read those channels."""
    for name, unread in unread_weights(model, removal).items():
        form_of(model.get_submodule(name)).zero(unread)


def unread_weights(model: nn.Module, removal: Removal) -> dict[str, Tensor]:
    """Return a mask for each layer, which is True at the weights that read a removed channel."""
    found = {}
    for name, (inputs, _) in kept_positions(model, removal).items():
        if makes_channels(layer := model.get_submodule(name)) and not inputs.all():
            found[name] = torch.zeros_like(form_of(layer).stored, dtype=torch.bool)
            found[name][~inputs[channels_of_weight(layer)[INPUTS]]] = True
    return found


def kept_positions(model: nn.Module, removal: Removal) -> dict[str, list[Tensor]]:
    """Mark the inputs and the outputs that stay, for each layer that a removal touches."""
    widths = layer_widths(model)
    kept: dict[str, list[Tensor]] = {}
    for group, channels in removal:
        for member in group.members:
            whole = [torch.ones(width, dtype=torch.bool) for width in widths[member.layer]]
            sides = kept.setdefault(member.layer, whole)
            sides[member.side][member.positions[torch.isin(member.channels, channels)]] = False
    return kept


class ChannelTracer:
    """The tracer works on a copy of the model with random weights, so that the groups depend on the
    architecture alone, and no dead channel hides a mismatch. If some layers run only in training,
    it tries both modes.
    """

    def __init__(self, model: nn.Module, example: Arguments) -> None:
        self.fixed = [name for name, layer in model.named_modules() if has_fixed_shape(layer)]
        self.model = plain_copy(model).cpu().float().eval()
        self.makers = [name for name, layer in self.model.named_modules() if makes_channels(layer)]
        self.causes: dict[str, str] = {}  # by layer, why its channels have to stay whole
        return_all_outputs(self.model)
        self.inputs = example.mapped(lambda t: (t.float() if t.is_floating_point() else t).cpu())
        with seeded(0), torch.no_grad():
            for name, parameter in self.model.named_parameters():
                if not parameter.is_floating_point():
                    continue
                if parameter.dim() > 1:
                    parameter.normal_(0, parameter[0].numel() ** -0.5)
                else:
                    parameter.normal_(0.0 if name.endswith("bias") else 1.0, 0.2)
            for layer in self.model.modules():
                if isinstance(layer, _BatchNorm):  # by batch, which keeps the signal alive
                    layer.running_mean = layer.running_var = None
                elif is_channelwise(layer):  # a frozen norm keeps its weights as buffers
                    for name, buffer in layer.named_buffers(recurse=False):
                        if buffer.is_floating_point():
                            buffer.uniform_(0.8, 1.2).sub_(float(name in ("bias", "running_mean")))
            self.modes = [False, True] if self._has_training_only_layers() else [False]
            self.outputs = self._outputs(self.model)

    def _has_training_only_layers(self) -> bool:
        """A detector trains only with targets, which is no obstacle if evaluation uses it all."""
        try:
            return bool(training_only_layers(self.model, self.inputs))
        except Exception as error:  # the model's own code can raise anything
            called = execution_order(self.model, self.inputs.copy(), makes_channels)
            if unused := set(self.makers).difference(called):
                raise InputError(
                    f"The channels that {min(unused)} reads cannot be followed: evaluation skips "
                    f"it, and training fails on inputs alone ({error}). Choose another --pattern."
                ) from error
            return False

    def _outputs(self, model: nn.Module) -> Tensor:
        """Join all that the model returns, in each mode that is tried, into one vector."""
        return torch.cat([t.flatten() for m in self.modes for t in _run(model, self.inputs, m)])

    def groups(self, at_once: bool = False) -> tuple[list[ChannelGroup], list[str]]:
        """Return the groups that can be narrowed, and the layers that have to stay whole. With
        `at_once`, one exact trial of all groups together spares them their own.
        """
        try:
            flow = self._flow()
        except (RuntimeError, LookupError, ValueError) as error:
            raise InputError(
                f"This model's channels cannot be followed ({type(error).__name__}: {error}). "
                "Choose another --pattern."
            ) from error
        held = {flow.root(NO_CHANNEL): "they meet a tensor of a fixed width"}
        held |= {flow.root(number): cause for number, cause in reversed(flow.causes.items())}
        places: dict[int, list[_Place]] = defaultdict(list)  # by root
        for (name, side), numbers in flow.numbers.items():
            for position, number in enumerate(numbers.tolist()):
                places[flow.root(number)].append((name, side, position))
        tied: dict[tuple[str, ...], list[int]] = defaultdict(list)  # by the layers that make them
        for root, own in places.items():
            made_by = {name for name, side, _ in own if side == OUTPUTS}
            tied[tuple(name for name in self.makers if name in made_by)].append(root)
        found = []
        for names, roots in tied.items():
            if names and len(flow.numbers[names[0], OUTPUTS]) > 1:
                group = _as_group(names[0], roots, places, flow)
                cause = next((held[root] for root in roots if root in held), None)
                if group.step(1) >= group.width:
                    cause = cause or "they can only go all at once"
                found.append((names, group, cause))
        trials = [_trial_removal(group) for _, group, cause in found if not cause]
        have_passed = at_once and not self._disagreement(trials, tolerance=0.0)
        groups: dict[str, ChannelGroup] = {}  # a group is known by its first layer
        causes: dict[str, str] = {}
        for names, group, cause in found:
            if names[0] in groups:
                cause = cause or "they are split from the layer's other channels"
            if not (cause or have_passed):
                cause = self._disagreement([_trial_removal(group)])
            if cause:
                is_read = any(member.side == INPUTS for member in group.members)
                causes |= dict.fromkeys(names if is_read or cause != ARE_OUTPUTS else (), cause)
            else:
                groups[group.name] = group
        self.causes = {name: causes[name] for name in self.makers if name in causes}
        return [groups[name] for name in self.makers if name in groups], list(self.causes)

    @torch.no_grad()
    def _flow(self) -> ChannelFlow:
        flow = ChannelFlow(self.model)
        for training in self.modes:
            with flow.following():
                outputs = _run(self.model, self.inputs, training)
            for output in outputs:
                flow.hold(flow.twin(output), ARE_OUTPUTS)
        uses = Counter(id(p) for _, p in self.model.named_parameters(remove_duplicate=False))
        for (name, _), numbers in flow.numbers.items():
            if name in self.fixed:
                flow.hold(numbers, f"{name} computes its weight by a rule for one shape")
            elif any(uses[id(p)] > 1 for p in self.model.get_submodule(name).parameters(False)):
                flow.hold(numbers, f"{name} shares its weight")
            elif name not in flow.called:
                flow.hold(numbers, "the model does not call the layer itself")
        return flow

    def agrees(self, removal: Removal) -> bool:
        """Tell whether removing these channels gives the same outputs as masking them."""
        return self._disagreement(removal) is None

    @torch.no_grad()
    def _disagreement(self, removal: Removal, tolerance: float = 0.01) -> str | None:
        """Return why removing differs from masking, by more than this share of its effect."""
        removal, parameters = list(removal), set(self.model.parameters())
        readers = {m.layer for group, _ in removal for m in group.members if m.side == INPUTS}
        written = {p for name in readers for p in self.model.get_submodule(name).parameters()}
        narrowed = copy_of(self.model, shared=tuple(parameters))  # its layers get new ones
        masked = copy_of(self.model, shared=tuple(parameters - written))
        try:
            remove_channels(narrowed, removal)
            mask_channels(masked, removal)
            found, expected = self._outputs(narrowed), self._outputs(masked)
        except Exception:  # a model's own checks of its shapes can raise anything
            return "the model's code fixes their number, as in a reshape to a given size"
        bound = tolerance * (expected - self.outputs).norm() + 1e-4 * expected.norm()
        if found.shape == expected.shape and (found - expected).norm() <= bound:
            return None
        return "without some of them, the model computes something else from the rest"


def _trial_removal(group: ChannelGroup) -> tuple[ChannelGroup, Tensor]:
    """Pick a third of the channels, irregularly, so that no stride or split can agree by chance."""
    order = torch.randperm(group.width, generator=torch.Generator().manual_seed(group.width))
    step = group.step(1)
    return group, group.balanced(order)[: max(1, group.width // 3 // step) * step]


class _WithoutDropout(TorchFunctionMode):
    """Dropout would draw other places in a narrower tensor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in DROPOUTS else func(*args, **(kwargs or {}))


def _run(model: nn.Module, inputs: Arguments, training: bool) -> list[Tensor]:
    with seeded(0), _WithoutDropout() if training else nullcontext():
        outputs = tensors_in(inputs.copy()(model.train(training)))
    return [output for output in outputs if output.is_floating_point()]


def _as_group(
    name: str, roots: list[int], places: dict[int, list[_Place]], flow: ChannelFlow
) -> ChannelGroup:
    """Make a group, with its channels in the order in which the named layer makes them."""
    own, made = set(roots), map(flow.root, flow.numbers[name, OUTPUTS].tolist())
    roots = [root for root in dict.fromkeys(made) if root in own]
    found: dict[tuple[str, int], list[tuple[int, int]]] = defaultdict(list)
    for channel, root in enumerate(roots):
        for layer, side, position in places[root]:
            found[layer, side].append((position, channel))
    members = tuple(Member(*key, *torch.tensor(pairs).T) for key, pairs in found.items())
    parts_of: dict[int, frozenset[int]] = defaultdict(frozenset)
    for number, parts in flow.parts.items():
        parts_of[flow.root(number)] |= parts
    kinds = list(dict.fromkeys(parts_of[root] for root in roots))
    layers = [flow.model.get_submodule(member.layer) for member in members]
    is_simple = all(mixes_channels(layer) or is_channelwise(layer) for layer in layers)
    is_simple &= len(kinds) == 1 and len(found[name, OUTPUTS]) == len(roots)
    return ChannelGroup(
        name,
        len(roots),
        members,
        torch.tensor([kinds.index(parts_of[root]) for root in roots]) if len(kinds) > 1 else None,
        own <= set(map(flow.root, flow.padding)),
        is_simple and own.isdisjoint(map(flow.root, flow.padding | flow.padded)),
    )
