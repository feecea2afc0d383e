"""LinearProbe: what a linear classifier can read from a backbone's features."""

from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from models.loading.user_code import identifying_name
from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel, is_quantized
from models.structure.backbone import backbone_of, head_of
from models.structure.cost import weight_metrics
from models.structure.layers import last_layer_name, prunable_weights
from models.structure.reparametrizations import form_of
from strategies.base import Context, PlannedStage, Procedure, Stage, Values, WithOwnOptimizers
from strategies.representation.features import backbone_sha256, feature_data, neighbour_scores
from strategies.representation.settings import (
    FINE_TUNING_SHARE,
    RATES,
    RAW_RATE,
    SOURCE_OPTIONS,
    ProbeSettings,
)
from strategies.representation.views import ViewAugmentation, ViewBatches
from strategies.settings import SOURCE_OPTIMIZER
from strategies.tasks.evaluation import Evaluator
from strategies.training import recalibration
from strategies.training.objectives import classification
from strategies.training.optimizers import build_optimizer, mask_gradients
from utilities.data.loading import Data
from utilities.data.splits import ResidentSplit
from utilities.errors import InputError, RunError
from utilities.modes import evaluating
from utilities.schedules import training_schedule
from utilities.seeding import derive_seed, seeded
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot, nested, prefixed

JITTERS = {"crop": None, "simsiam": 0.4}
FIRST_DEVIATION = 0.01  # of the head's random weights
LEAST_DEVIATION = 1e-6
# This is a share of the median deviation. A feature that is nearly dead would otherwise get a huge
# weight in the folded head, beside which quantization would round the others to 0.
LEAST_RELATIVE_DEVIATION = 0.1


class Head(nn.Module):
    """A linear layer on standardised features."""

    def __init__(self, features: Tensor, n_classes: int, standardises: bool) -> None:
        super().__init__()
        deviation, mean = torch.std_mean(features, 0, correction=0)
        typical = deviation[deviation > 0].median().nan_to_num()
        least = (LEAST_RELATIVE_DEVIATION * typical).clamp(min=LEAST_DEVIATION)
        deviation = deviation.clamp(min=least)
        self.mean = nn.Buffer(mean if standardises else torch.zeros_like(mean))
        self.deviation = nn.Buffer(deviation if standardises else torch.ones_like(mean))
        self.linear = nn.Linear(len(mean), n_classes)
        nn.init.normal_(self.linear.weight, std=FIRST_DEVIATION)
        nn.init.zeros_(self.linear.bias)
        self.to(features.device)

    def forward(self, features: Tensor) -> Tensor:
        return self.linear((features - self.mean) / self.deviation)

    @torch.no_grad()
    def fold_into(self, layer: nn.Linear) -> None:
        """Make `layer` compute the same logits from features that are not standardised."""
        form = form_of(layer)
        form.assign(self.linear.weight / self.deviation)
        layer.bias.copy_(self.linear.bias - form.value() @ self.mean)
        if isinstance(layer, QuantizedLayer):  # it keeps its width, on a grid for the new weights
            rows = layer.weight.view(layer.weight_quantizer.range.numel(), -1)
            layer.weight_quantizer.cover(*rows.aminmax(dim=1))
            layer.project()
            layer.bias.copy_(self.linear.bias - layer.weight_quantizer(layer.weight) @ self.mean)


class _OnFrozenBackbone(nn.Module):
    """The backbone is no submodule, so `train`, optimizers and checkpoints cannot reach it."""

    def __init__(self, backbone: nn.Module, head: Head) -> None:
        super().__init__()
        self.head, self._outside = head, (backbone,)

    def forward(self, images: Tensor) -> Tensor:
        with evaluating(self._outside[0]):
            features = self._outside[0](images)
        return self.head(features)


