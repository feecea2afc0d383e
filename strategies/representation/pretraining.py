"""SimSiam and SimCLR: training a backbone without labels, on two views of each image."""

import logging
import math
from abc import abstractmethod
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.structure.backbone import head_of, remove_head
from strategies.base import Context, Stage, Strategy, Values
from strategies.representation.features import BackboneEvaluator
from strategies.representation.settings import PretrainingSettings, SimCLRSettings, SimSiamSettings
from strategies.representation.views import ViewAugmentation, ViewBatches
from strategies.training import recalibration
from strategies.training.objectives import Forward, Outcome
from strategies.training.optimizers import build_optimizer, separate_groups
from utilities import distributed
from utilities.data.batch import Batch
from utilities.errors import InputError
from utilities.schedules import parse_policy
from utilities.seeding import derive_seed, seeded
from utilities.settings.presets import PRETRAINING_PRESETS, Preset, preset_in
from utilities.snapshots import Snapshot, nested

logger = logging.getLogger("prunelab")

COLLAPSED = 0.1  # a lower `collapse_indicator` gives a warning
S = TypeVar("S", bound=PretrainingSettings)
LARGEST_SMALL_IMAGE = 32  # for larger ones, SimSiam's projector has a third layer


class TwoViews(nn.Module):
    """This module returns projections and predictions, each shaped (views, images, width)."""

    def __init__(self, backbone: nn.Module, projector: nn.Module, predictor: nn.Module) -> None:
        super().__init__()
        self.backbone, self.projector, self.predictor = backbone, projector, predictor

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        # The views run apart, or BatchNorm's statistics would tell each one about the other.
        views = (images[n::2].contiguous(memory_format=torch.channels_last) for n in range(2))
        projections = [self.projector(self.backbone(view)) for view in views]
        return torch.stack(projections), torch.stack([self.predictor(z) for z in projections])


def _linear_and_norm(n_inputs: int, n_outputs: int) -> list[nn.Module]:
    return [nn.Linear(n_inputs, n_outputs, bias=False), nn.BatchNorm1d(n_outputs)]


class Pretraining(Strategy[S]):
    needs_images = makes_backbone = True
    saved = ("collapse_sum",)
    jitter: ClassVar[float]

    @classmethod
    def default_arch(cls, dataset: str, preset: str) -> str | None:
        return preset_in(PRETRAINING_PRESETS, dataset, preset).arch

    @classmethod
    def adapted(cls, preset: Preset, values: Values) -> Preset:
        own = preset_in(PRETRAINING_PRESETS, values["dataset"], values.get("preset", "full"))
        if values.get("optimizer", preset.options.get("optimizer", "sgd")) == "sgd":
            rate = own.rate * values.get("batch_size", own.batch_size) / own.batch_size
            return replace(own, arch=preset.arch, rate=float(f"{rate:.6g}"))
        unsupported = cls.settings_class.unsupported
        options = {key: value for key, value in preset.options.items() if key not in unsupported}
        return replace(
            own,
            arch=preset.arch,
            rate=preset.rate,
            weight_decay=preset.weight_decay,
            options=options | dict(own.options),
        )

    def __init__(self, settings: S, context: Context) -> None:
        super().__init__(settings, context)
        data, device = context.data, context.evaluator.device
        size = min(settings.data.batch_size, len(data.train))
        if size < 2 * distributed.size():
            raise InputError(
                f"{settings.strategy} needs a --batch_size of two images for each process."
            )
        n_features = head_of(self.model, data.info.input_shape, settings.arch).in_features
        remove_head(self.model)
        for layer in self.model.modules():
            if isinstance(layer, nn.Dropout):  # its noise would drown what the views have in common
                layer.p = 0.0
        if settings.zero_init_residual and not settings.pretrained:
            _zero_last_norms(self.model)
        with seeded(derive_seed(settings.seed, "projector")):
            self.module: nn.Module = TwoViews(self.model, *self.heads(n_features)).to(device)
        if device.type == "cuda" and distributed.size() > 1:
            self.module = nn.SyncBatchNorm.convert_sync_batchnorm(self.module)
        jitter = self.jitter * settings.jitter_strength
        views = ViewAugmentation(jitter, settings.data.flips is not False)
        self.batches = ViewBatches(data.train, size, settings.seed, "train", views, n_views=2)
        self.schedule = settings.schedule(self.batches.steps_per_epoch)
        self.history = settings.history(self.batches.steps_per_epoch)
        self.optimizer = build_optimizer(self.module, settings.optimization)
        self.evaluator = BackboneEvaluator(data, size, device, settings.goal_sparsity)
        self.collapse_sum = torch.zeros(())  # over the epoch's steps

    @abstractmethod
    def heads(self, n_features: int) -> tuple[nn.Module, nn.Module]:
        """Build the projector and the predictor."""

    @abstractmethod
    def loss(self, projections: Tensor, predictions: Tensor) -> Tensor: ...

    def begin_stage(self, index: int) -> Snapshot:
        return {**self.evaluator.snapshot(self.model, "val"), "learning_rate": self.schedule(0)}

    def stage(self, index: int) -> Stage:
        return Stage(
            "training",
            self.module,
            self.batches,
            self.optimizer,
            self.schedule,
            self.plan(self.settings)[0].n_epochs,
            self._objective,
            n_dense_passes=3,
            kept_epochs=self.settings.keep_epochs or (),
        )

    def epoch_metrics(self) -> Snapshot:
        # The main process's samples stand for all, as its BatchNorm statistics do.
        indicator = distributed.on_main(self.collapse_sum.item) / self.batches.steps_per_epoch
        self.collapse_sum = torch.zeros(())
        if indicator < COLLAPSED:
            logger.warning(
                "The projections are collapsing to one point: their spread is %.3f, and near 1 "
                "when healthy. Try a lower rate, less weight decay or a larger batch.",
                indicator,
            )
        return {"collapse_indicator": indicator}

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        self.summary["trained"] = nested(snapshot)

    def finish(self) -> None:
        recalibration.recalibrate_if_asked(self.settings, self.context)

    def description_changes(self) -> dict[str, Any]:
        return {"is_backbone": True}

    def _objective(self, module: Forward, batch: Batch) -> Outcome:
        """A view counts as right if the nearest of the second views is of the same image."""
        projections, predictions = (outputs.float() for outputs in module(batch.images))
        with torch.autocast(projections.device.type, enabled=False):
            loss = self.loss(projections, predictions)
            first, second = functional.normalize(projections.detach(), dim=2)
            similarities = first @ second.T
        self.collapse_sum = self.collapse_sum + collapse_indicator(first)
        own = similarities.diagonal().clone()
        rivals = similarities.fill_diagonal_(-2).amax(1)
        return Outcome(loss, torch.stack([rivals, own], 1), torch.ones_like(batch.targets))


