"""Removing whole channels until the model costs a share of its multiply-adds."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from models.structure.channel_flow import OUTPUTS
from models.structure.channel_groups import (
    N_TRIAL_IMAGES,
    ChannelGroup,
    ChannelTracer,
    Removal,
    mask_channels,
    remove_channels,
    unread_weights,
)
from models.structure.widths import channels_of_weight, layer_widths, makes_channels, resize
from strategies.base import Context
from strategies.pruning.channel_widths import Price, WidthChooser
from strategies.pruning.masks import Masks, included_weights
from strategies.pruning.patterns import Cut, Pattern, StepSettings
from strategies.pruning.reconstruction.survey import Survey
from utilities import distributed
from utilities.errors import InputError, RunError
from utilities.metrics.cost import measure_cost
from utilities.metrics.layers import effective_weights, layer_name
from utilities.metrics.reparametrizations import copy_of, form_of
from utilities.metrics.weights import parameter_norm

logger = logging.getLogger("prunelab")

NOTABLE_SHORTFALL = 0.2  # of the target: a cost that ends further below it is explained
# Shares of the way from each group's least width to its present one.
TIMED_SHARES = (1, 0.75, 0.5, 0.25, 0)


class Channels(Pattern):
    replaces_parameters = True

    def __init__(self, settings: StepSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.task, self.only_simple_groups = context.task, context.is_of_first_release
        included = included_weights(self.model, settings.layers.exclude)
        self.layer_names = {key: layer_name(w.name) for key, w in self.masks.table.items()}
        self.excluded = {name for key, name in self.layer_names.items() if key not in included}
        self.has_zeros = self.masks.n_masked > 0
        self.going: dict[str, Tensor] = {}  # by group, the channels that the present step removes
        self._trace()
        self.first_widths = {group.name: group.width for group in self.groups}
        narrowable = {member.layer for group in self.groups for member in group.members}
        untouched = [key for key in included if self.layer_names[key] not in narrowable]
        self.spared |= dict.fromkeys(untouched, "the input and output channels have to stay whole")
        start, target = self.cost.flops, settings.target_flops or 1.0
        self.stock_flops = stock = context.evaluator.stock_flops or start
        self.budgets = [
            start * min(1.0, target * stock / start) ** (number / settings.n_phases)
            for number in range(1, settings.n_phases + 1)
        ]
        least = self._flops([self._chooser.ladder(group)[-1] for group in self.groups])
        if least > self.budgets[-1]:
            raise InputError(self._out_of_reach(least / stock))
        if self.scorer:
            self.scorer.try_out(self.masks)

    @property
    def _chooser(self) -> WidthChooser:
        return WidthChooser(self.settings, self.model, self.groups, self.first_widths)

    def _trace(self) -> None:
        """Positions shift with every removal, so each phase needs its own groups."""
        self.probe = ChannelTracer(self.model, self.task.example(self.model, N_TRIAL_IMAGES))
        groups, self.whole = self.probe.groups()
        self.groups = [
            group
            for group in groups
            if not any(m.side == OUTPUTS and m.layer in self.excluded for m in group.members)
            and (group.is_simple or not self.only_simple_groups)
        ]
        self.cost = measure_cost(self.model, self.task.example(self.model))
        self.widths = layer_widths(self.model)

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

    def cut(self, phase: int) -> Cut:
        scores = self._begin(phase)
        orders = [values.argsort(stable=True) for values in scores]
        self._choose(
            phase, orders, self._within_goal(phase, partial(self._chooser.by_scores, scores))
        )
        cut = self._remove_from(self.model)
        self._renew_masks()
        return cut

    def surveyed_keys(self) -> list[str]:
        """An excluded layer still loses the channels that it reads."""
        return self.masks.keys

    def aim(self, phase: int, survey: Survey) -> dict[str, int]:
        """The channels are masked while the layers are fitted, which equals removing them."""
        scores, by_error = self._begin(phase), self.settings.layers.allocation == "error"
        rankings = survey.rankings(self.groups, scores, by_error)
        if by_error:
            widths = self._within_goal(phase, partial(self._chooser.by_damage, rankings))
        else:
            widths = self._within_goal(phase, partial(self._chooser.by_scores, scores))
        self._choose(phase, [ranking.order for ranking in rankings], widths)
        mask_channels(self.model, self._removal())
        unread = unread_weights(self.model, self._removal())
        for key, mask in zip(self.masks.keys, self.masks.tensors, strict=True):
            if self.layer_names[key] in unread:
                mask.masked_fill_(unread[self.layer_names[key]], 0)
        return {key: int(mask.sum()) for key, mask in self.masks.state_dict().items()}

    def conclude(self, before: nn.Module) -> Cut:
        self._remove_from(self.model)
        cut = self._remove_from(before)
        self._renew_masks()
        return cut

    def _begin(self, phase: int) -> list[Tensor]:
        if phase:
            self._trace()
        else:
            for sentence in self._whole_notices():
                logger.info("%s", sentence)
        return self._scores(phase)

    def _whole_notices(self) -> list[str]:
        narrowed = {m.layer for group in self.groups for m in group.members if m.side == OUTPUTS}
        by_cause = defaultdict(list)
        for name, cause in self.probe.causes.items():
            by_cause["Some" if name in narrowed else "The", cause].append(name)
        return [
            f"{which} channels of {', '.join(names)} have to stay whole: {cause}."
            for (which, cause), names in by_cause.items()
        ]

    def _within_goal(self, phase: int, choose: Callable[[Price, float], list[int]]) -> list[int]:
        """`choose` gives the widths whose price, in multiply-adds or seconds, fits a budget."""
        if not self.speed:
            return choose(self._flops, self.budgets[phase])
        ladders = [self._chooser.ladder(group) for group in self.groups]

        def rung(share: float) -> tuple[nn.Module, dict[str, float]]:
            widths = [ladder[round((1 - share) * (len(ladder) - 1))] for ladder in ladders]
            return self._narrowed(widths), {k: a / b for k, (a, b) in self._sizes(widths).items()}

        times = self.speed.layer_times(phase, [partial(rung, share) for share in TIMED_SHARES])

        def seconds(widths: Sequence[int]) -> float:
            return sum(float(times.of(k, a / b)) for k, (a, b) in self._sizes(widths).items())

        least, whole = (seconds([ladder[end] for ladder in ladders]) for end in (-1, 0))
        budget = self.speed.budget(
            phase, least, whole, lambda b: self._narrowed(choose(seconds, b))
        )
        return choose(seconds, budget)

    def _narrowed(self, widths: Sequence[int]) -> nn.Module:
        """A copy to time, for which it does not matter which channels go."""
        model, pairs = copy_of(self.model), zip(self.groups, widths, strict=True)
        remove_channels(model, [(g, g.balanced(torch.arange(g.width))[w:]) for g, w in pairs])
        return model

    def _choose(self, phase: int, orders: Sequence[Tensor], widths: Sequence[int]) -> None:
        self.going = {
            group.name: group.balanced(order)[: group.width - width]
            for group, order, width in zip(self.groups, orders, widths, strict=True)
            if width < group.width
        }
        if not self.probe.agrees(self._removal()):
            raise RunError(
                f"{self.settings.arch} computes something else once these channels are gone. "
                "Use --exclude on the layers whose outputs it splits or reshapes."
            )
        if phase == len(self.budgets) - 1 and not self.speed:
            self._explain_shortfall(self._flops(widths))

    def _removal(self) -> Removal:
        return [
            (group, self.going[group.name]) for group in self.groups if group.name in self.going
        ]

    def _remove_from(self, model: nn.Module) -> Cut:
        norm, count = parameter_norm(model), _n_parameters(model)
        remove_channels(model, self._removal())
        drop = math.sqrt(max(0.0, norm**2 - parameter_norm(model) ** 2))
        return Cut(drop, 1 - _n_parameters(model) / count)

    def _explain_shortfall(self, flops: float) -> None:
        if flops < (1 - NOTABLE_SHORTFALL) * self.budgets[-1]:
            multiple = self.settings.channel_multiple
            logger.info(
                "%.0f%% of the FLOPs remain, well below --target_flops %s, since channels go in "
                "steps of --channel_multiple, which is %d.%s",
                *(100 * flops / self.stock_flops, self.settings.target_flops, multiple),
                " A lower one can come closer." if multiple > 1 else "",
            )

    def _scores(self, phase: int) -> list[Tensor]:
        """Of each group's channels."""
        if not (scorer := self.scorer):
            return self.under_criterion([channel_scores(self.model, g) for g in self.groups], phase)

        def scored() -> list[Tensor]:
            scores = dict(zip(self.masks.weights, scorer.scores(self.masks, phase), strict=True))
            return [channel_scores(self.model, group, scores) for group in self.groups]

        return distributed.on_main(scored)

    def _renew_masks(self) -> None:
        self.masks = Masks(self.model)
        if self.has_zeros:
            weights = effective_weights(self.model)
            self.masks.load_state_dict({key: weight != 0 for key, weight in weights.items()})

    def _flops(self, widths: Sequence[int]) -> float:
        by_weight, sizes = self.cost.by_weight, self._sizes(widths).items()
        return self.cost.unprunable + sum(by_weight[key] * new // old for key, (new, old) in sizes)

    def _sizes(self, widths: Sequence[int]) -> dict[str, tuple[int, int]]:
        """By weight, its inputs times its outputs: at these widths of the groups, and now."""
        left = {name: list(sides) for name, sides in self.widths.items()}
        for group, width in zip(self.groups, widths, strict=True):
            for member in group.members:  # a channelwise layer has only its outputs counted down
                n_removed = len(member.positions) * (group.width - width) // group.width
                left[member.layer][member.side] -= n_removed
        return {
            key: (math.prod(left.get(name, ())), math.prod(self.widths.get(name, ())))
            for key, name in self.layer_names.items()
        }

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "widths": layer_widths(self.model), "going": self.going}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        now = layer_widths(self.model)
        resize(self.model, {k: w for k, w in state["widths"].items() if tuple(w) != now[k]})
        self.masks = Masks(self.model)
        self.going = state.get("going", {})
        super().load_state_dict(state)


def channel_scores(
    model: nn.Module, group: ChannelGroup, scores: Mapping[nn.Parameter, Tensor] | None = None
) -> Tensor:
    """For each channel, the norm of all the weights that go with it, or of their `scores`."""
    squares = torch.zeros(group.width, dtype=torch.float64)
    for member in group.members:
        layer = model.get_submodule(member.layer)
        form = form_of(layer)
        if isinstance(
            weight := form.value() if scores is None else scores.get(form.stored), Tensor
        ):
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
