"""`--pattern channel`: removing whole channels, within a budget of multiply-adds or of seconds."""

import heapq
import itertools
import logging
import math
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from models.structure.branches import Branch, find_branches
from models.structure.channel_flow import INPUTS, OUTPUTS
from models.structure.channel_groups import (
    N_TRIAL_SAMPLES,
    ChannelGroup,
    ChannelTracer,
    Member,
    Removal,
    kept_positions,
    mask_channels,
    remove_channels,
    unread_weights,
)
from models.structure.cost import measure_cost, parameter_norm
from models.structure.layers import effective_weights, layer_name
from models.structure.reparametrizations import form_of
from models.structure.widths import (
    channels_of_weight,
    empty,
    layer_widths,
    makes_channels,
    resize,
    stored_widths,
)
from strategies.base import Context
from strategies.pruning.masks import Masks, included_weights
from strategies.pruning.one_shot.sensitivity import Ranking, Sensitivity
from strategies.pruning.options import StepSettings
from strategies.pruning.patterns import Pattern, Removed
from strategies.pruning.selection import lamp
from utilities import distributed
from utilities.copying import copy_of
from utilities.errors import InputError, RunError
from utilities.names import listing

logger = logging.getLogger("prunelab")


NOTABLE_SHORTFALL = 0.2  # of the target: a cost that ends further below it is explained
# The layers are timed at these shares of the way from each group's least width to its present one.
TIMED_SHARES = (1, 0.75, 0.5, 0.25, 0)
LEAST_SAVING = 1e-12  # of a step, in multiply-adds or seconds
# However narrow a branch is, a runtime spends about the time of this many more channels on it.
OVERHEAD_CHANNELS = 32

Cost = Callable[[Sequence[int]], float]  # of a model whose groups have these widths