def collapse_indicator(projections: Tensor) -> Tensor:
    """Return about 1 if the directions spread over all coordinates, and 0 if they are all one."""
    deviations = functional.normalize(projections.float()).std(0, correction=0)
    return deviations.mean() * math.sqrt(projections.shape[1])


def _zero_last_norms(model: nn.Module) -> None:
    for block in model.modules():
        if type(block).__name__ in ("BasicBlock", "Bottleneck"):
            norms = [layer for layer in block.children() if isinstance(layer, nn.BatchNorm2d)]
            for norm in norms[-1:]:
                nn.init.zeros_(norm.weight)


def simsiam_loss(projections: Tensor, predictions: Tensor) -> Tensor:
    """The projections are the targets and get no gradient, which prevents a collapse."""
    return -functional.cosine_similarity(predictions, projections.detach().flip(0), dim=2).mean()


class SimSiam(Pretraining[SimSiamSettings]):
    """Each view predicts the other's projection (Chen and He, CVPR 2021)."""

    settings_class = SimSiamSettings
    jitter = 0.4

    def __init__(self, settings: SimSiamSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.peak_rate = parse_policy(str(settings.training.learning_rate)).rate
        if settings.predictor_constant_rate:
            predictor = self.module.get_submodule("predictor")
            separate_groups(self.optimizer, predictor.parameters(), is_constant=True)

    def heads(self, n_features: int) -> tuple[nn.Module, nn.Module]:
        width, hidden = self.settings.projector_width, self.settings.predictor_width
        layers = [*_linear_and_norm(n_features, width), nn.ReLU()]
        if self.context.data.info.input_shape[1] > LARGEST_SMALL_IMAGE:
            layers += [*_linear_and_norm(width, width), nn.ReLU()]
        predictor = [*_linear_and_norm(width, hidden), nn.ReLU(), nn.Linear(hidden, width)]
        return nn.Sequential(*layers, *_linear_and_norm(width, width)), nn.Sequential(*predictor)

    def loss(self, projections: Tensor, predictions: Tensor) -> Tensor:
        return simsiam_loss(projections, predictions)

    def before_step(self, step: int) -> None:
        for group in self.optimizer.param_groups:
            if group.get("is_constant"):
                group["lr"] = self.peak_rate * group["rate_multiplier"]


def contrastive_loss(projections: Tensor, temperature: float, batch_size: int) -> Tensor:
    """Contrast this process's projections, (views, images, width), with those of all processes."""
    directions = functional.normalize(projections, dim=2).transpose(0, 1)
    everyone = distributed.gathered(directions, batch_size).flatten(0, 1)
    logits = directions.flatten(0, 1) @ everyone.T / temperature
    first = 2 * distributed.own_part(0, batch_size).start
    own = torch.arange(first, first + len(logits), device=logits.device)
    # An image's two views are neighbours, so the twin's position differs in the last bit.
    return functional.cross_entropy(logits.scatter(1, own[:, None], -torch.inf), own ^ 1)


class SimCLR(Pretraining[SimCLRSettings]):
    """Each view picks out its twin (Chen, Kornblith, Norouzi and Hinton, ICML 2020)."""

    settings_class = SimCLRSettings
    jitter = 0.8

    def heads(self, n_features: int) -> tuple[nn.Module, nn.Module]:
        width = self.settings.projector_width
        layers = [*_linear_and_norm(n_features, width), nn.ReLU(), nn.Linear(width, width)]
        return nn.Sequential(*layers), nn.Identity()

    def loss(self, projections: Tensor, predictions: Tensor) -> Tensor:
        temperature = self.settings.contrast_temperature
        return contrastive_loss(projections, temperature, self.batches.batch_size)
