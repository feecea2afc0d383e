"""OFB: search the widths, extract the narrower transformer, and fine-tune it.

As a control, the model can instead be narrowed alike in every block.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

from models.structure.cost import measure_cost
from models.structure.layers import prunable_weights
from models.structure.vit_widths import (
    BlockWidths,
    Subnet,
    axes_of,
    check_covered,
    narrow,
    subnet_of,
)
from strategies.base import Context, PlannedStage, Stage, Values, WithOwnOptimizers
from strategies.training.optimizers import mask_gradients
from strategies.training.teachers import make_teacher
from strategies.vit_search.search import WARMUP_START, WidthSearch, fine_tuning_optimizer
from strategies.vit_search.settings import MOST_DEFAULT_SEARCH_EPOCHS, OFBSettings
from strategies.vit_search.supernet import (
    Costs,
    candidates,
    n_units,
    narrowed_copy,
    sliced,
    unit_norms,
)
from utilities.errors import InputError
from utilities.schedules import training_schedule
from utilities.seeding import derive_seed, seeded
from utilities.settings.presets import TRANSFORMER_OPTIONS, TRANSFORMER_PRESETS, Preset, preset_in
from utilities.snapshots import Snapshot, nested, prefixed


class OFB(WithOwnOptimizers[OFBSettings]):
    settings_class = OFBSettings
    needs_images = True
    saved = ("search", "widths", "masks")

    @classmethod
    def default_arch(cls, dataset: str, preset: str) -> str | None:
        return preset_in(TRANSFORMER_PRESETS, dataset, preset).arch

    @classmethod
    def source_needs(cls, values: Values) -> dict[str, Any]:
        # Like any other option, these defaults also apply to a source that is trained first.
        return {key: value for key, value in TRANSFORMER_OPTIONS.items() if key not in values}

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        defaults: dict[str, Any] = dict(TRANSFORMER_OPTIONS)
        if values.get("narrowing", "search") == "search":
            defaults["search_epochs"] = min(math.ceil(n_epochs / 2), MOST_DEFAULT_SEARCH_EPOCHS)
        return defaults | {"finetune_epochs": n_epochs}

    @classmethod
    def plan(cls, settings: OFBSettings) -> list[PlannedStage]:
        goal = f"{settings.target_flops:.2%} of the FLOPs"
        search = PlannedStage("search", settings.search_epochs or 0, f"for {goal}")
        fine_tuning = PlannedStage("fine-tuning", settings.finetune_epochs or 0, f"at {goal}")
        return [search, fine_tuning] if search.n_epochs else [fine_tuning]

    def __init__(self, settings: OFBSettings, context: Context) -> None:
        super().__init__(settings, context)
        check_covered(self.model, settings.arch)
        evaluator = context.evaluator
        cost = measure_cost(self.model, context.task.example(self.model))
        evaluator.stock_attention = evaluator.stock_attention or cost.attention
        self.dense_flops = (evaluator.stock_flops or cost.flops) + evaluator.stock_attention
        self.source_widths = subnet_of(self.model)
        self._check_budget()
        self.teacher = context.teacher
        if settings.loss.distill and self.teacher is None:
            outputs, batch_size = settings.loss.teacher_outputs, settings.data.forward_size
            self.teacher = make_teacher(self.model, outputs, context.data, batch_size)
        if settings.drop_path:
            _set_drop_path(self.model, settings.drop_path)
        self.masks = self._masks_of_zeros() if context.source.masks else {}  # of a pruned source
        # Mixing starts after the search.
        unmixed = settings.without(["mixup", "cutmix"])
        self.search_batches = context.task.training_batches(unmixed, "search")
        self.search: WidthSearch | None = None
        if settings.narrowing == "search":
            steps_per_epoch = self.search_batches.steps_per_epoch
            self.search = WidthSearch(self.model, settings, steps_per_epoch, self.dense_flops)
        self._widths: Subnet | None = None

    @property
    def widths(self) -> dict[str, Any] | None:
        """Return the extracted model's widths, or None before it is extracted."""
        return self._widths.model_dump(mode="json") if self._widths else None

    @widths.setter
    def widths(self, widths: dict[str, Any] | None) -> None:
        if widths:  # a resumed run: the checkpoint has the weights
            self._widths = Subnet.model_validate(widths)
            narrow(self.model, self._widths)

    @property
    def running_search(self) -> WidthSearch | None:
        return None if self._widths else self.search

    def begin_stage(self, index: int) -> Snapshot:
        evaluator = self.context.evaluator
        if index == 0:
            trained = self.context.source.summary or evaluator.snapshot(self.model, "val", "test")
            self.summary["trained"] = nested(trained)
        if index == 0 and self.search:
            return evaluator.snapshot(self.current_model(), "val")
        self._extract()
        snapshot = evaluator.snapshot(self.model, "val", "test")
        self.summary["pruned"] = nested(snapshot)
        return prefixed("pruned", snapshot)

    def stage(self, index: int) -> Stage:
        settings, (name, n_epochs, *_) = self.settings, self.plan(self.settings)[index]
        objective = self.context.task.objective(self.context.model, settings, self.teacher)
        if search := self.running_search:
            return Stage(
                name,
                search.supernet,
                self.search_batches,
                search.optimizer,
                search.schedules["weights"],
                n_epochs,
                search.objective(objective),
                ends_with_test=False,
                changes_shape=True,
            )
        batches = self.context.task.training_batches(settings, "retrain")
        text, warmup = settings.finetune_learning_rate, settings.finetune_warmup * n_epochs
        schedule = training_schedule(text, n_epochs, batches.steps_per_epoch, warmup, WARMUP_START)
        optimizer = fine_tuning_optimizer(self.model, settings)
        return Stage(
            name, self.model, batches, optimizer, schedule, n_epochs, objective, "finetune"
        )

    def before_step(self, step: int) -> None:
        if search := self.running_search:
            search.set_step(step)

    def penalty(self) -> Tensor | None:
        return self.running_search.penalty() if self.running_search else None

    def after_backward(self, step: int) -> None:
        mask_gradients(self.model, self.masks)

    def after_step(self, step: int) -> None:
        if search := self.running_search:
            search.after_step(step)

    def epoch_metrics(self) -> Snapshot:
        search = self.running_search
        return prefixed("search", search.epoch_snapshot()) if search else {}

    def current_model(self) -> nn.Module:
        return self.running_search.supernet.extracted() if self.running_search else self.model

    def final_masks(self) -> dict[str, Tensor]:
        return self.masks

    def description_changes(self) -> dict[str, Any]:
        evaluator = self.context.evaluator
        stock = {"stock_flops": evaluator.stock_flops, "stock_attention": evaluator.stock_attention}
        return {"transformer": self._widths, **stock}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        device = self.context.evaluator.device
        self.masks = {key: mask.to(device) for key, mask in self.masks.items()}

    def _extract(self) -> None:
        settings, found = self.settings, {}
        if self.search:
            self.model = self.search.supernet.extracted()
            found = {**self.search.outcome, "trace": self.search.trace}
        else:
            subnet = uniform_subnet(self.model, settings.target_flops * self.dense_flops)
            assert subnet is not None
            self.model = sliced_by_norm(self.model, subnet)
        if settings.narrowing == "uniform_scratch":
            with seeded(derive_seed(settings.seed, "initialisation")):
                self.model.cpu().init_weights()  # type: ignore[operator]
            self.model.to(self.context.evaluator.device)
        self._widths, self.masks = subnet_of(self.model), self.masks and self._masks_of_zeros()
        flops = Costs.of(self.model).of_shapes(self._widths.shapes())
        self.summary["search"] = {
            "flops": flops,
            "dense_flops": self.dense_flops,
            "widths": self.widths,
            "source_widths": self.source_widths.model_dump(mode="json"),
            **found,
        }

    def _masks_of_zeros(self) -> dict[str, Tensor]:
        weights = prunable_weights(self.model).items()
        return {key: weight != 0 for key, weight in weights if not weight.all()}

    def _check_budget(self) -> None:
        settings, budget = self.settings, self.settings.target_flops * self.dense_flops
        if settings.narrowing != "search":
            if uniform_subnet(self.model, budget) is None:
                raise InputError(f"No uniform width fits --target_flops {settings.target_flops}.")
            return
        searched, head_step = settings.search_dimensions, settings.search_head_step
        grids = candidates(self.source_widths, searched, head_step)
        smallest = {name: min(grid, key=n_units) for name, grid in grids.items()}
        if (least := Costs.of(self.model).of_shapes(smallest)) > budget:
            raise InputError(
                f"--target_flops {settings.target_flops} is out of reach: the smallest subnet of "
                f"{settings.arch} has {math.ceil(1000 * least / self.dense_flops) / 1000}. Raise "
                "it, lower --search_head_step, or search more --search_dimensions."
            )