class Channels(Pattern):
    """Each group of coupled channels is narrowed to one of the widths in its `options`."""

    replaces_parameters = True

    def __init__(self, settings: StepSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.task, self.only_simple_groups = context.task, context.is_of_first_release
        self.keys = list(included_weights(self.model, settings.layers.exclude))
        self.measured_keys = self.masks.keys  # an excluded layer still loses channels that it reads
        table = self.masks.table
        self.excluded = {layer_name(w.name) for key, w in table.items() if key not in self.keys}
        self.has_zeros = self.masks.n_masked > 0
        self.going: dict[str, Tensor] = {}  # by group, the channels that the present step removes
        self.first_widths: dict[str, int] = {}  # by group, before this run's first phase
        self.trace()
        self.first_widths = {group.name: group.width for group in self.groups}
        narrowable = {member.layer for group in self.groups for member in group.members}
        for key in self.keys:
            if self.layer_names[key] not in narrowable:
                context.spared[key] = "the input and output channels have to stay whole"
        start, target = self.cost.flops, settings.target_flops or 1.0
        self.stock_flops = stock = context.evaluator.stock_flops or start
        self.budgets = [
            start * min(1.0, target * stock / start) ** (number / settings.n_phases)
            for number in range(1, settings.n_phases + 1)
        ]
        least = self._flops([widths[-1] for widths in self.options])
        if least > self.budgets[-1]:
            raise InputError(self._out_of_reach(least / stock))
        if self.scorer:
            self.scorer.try_out(self.masks)

    def trace(self) -> None:
        """Find the groups. Positions shift with every removal, so each phase needs its own."""
        self.layer_names = {key: layer_name(w.name) for key, w in self.masks.table.items()}
        example = self.task.example(self.model, N_TRIAL_SAMPLES)
        # A tracer holds a copy of the model, so none is kept.
        tracer = ChannelTracer(self.model, example)
        groups, _ = tracer.groups(at_once=self.settings.remove_branches)
        self.example, self.causes = example, tracer.causes
        self.groups = [
            group
            for group in groups
            if not any(m.side == OUTPUTS and m.layer in self.excluded for m in group.members)
            and (group.is_simple or not self.only_simple_groups)
        ]
        self.cost = measure_cost(self.model, self.task.example(self.model))
        self.widths = layer_widths(self.model)
        self.options = [self._possible_widths(group) for group in self.groups]
        self.branches = find_branches(self.model, example) if self.settings.remove_branches else {}
        self.removable: dict[str, Branch] = {}  # by the group that takes it along at a width of 0
        for branch in self.branches.values():
            is_free = not self.settings.layers.layer_floor and self.excluded.isdisjoint(
                branch.layers
            )
            if is_free and branch.emptied_widths(self.model):
                self._allow_removal(branch)

    def _allow_removal(self, branch: Branch) -> None:
        """Let the group that the branch's last layer reads go altogether. If there is none, as for
        a single head, all of that layer's inputs become a group of one.
        """
        inputs = torch.arange(self.widths[branch.last][INPUTS])
        for group, options in zip(self.groups, self.options, strict=True):
            read = {m.layer: len(m.positions) for m in group.members if m.side == INPUTS}
            if read == {branch.last: len(inputs)}:
                options.append(0)
                break
        else:
            member = Member(branch.last, INPUTS, inputs, torch.zeros_like(inputs))
            group = ChannelGroup(f"inputs of {branch.last}", 1, (member,))
            self.groups.append(group)
            self.options.append([1, 0])
        self.removable[group.name] = branch

    def _possible_widths(self, group: ChannelGroup) -> list[int]:
        """List the widths that a group may be narrowed to, from its present one down."""
        step = group.step(self.settings.channel_multiple)
        first_width = self.first_widths.get(group.name, group.width)
        floor = (self.settings.layers.layer_floor or 0) * first_width
        least = max(0 if group.is_padding else step, math.ceil(round(floor, 9)))
        for member in group.members:
            layer = self.model.get_submodule(member.layer)
            # A grouped convolution keeps two channels in each group, or it would turn depthwise.
            if makes_channels(layer) and (n_groups := getattr(layer, "groups", 1)) > 1:
                least = max(least, math.ceil(2 * n_groups * group.width / len(member.positions)))
        return [group.width, *range((group.width - 1) // step * step, least - 1, -step)]

    def _out_of_reach(self, least: float) -> str:
        settings = self.settings
        whole = "".join(f" {sentence}" for sentence in self._whole_notices())
        if least > 0.999:
            multiple = settings.channel_multiple
            remedy = (
                f" A layer keeps at least --channel_multiple channels, which is {multiple}. Lower "
                "it or --layer_floor, or exclude less."
                if self.groups
                else ""
            )
            return f"{settings.arch} has no channels that these settings can remove.{whole}{remedy}"
        return (
            f"--target_flops {settings.target_flops} is out of reach: the least is "
            f"{math.ceil(1000 * least) / 1000}.{whole} Raise it, or lower --channel_multiple or "
            "--layer_floor, or exclude less."
        )

    def prune(self, phase: int) -> Removed:
        scores = self._begin(phase)
        widths = self._within_goal(phase, partial(self._widths_by_scores, scores))
        self._choose(phase, [values.argsort(stable=True) for values in scores], widths)
        removed = self._remove_from(self.model)
        self._renew_masks()
        return removed

    def allocate(self, phase: int, sensitivity: Sensitivity) -> dict[str, int]:
        """The channels are masked while the layers are fitted, which equals removing them."""
        scores, by_error = self._begin(phase), self.settings.layers.allocation == "error"
        rankings = sensitivity.rankings(self.groups, scores, by_error)
        if by_error:
            widths = self._within_goal(phase, partial(self._widths_by_error, rankings))
        else:
            widths = self._within_goal(phase, partial(self._widths_by_scores, scores))
        self._choose(phase, [ranking.order for ranking in rankings], widths)
        mask_channels(self.model, self._removal())
        unread = unread_weights(self.model, self._removal())
        for key, mask in zip(self.masks.keys, self.masks.tensors, strict=True):
            if self.layer_names[key] in unread:
                mask.masked_fill_(unread[self.layer_names[key]], 0)
        return dict(zip(self.masks.keys, self.masks.counts(), strict=True))

    def narrow(self, phase: int, rankings: Sequence[Ranking]) -> Removed:
        """Remove at once what adds the least error. The caller refits the layers afterwards."""
        if not phase:
            self._log_whole_layers()
        widths = self._widths_by_error(rankings, self._flops, self.budgets[phase])
        self._choose(phase, [ranking.order for ranking in rankings], widths)
        if gone := [branch.block or branch.last for branch in self._gone()]:
            logger.info("Removing the branches of %s.", listing(gone))
        removed = self._remove_from(self.model)
        self._renew_masks()
        return removed

    def kept_outputs(self, before: nn.Module) -> dict[str, Tensor]:
        """Mark the outputs that the present step leaves of the layers that it touches."""
        return {name: s[OUTPUTS] for name, s in kept_positions(before, self._removal()).items()}

    def finish(self, before: nn.Module) -> Removed:
        self._remove_from(self.model)
        self._renew_masks()
        return self._remove_from(before)

    def _begin(self, phase: int) -> list[Tensor]:
        """Prepare a phase's step, and score the channels of each group."""
        if phase:
            self.trace()
        else:
            self._log_whole_layers()
        if not (scorer := self.scorer):
            return self.scores_from([channel_scores(self.model, g) for g in self.groups], phase)

        def scored() -> list[Tensor]:
            scores = dict(zip(self.masks.weights, scorer.scores(self.masks, phase), strict=True))
            return [channel_scores(self.model, group, scores) for group in self.groups]

        return distributed.on_main(scored)

    def _log_whole_layers(self) -> None:
        for sentence in self._whole_notices():
            logger.info("%s", sentence)

    def _whole_notices(self) -> list[str]:
        narrowed = {m.layer for group in self.groups for m in group.members if m.side == OUTPUTS}
        by_cause = defaultdict(list)
        for name, cause in self.causes.items():
            by_cause["Some" if name in narrowed else "The", cause].append(name)
        return [
            f"{which} channels of {', '.join(names)} have to stay whole: {cause}."
            for (which, cause), names in by_cause.items()
        ]

    def _within_goal(self, phase: int, choose: Callable[[Cost, float], list[int]]) -> list[int]:
        """Have `choose` find widths whose cost, in multiply-adds or seconds, fits the budget."""
        if not self.speed:
            return choose(self._flops, self.budgets[phase])

        def shares(widths: Sequence[int]) -> dict[str, float]:
            return {key: new / old for key, (new, old) in self._sizes(widths).items()}

        def shrink(size: float) -> tuple[nn.Module, dict[str, float]]:
            widths = [options[round((1 - size) * (len(options) - 1))] for options in self.options]
            return self._narrowed(widths), shares(widths)

        times = self.speed.layer_times(phase, TIMED_SHARES, shrink)

        def seconds(widths: Sequence[int]) -> float:
            return sum(float(times[key](share)) for key, share in shares(widths).items())

        least, whole = (seconds([widths[end] for widths in self.options]) for end in (-1, 0))
        budget = self.speed.budget(
            phase, least, whole, lambda b: self._narrowed(choose(seconds, b))
        )
        return choose(seconds, budget)

    def _widths_by_scores(self, scores: Sequence[Tensor], cost: Cost, budget: float) -> list[int]:
        """Take the step of any group whose channels score lowest, until the budget holds."""
        widths = [group.width for group in self.groups]
        for _, number, width in heapq.merge(*(self._steps(n, s) for n, s in enumerate(scores))):
            if cost(widths) <= budget:
                break
            widths[number] = width
        return widths

    def _steps(self, number: int, scores: Tensor) -> Iterator[tuple[float, int, int]]:
        """Yield a group's steps: a score that compares across groups, the group, the new width."""
        group, allocation = self.groups[number], self.settings.layers.allocation
        ascending = scores.double().sort().values
        if allocation == "lamp":
            scaled = lamp(ascending)
        elif allocation == "uniform":
            first_width = self.first_widths.get(group.name, group.width)
            scaled = 1 - torch.arange(group.width, 0, -1) / first_width
        else:
            scaled = ascending.square() / ascending.square().mean().clamp(min=1e-30)
        for wider, width in itertools.pairwise(self.options[number]):
            yield float(scaled[group.width - wider : group.width - width].mean()), number, width

    def _widths_by_error(self, rankings: Sequence[Ranking], cost: Cost, budget: float) -> list[int]:
        """Take the step that adds the least error for what it saves, until the budget holds."""
        widths = [group.width for group in self.groups]

        known_cost = lru_cache(cost)

        def step_to(number: int, width: int) -> tuple[float, int, int]:
            group, errors = self.groups[number], rankings[number].errors
            now = known_cost(tuple(widths))
            saving = now - known_cost((*widths[:number], width, *widths[number + 1 :]))
            if not width and (branch := self.removable.get(group.name)):
                n_inputs = self.widths[branch.last][INPUTS] * widths[number] / group.width
                # What a large step saves beyond the budget is worth nothing.
                saving = min(saving, now - budget) + saving * OVERHEAD_CHANNELS / n_inputs
            added = errors[group.width - width] - errors[group.width - widths[number]]
            return added / max(LEAST_SAVING, saving), number, width

        def next_step(number: int) -> list[tuple[float, int, int]]:
            narrower = [width for width in self.options[number] if width < widths[number]]
            last = narrower[-1:] if self.groups[number].name in self.removable else []
            return sorted(step_to(number, width) for width in {*narrower[:1], *last})[:1]

        steps = sorted(step for number in range(len(widths)) for step in next_step(number))
        while steps and known_cost(tuple(widths)) > budget:
            rate, number, _ = heapq.heappop(steps)
            # A step saves less once its neighbours are narrower, so its rate can only have risen.
            if (step := next_step(number)[0])[0] <= rate:
                widths[number] = step[2]
            for step in next_step(number):
                heapq.heappush(steps, step)
        return widths

    def _narrowed(self, widths: Sequence[int]) -> nn.Module:
        """Make a copy to time, for which it does not matter which channels go."""
        model, pairs = copy_of(self.model), zip(self.groups, widths, strict=True)
        remove_channels(model, [(g, g.balanced(torch.arange(g.width))[w:]) for g, w in pairs])
        return model

    def _choose(self, phase: int, orders: Sequence[Tensor], widths: Sequence[int]) -> None:
        self.going = {
            group.name: group.balanced(order)[: group.width - width]
            for group, order, width in zip(self.groups, orders, widths, strict=True)
            if width < group.width
        }
        if not ChannelTracer(self.model, self.example).agrees(self._removal()):
            raise RunError(
                f"{self.settings.arch} computes something else once these channels are gone. "
                "Use --exclude on the layers whose outputs it splits or reshapes."
            )
        if phase == len(self.budgets) - 1 and not self.speed:
            self._explain_shortfall(self._flops(widths))

    def _removal(self) -> Removal:
        going = [(g, self.going[g.name]) for g in self.groups if g.name in self.going]
        return [(g, c) for g, c in going if len(c) < g.width or g.name not in self.removable]

    def _gone(self) -> list[Branch]:
        """List the branches that the present step removes."""
        whole = [g.name for g in self.groups if len(self.going.get(g.name, ())) == g.width]
        return [self.removable[name] for name in whole if name in self.removable]

    def _remove_from(self, model: nn.Module) -> Removed:
        norm, count = parameter_norm(model), _n_parameters(model)
        remove_channels(model, self._removal())
        emptied = [branch.emptied_widths(model) for branch in self._gone()]
        empty(model, dict(ChainMap(*emptied)))
        drop = math.sqrt(max(0.0, norm**2 - parameter_norm(model) ** 2))
        return Removed(drop, 1 - _n_parameters(model) / count)

    def _explain_shortfall(self, flops: float) -> None:
        if flops < (1 - NOTABLE_SHORTFALL) * self.budgets[-1]:
            multiple = self.settings.channel_multiple
            logger.info(
                "%.0f%% of the FLOPs remain, well below --target_flops %s, since channels go in "
                "steps of --channel_multiple, which is %d.%s",
                *(100 * flops / self.stock_flops, self.settings.target_flops, multiple),
                " A lower one can come closer." if multiple > 1 else "",
            )

    def _renew_masks(self) -> None:
        self.masks = Masks(self.model)
        if self.has_zeros:
            weights = effective_weights(self.model)
            self.masks.load_state_dict({key: weight != 0 for key, weight in weights.items()})

    def _flops(self, widths: Sequence[int]) -> float:
        by_weight, sizes = self.cost.by_weight, self._sizes(widths).items()
        return self.cost.unprunable + sum(by_weight[key] * new // old for key, (new, old) in sizes)

    def _sizes(self, widths: Sequence[int]) -> dict[str, tuple[int, int]]:
        """Return each weight's inputs times outputs, at these widths of the groups and now."""
        left = {name: list(sides) for name, sides in self.widths.items()}
        for group, width in zip(self.groups, widths, strict=True):
            for member in group.members:  # a channelwise layer has only its outputs counted down
                n_removed = member.positions.numel() * (group.width - width) // group.width
                left[member.layer][member.side] -= n_removed
        for group, width in zip(self.groups, widths, strict=True):
            if not width and group.name in self.removable:
                left |= {name: [0] for name in self.removable[group.name].layers}
        return {
            key: (math.prod(left.get(name, ())), math.prod(self.widths.get(name, ())))
            for key, name in self.layer_names.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "widths": stored_widths(self.model), "going": self.going}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = stored_widths(self.model)
        resize(self.model, {k: w for k, w in state["widths"].items() if tuple(w) != now.get(k)})
        self.masks = Masks(self.model)
        self.going = state.get("going", {})
        super().load_state_dict(state)


def channel_scores(
    model: nn.Module, group: ChannelGroup, scores: Mapping[nn.Parameter, Tensor] | None = None
) -> Tensor:
    """Score each channel by the norm of all the weights that go with it, or of their `scores`."""
    squares = torch.zeros(group.width, dtype=torch.float64)
    for member in group.members:
        layer = model.get_submodule(member.layer)
        form = form_of(layer)
        weight = form.value() if scores is None else scores.get(form.stored)
        if isinstance(weight, Tensor):
            weight = weight.detach().double().cpu()
            if makes_channels(layer):
                places = channels_of_weight(layer)[member.side].flatten()
                sums = places.bincount(weight.square().reshape(len(places), -1).sum(1))
            else:
                sums = weight.square().reshape(len(weight), -1).sum(1)
            squares.index_add_(0, member.channels, sums[member.positions])
    return squares.sqrt()


def _n_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