class LinearProbe(WithOwnOptimizers[ProbeSettings]):
    settings_class = ProbeSettings
    needs_images = takes_any_backbone = True
    saved = ("backbone_hash",)

    @classmethod
    def starts_untrained(cls, values: Values) -> bool:
        return bool(values.get("untrained"))

    @classmethod
    def source_only(cls, values: Values) -> list[str]:
        return [*SOURCE_OPTIMIZER, *cls.changed_options(values, SOURCE_OPTIONS)]

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        optimizer, finetunes = values.get("probe_optimizer", "sgd"), values.get("probe_finetune")
        rate = RATES[optimizer]
        if finetunes:
            rate *= FINE_TUNING_SHARE
        elif optimizer == "sgd" and not values.get("probe_standardise", True):
            rate = RAW_RATE
        defaults = {
            "probe_learning_rate": f"(Cosine, {rate:g})",
            "probe_batch_size": 4096 if optimizer == "lars" else 256,
            "probe_cache": values.get("probe_augmentation", "plain") == "plain" and not finetunes,
            "keep_best": True,
        }
        # A preset's options are for training a source, and every backbone is probed alike.
        keys = () if "use_pretrained" in values else (*SOURCE_OPTIONS, "clip_norm")
        return defaults | {key: ProbeSettings.model_fields[key].default for key in keys}

    @classmethod
    def plan(cls, settings: ProbeSettings) -> list[PlannedStage]:
        cached = ", on cached features" if settings.probe_cache else ""
        note = f"at {settings.probe_learning_rate}{cached}"
        return [
            PlannedStage("features", 0, "of all images, with kNN", n_steps=0),
            PlannedStage("probe", settings.probe_epochs, note, None, settings.probe_batch_size),
        ]

    def __init__(self, settings: ProbeSettings, context: Context) -> None:
        super().__init__(settings, context)
        if is_quantized(self.model) and settings.probe_finetune:
            raise InputError("A quantized backbone can be probed, but not fine-tuned.")
        self.layer = head_of(self.model, context.data.info.input_shape, settings.arch)
        if self.layer.bias is None:
            raise InputError(
                f"The last layer of {settings.arch} has no bias, and a probe needs one."
            )
        if obstacle := form_of(self.layer).obstacle:
            raise InputError(
                f"A probe cannot set the weights of {settings.arch}'s last layer ({obstacle}). "
                "Build it with a plain one."
            )
        self.backbone = backbone_of(self.model)
        own_weights = prunable_weights(self.backbone)
        masks, device = context.source.masks, context.evaluator.device
        self.masks = {key: mask.to(device) for key, mask in masks.items() if key in own_weights}
        self.backbone_hash = ""
        self.head_evaluator = _HeadEvaluator(context.evaluator, self._on_features)
        if not settings.probe_finetune:
            self.evaluator = self.head_evaluator

    @cached_property
    def features(self) -> Data:
        """Compute the backbone's features, before any fine-tuning."""
        recalibration.recalibrate_if_asked(self.settings, self.context)
        size, code = self.settings.data.forward_size, identifying_name(self.settings.arch)
        return feature_data(self.backbone, self.context.data, size, cached_as=code)

    @cached_property
    def head(self) -> Head:
        train, settings = self.features.train, self.settings
        assert isinstance(train, ResidentSplit)
        with seeded(derive_seed(settings.seed, "probe")):
            return Head(train.pixels, self.layer.out_features, settings.probe_standardise)

    def stage(self, index: int) -> Stage | Procedure:
        if index == 0:
            return Procedure("features", self.layer, [self._measure_features])
        settings, name = self.settings, self.settings.probe_augmentation
        module: nn.Module = self.head
        if settings.probe_finetune:
            module = nn.Sequential(OrderedDict(backbone=self.backbone, head=self.head))
        elif not settings.probe_cache:
            module = _OnFrozenBackbone(self.backbone, self.head)
        flips = settings.data.flips is not False
        views = ViewAugmentation(JITTERS[name], flips) if name in JITTERS else None
        split = (self.features if settings.probe_cache else self.context.data).train
        batches = ViewBatches(split, settings.probe_batch_size, settings.seed, "probe", views)
        text, n_epochs = str(settings.probe_learning_rate), settings.probe_epochs
        warmup = settings.probe_epochs_warmup
        schedule = training_schedule(text, n_epochs, batches.steps_per_epoch, warmup)
        optimizer = build_optimizer(module, settings.optimizer_settings())
        passes = 3 if settings.probe_finetune else int(not settings.probe_cache)
        return Stage(
            "probe", module, batches, optimizer, schedule, n_epochs, classification, n_passes=passes
        )

    def after_backward(self, step: int) -> None:
        if self.settings.probe_finetune:
            mask_gradients(self.backbone, self.masks)

    def after_epoch(self, n_done: int) -> None:
        is_frozen = not self.settings.probe_finetune
        if is_frozen and backbone_sha256(self.backbone) != self.backbone_hash:
            raise RunError(
                "The backbone changed while it was probed, so the probe no longer measures it. "
                "Does its forward pass write to a parameter or a buffer?"
            )

    def current_model(self) -> nn.Module:
        self.head.fold_into(self.layer)
        return self.model

    def finish(self) -> None:
        if isinstance(model := self.current_model(), QuantizedModel):
            scores = self._on_features().scores(self.head, "val", "test")
            self.summary["probe"]["float_head"] = nested(scores)
            model.snap_weights()

    def final_masks(self) -> dict[str, Tensor]:
        return self.masks

    def _on_features(self) -> Evaluator:
        return Evaluator(
            self.features, self.settings.data.forward_size, self.context.evaluator.device
        )

    def _measure_features(self) -> Snapshot:
        scores = neighbour_scores(self.features, "val", "test")
        self.backbone_hash = backbone_sha256(self.backbone)
        if self.context.source.has_own_head:
            self.summary["trained"] = nested(
                self.head_evaluator.snapshot(self.model, "val", "test")
            )
        metrics = weight_metrics(self.backbone, self.context.task.example(self.backbone))
        self.summary["probe"] = {
            "protocol": self.settings.protocol,
            "n_features": self.layer.in_features,
            "backbone_sparsity": metrics["modular_sparsity"],
            "backbone_sha256": self.backbone_hash,
            "is_quantized": is_quantized(self.model),
            "knn": nested(scores),
        }
        return prefixed("knn", scores) | metrics


class _HeadEvaluator(Evaluator):
    """On a frozen backbone, the head alone gives the model's logits from the stored features."""

    def __init__(self, whole: Evaluator, on_features: Callable[[], Evaluator]) -> None:
        super().__init__(**vars(whole))
        self.on_features = on_features  # called late, since it computes the features

    def scores(self, model: nn.Module, *splits: str) -> Snapshot:
        return self.on_features().scores(model.get_submodule(last_layer_name(model)), *splits)
