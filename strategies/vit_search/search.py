"""The search stage: its schedules, its losses, and how it eliminates candidate widths."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from models.structure.layers import select_parameters
from models.structure.vit_widths import EMBEDDING, subnet_of
from strategies.training.objectives import Objective, Outcome
from strategies.training.optimizers import parameter_groups
from strategies.vit_search.settings import OFBSettings
from strategies.vit_search.supernet import Costs, Dimension, Shape, Supernet, candidates, n_units
from utilities.data.batch import Batch
from utilities.schedules import parse_policy, training_schedule
from utilities.seeding import derive_seed, seeded
from utilities.settings.common import OptimizerSettings
from utilities.snapshots import Snapshot

FIRST_BLEND, LAST_BLEND = 0.99, 0.1
# The one-hot loss rises between these shares of the search. At full weight from the start, it would
# decide before the budget does.
ONE_HOT_RAMP = (0.1, 0.5)
N_ELIMINATIONS = 50
# Adam moves a logit by about its rate each step, and a kill needs a gap of about 2.
LOGIT_TRAVEL = 20.0
WARMUP_START = 1e-6
LEAST_RECONSTRUCTION_LOSS = 1e-3
# A candidate dies at this share of the uniform probability.
KILL_SHARE = 0.2


class WidthSearch:
    def __init__(
        self, model: nn.Module, settings: OFBSettings, steps_per_epoch: int, dense_flops: int
    ) -> None:
        assert settings.search_epochs is not None
        self.settings, self.dense_flops = settings, dense_flops
        self.n_steps = settings.search_epochs * steps_per_epoch
        self.costs, self.budget = Costs.of(model), settings.target_flops * dense_flops
        grids = candidates(subnet_of(model), settings.search_dimensions, settings.search_head_step)
        with seeded(derive_seed(settings.seed, "supernet")):
            self.supernet = Supernet(
                model, grids, settings.search_window, settings.search_window_eps
            )
        self.eliminator = Eliminator(self.supernet.dimensions, self.costs, self.budget)
        self.optimizer = _search_optimizer(self.supernet, settings)
        texts = {
            "weights": settings.search_learning_rate,
            "logits": settings.search_logit_learning_rate
            or f"Cosine, {LOGIT_TRAVEL / self.n_steps}",
            "decoder": settings.search_decoder_learning_rate or settings.search_learning_rate,
        }
        epochs, warmup = settings.search_epochs, settings.search_warmup * settings.search_epochs
        self.schedules = {
            part: training_schedule(text, epochs, steps_per_epoch, warmup, WARMUP_START)
            for part, text in texts.items()
        }
        self.step = 0
        self.outcome: dict[str, Any] = {}  # empty until the widths are fixed
        self.trace: list[dict[str, float]] = []
        self.sums: dict[str, tuple[Tensor, int]] = {}  # of the losses, over the epoch
        self.set_step(0)

    def set_step(self, step: int) -> None:
        self.step, supernet, shares = step, self.supernet, self.settings.search_masking
        warmth = _ramp(step / self.n_steps, 0, self.settings.search_warmup)
        supernet.blend = FIRST_BLEND + (LAST_BLEND - FIRST_BLEND) * warmth
        kept_share = 1 - (shares[0] + (shares[-1] - shares[0]) * warmth)
        n_patches = supernet.model.patch_embed.num_patches
        n_kept = math.floor(round(kept_share * n_patches, 9))
        supernet.n_hidden = 0 if self.outcome else n_patches - n_kept
        for group in self.optimizer.param_groups:
            group["lr"] = self.schedules[group["part"]](step) * group["rate_multiplier"]

    def expected_flops(self) -> Any:
        widths = {name: d.expected_width() for name, d in self.supernet.dimensions.items()}
        return self.costs.of_widths(widths)

    def penalty(self) -> Tensor | None:
        settings = self.settings
        if not (unfinished := [d for d in self.supernet.dimensions.values() if not d.is_finished]):
            return None
        one_hot = torch.stack([d.penalty(settings.search_one_hot_terms) for d in unfinished]).sum()
        weight = settings.search_one_hot_weight * _ramp(self.step / self.n_steps, *ONE_HOT_RAMP)
        excess = (self.expected_flops() - self.budget) / self.dense_flops
        budget = settings.search_budget_weight * excess.square()
        one_hot = self._tracked("one_hot_loss", weight * one_hot)
        return one_hot + self._tracked("budget_loss", budget)

    def objective(self, classification: Objective) -> Objective:
        """Add the reconstruction's gradient. The loss keeps the classification's value."""

        def combined(module: Any, batch: Batch) -> Outcome:
            logits, error = module(batch.images)
            outcome = classification(lambda _: logits, batch)
            if error is None:
                return outcome
            value = self._tracked("reconstruction_loss", error).detach()
            weight = outcome.loss.detach() / value.clamp(min=LEAST_RECONSTRUCTION_LOSS)
            term = self.settings.search_decoder_weight * weight * (error - value)
            return outcome._replace(loss=outcome.loss + term)

        return combined

    def after_step(self, step: int) -> None:
        n_done, settings = step + 1, self.settings
        is_late = n_done >= round(settings.search_deadline * self.n_steps)
        if not self.outcome and (is_late or n_done % max(1, self.n_steps // N_ELIMINATIONS) == 0):
            self._eliminate(n_done, is_late)

    @torch.no_grad()
    def _eliminate(self, n_done: int, is_late: bool) -> None:
        # The logits are equal in all processes, so each decides alike.
        supernet = self.supernet
        if n_done >= self.settings.search_warmup * self.n_steps:
            for dimension in self.eliminator.eliminate(supernet.blend):
                self.optimizer.state.pop(dimension.logits, None)
        n_open = sum(not dimension.is_finished for dimension in supernet.dimensions.values())
        if is_late or not n_open:
            filled = self.eliminator.conclude(supernet.blend) / self.dense_flops
            self.outcome = {
                "n_steps": n_done,
                "n_forced_dimensions": n_open,
                "filled_share": filled,
            }
        self.trace.append({"progress": n_done / self.n_steps, **self._shares()})

    def epoch_snapshot(self) -> Snapshot:
        dimensions = self.supernet.dimensions
        losses = {name: float(total) / count for name, (total, count) in self.sums.items()}
        self.sums = {}
        return {
            **losses,
            **self._shares(),
            **{f"{part}_learning_rate": rate(self.step) for part, rate in self.schedules.items()},
            "n_live_candidates": sum(len(d.live) for d in dimensions.values()),
            "finished": bool(self.outcome),
            "layer_logits": {name: d.logits[d.live].tolist() for name, d in dimensions.items()},
        }

    def state_dict(self) -> dict[str, Any]:
        return {key: vars(self)[key] for key in ("step", "outcome", "trace", "sums")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        device = self.supernet.mask_token.device
        self.sums = {name: (total.to(device), count) for name, (total, count) in self.sums.items()}
        self.set_step(self.step)

    @torch.no_grad()
    def _shares(self) -> dict[str, float]:
        alive = self.costs.of_shapes(self.supernet.subnet().shapes())
        flops = {"expected_share": float(self.expected_flops()), "alive_share": alive}
        return {name: value / self.dense_flops for name, value in flops.items()}

    def _tracked(self, name: str, loss: Tensor) -> Tensor:
        total, count = self.sums.get(name, (0, 0))
        self.sums[name] = total + loss.detach(), count + 1
        return loss


def _ramp(position: float, start: float, end: float) -> float:
    """Rise linearly from 0 at the start to 1 at the end."""
    return 1.0 if position >= end else max(0.0, (position - start) / (end - start))


@dataclass(frozen=True)
class Eliminator:
    """Candidates are killed only so far that the cheapest live ones still fit the budget."""

    dimensions: Mapping[str, Dimension]
    costs: Costs
    budget: float

    def eliminate(self, blend: float) -> list[Dimension]:
        """Kill the unlikely candidates, and return the dimensions that lost one."""
        changed = []
        for name, dimension in self.dimensions.items():
            chances, cheapest = _log_probabilities(dimension), self._cheapest()
            live = set(chances)
            for doomed in sorted(chances, key=chances.__getitem__)[:-1]:
                rest = min((dimension.shapes[k] for k in live - {doomed}), key=n_units)
                is_unlikely = chances[doomed] <= math.log(KILL_SHARE / len(chances))
                if is_unlikely and self.costs.of_shapes(cheapest | {name: rest}) <= self.budget:
                    live.remove(doomed)
            if len(live) < len(chances):
                dimension.restrict(sorted(live), blend)
                changed.append(dimension)
        return changed

    def conclude(self, blend: float) -> int:
        """Finish every dimension, and spend what is left of the budget. Return the multiply-adds
        that this filling added.
        """
        for name, chosen in self._likeliest_within_budget().items():
            self.dimensions[name].restrict([chosen], blend)
        first = self.costs.of_shapes(self._shapes())
        while moves := list(self._widenings()):
            _, name, chosen = max(moves)
            self.dimensions[name].restrict([chosen], blend)
        return self.costs.of_shapes(self._shapes()) - first

    def _likeliest_within_budget(self) -> dict[str, int]:
        """Start at the likeliest, and narrow where a multiply-add costs least log-probability."""
        chances = {name: _log_probabilities(d) for name, d in self.dimensions.items()}
        choice = {name: max(row, key=row.__getitem__) for name, row in chances.items()}

        def cost(choice: dict[str, int]) -> int:
            return self.costs.of_shapes(
                {n: self.dimensions[n].shapes[k] for n, k in choice.items()}
            )

        while (now := cost(choice)) > self.budget:
            _, name, chosen = min(
                ((row[choice[name]] - row[k]) / saved, name, k)
                for name, row in chances.items()
                for k in row
                if (saved := now - cost(choice | {name: k})) > 0
            )
            choice[name] = chosen
        return choice

    def _widenings(self) -> Iterator[tuple[tuple[bool, bool, float], str, int]]:
        """Yield each dimension's wider candidates that fit the budget, with their merit.

        One that drops no unit comes first. The embedding comes late, since a channel that returns
        to it shifts every norm. Then the importance of the new units decides.
        """
        shapes = self._shapes()
        for name, dimension in self.dimensions.items():
            for number, shape in enumerate(dimension.shapes):
                is_wider = n_units(shape) > n_units(dimension.shape)
                if is_wider and self.costs.of_shapes(shapes | {name: shape}) <= self.budget:
                    keeps_all = all(
                        new >= old for new, old in zip(shape, dimension.shape, strict=True)
                    )
                    yield (keeps_all, name != EMBEDDING, dimension.importance(shape)), name, number

    def _shapes(self) -> dict[str, Shape]:
        return {name: dimension.shape for name, dimension in self.dimensions.items()}

    def _cheapest(self) -> dict[str, Shape]:
        return {
            n: min((d.shapes[k] for k in d.live), key=n_units) for n, d in self.dimensions.items()
        }


def _log_probabilities(dimension: Dimension) -> dict[int, float]:
    return dict(zip(dimension.live, dimension.log_probabilities().tolist(), strict=True))


def _search_optimizer(supernet: Supernet, settings: OFBSettings) -> Optimizer:
    """Build one AdamW that does the work of the paper's three. A group's `part` names the schedule
    that it follows, and the groups that it is clipped with.
    """
    model, dimensions = supernet.model, supernet.dimensions.values()
    groups = _model_groups(model, settings, settings.search_weight_decay)
    if settings.search_frozen_backbone:
        kept = select_parameters(model, ["norms", "head*"], "search_frozen_backbone")
        kept.update(parameter for key, parameter in model.named_parameters() if "token" in key)
        groups = [g | {"params": [p for p in g["params"] if p in kept]} for g in groups]
    score_factor = settings.search_score_rate / parse_policy(settings.search_learning_rate).rate
    groups += [
        {"params": [supernet.mask_token, *(d.multipliers for d in dimensions)]},
        {"params": [d.scores for d in dimensions], "rate_multiplier": score_factor},
        {
            "params": [d.logits for d in dimensions],
            "part": "logits",
            "betas": (settings.search_logit_momentum, 0.999),
            "weight_decay": settings.search_logit_decay,
        },
        {
            "params": [supernet.decoder.weight],
            "part": "decoder",
            "weight_decay": settings.search_decoder_decay,
        },
        {"params": [supernet.decoder.bias], "part": "decoder"},
    ]
    groups = [{"part": "weights", "rate_multiplier": 1.0} | g for g in groups if g["params"]]
    return torch.optim.AdamW(groups, weight_decay=0.0, fused=True)


def fine_tuning_optimizer(model: nn.Module, settings: OFBSettings) -> Optimizer:
    decay, layer_decay = settings.finetune_weight_decay, settings.finetune_layer_decay
    groups = _model_groups(model, settings, decay, layer_decay)
    return torch.optim.AdamW(groups, weight_decay=0.0, fused=True)


def _model_groups(
    model: nn.Module, settings: OFBSettings, decay: float, layer_decay: float = 1.0
) -> list[dict[str, Any]]:
    """Group the model's parameters so that only the weight matrices decay."""
    options = OptimizerSettings(
        momentum=0.9,
        weight_decay=decay,
        layer_decay=layer_decay,
        **settings.model_dump(include={"trainable", "frozen"}),
    )
    matrices = select_parameters(model, ["weights"], "")
    return parameter_groups(model, options, model, set(model.parameters()) - matrices)