def _set_drop_path(model: Any, last: float) -> None:
    from timm.layers import DropPath

    chances = torch.linspace(0, last, len(model.blocks)).tolist()
    for block, chance in zip(model.blocks, chances, strict=True):
        block.drop_path1, block.drop_path2 = DropPath(chance), DropPath(chance)


def uniform_subnet(model: Any, budget: float) -> Subnet | None:
    """Keep all heads, and shrink all widths by about one factor. The MLPs take what is left."""
    full, costs = subnet_of(model), Costs.of(model)
    heads, channels, mlp = (
        min(getattr(b, key) for b in full.blocks) for key in BlockWidths.model_fields
    )

    def subnet(embedding: int, mlp: int) -> Subnet:
        n_channels = max(1, round(channels * embedding / full.embedding))
        block = BlockWidths(heads=heads, head_channels=n_channels, mlp=mlp)
        return Subnet(embedding=embedding, blocks=(block,) * len(full.blocks))

    def fits(embedding: int, mlp: int) -> bool:
        return costs.of_shapes(subnet(embedding, mlp).shapes()) <= budget

    for embedding in range(full.embedding, 0, -1):
        is_in_proportion = fits(embedding, max(1, round(mlp * embedding / full.embedding)))
        # One step narrower, even whole MLPs might leave some of the budget unused.
        if is_in_proportion or (fits(embedding, 1) and fits(max(1, embedding - 1), mlp)):
            return subnet(embedding, next(n for n in range(mlp, 0, -1) if fits(embedding, n)))
    return None


@torch.no_grad()
def sliced_by_norm(model: nn.Module, subnet: Subnet) -> nn.Module:
    """Return a copy with the heads, and in each the channels, that have the largest weights."""
    weights, full, table = dict(model.state_dict()), subnet_of(model).shapes(), axes_of(model)
    for name, (n_groups, n_channels) in subnet.shapes().items():
        norms = unit_norms(model, table[name]).view(full[name])
        groups = norms.square().sum(1).topk(n_groups).indices.sort().values
        channels = norms[groups].topk(n_channels).indices.sort().values
        units = (groups[:, None] * full[name][1] + channels).flatten()
        gate = torch.ones_like(units, dtype=norms.dtype)
        weights |= sliced(weights, table[name], units, (n_groups, n_channels), full[name], gate)
    return narrowed_copy(model, subnet, weights)
