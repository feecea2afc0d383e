"""The settings of SimSiam, SimCLR and LinearProbe."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from strategies.settings import DISTILLATION, PretrainedSettings, ScratchSettings
from utilities.settings.common import AugmentationSettings, OptimizerSettings, ScheduleText
from utilities.settings.fields import one_of, setting

PROJECTOR_WIDTH = "The projector's width; for SimCLR, 512 by default."
# A probe's peak rates, for standardised features. SimSiam's raw features take 30 under SGD.
RATES = {"sgd": 0.1, "adam": 0.01, "adamw": 0.01, "rmsprop": 0.001, "lars": 3.2}
RAW_RATE, FINE_TUNING_SHARE = 30.0, 0.1
SOURCE_OPTIONS = (*AugmentationSettings.model_fields, "label_smoothing")


class PretrainingSettings(ScratchSettings):
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys((*DISTILLATION, "label_smoothing"), "it uses no labels or logits"),
        **dict.fromkeys(
            AugmentationSettings.model_fields, "its two views have their own augmentation"
        ),
        "scoring": "only kNN shows whether its features have collapsed",
        "test_duplicates": "kNN compares plain images",
        "chunk_size": "its loss and its BatchNorms span the whole batch",
    }

    projector_width: int = setting(PROJECTOR_WIDTH, 2048, ge=2)
    jitter_strength: float = setting(
        "A factor on the colour jitter of 0.4, or of 0.8 for SimCLR.", 1.0, ge=0, le=2.5
    )
    zero_init_residual: bool = setting(
        "The last BatchNorm of each block of a ResNet starts with a scale of 0.", True
    )


class SimSiamSettings(PretrainingSettings):
    predictor_width: int = setting("The predictor's hidden width.", 512, ge=1)
    predictor_constant_rate: bool = setting(
        "The predictor keeps the peak rate, as in the authors' ImageNet training.", False
    )


class SimCLRSettings(PretrainingSettings):
    projector_width: int = setting(PROJECTOR_WIDTH, 512, ge=2)
    contrast_temperature: float = setting("Divides the cosine similarities.", 0.5, gt=0)


class ProbeSettings(PretrainedSettings):
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(DISTILLATION, "a probe learns from the labels alone"),
        **dict.fromkeys(
            ("trainable", "frozen"), "--probe_finetune says whether the backbone trains"
        ),
        "scoring": "a probe exists to be scored",
        "test_duplicates": "features are those of plain images",
        "ema_decay": "it keeps its best epoch instead",
    }

    untrained: bool = setting(
        "Probe the architecture as the seed initialises it, which gives the floor.", False
    )
    probe_epochs: int = setting("Epochs of the probe.", 90, ge=1)
    probe_batch_size: int = setting("Samples in each of its updates.", 256, ge=1)
    probe_optimizer: Annotated[str, one_of(RATES, "optimizer")] = setting(
        f"Its optimizer, with momentum 0.9: {', '.join(RATES)}.", "sgd"
    )
    probe_learning_rate: ScheduleText | None = setting(
        "Its schedule. Unset: a cosine from 0.1 (adam and adamw 0.01, rmsprop 0.001, lars 3.2), "
        "a tenth of that for fine-tuning, and 30 under sgd without standardising.",
        None,
    )
    probe_epochs_warmup: int = setting("Epochs of warm-up, counted inside probe_epochs.", 0, ge=0)
    probe_weight_decay: float = setting("Its weight decay.", 0.0, ge=0)
    probe_standardise: bool = setting(
        "Give each feature the mean 0 and the deviation 1 over the training images.", True
    )
    probe_augmentation: Annotated[str, one_of(("plain", "crop", "simsiam"), "choice")] = setting(
        "The training images: as they are (plain), cropped and flipped (crop), or with SimSiam's "
        "colour changes too (simsiam).",
        "plain",
    )
    probe_cache: bool | None = setting(
        "Train on features that are computed once. Unset: without augmentation and fine-tuning.",
        None,
    )
    probe_finetune: bool = setting("Train the backbone too.", False)
    probe_backbone_factor: float = setting(
        "A factor on the backbone's rate.", 1.0, needs="probe_finetune", gt=0
    )
    probe_head_factor: float = setting(
        "A factor on the head's rate.", 1.0, needs="probe_finetune", gt=0
    )

    @model_validator(mode="after")
    def _check_probe(self) -> Self:
        if self.probe_cache and (self.probe_finetune or self.probe_augmentation != "plain"):
            raise ValueError(
                "--probe_cache holds the features of plain images in a frozen backbone, so it "
                "goes with neither --probe_augmentation nor --probe_finetune."
            )
        if self.probe_epochs_warmup >= self.probe_epochs:
            raise ValueError("--probe_epochs_warmup leaves nothing of --probe_epochs.")
        if self.untrained and (self.source.checkpoint or self.use_pretrained or self.pretrained):
            raise ValueError("--untrained probes no trained model. Give only --arch for it.")
        for name in SOURCE_OPTIONS:
            if self.untrained and self.is_set(name):
                raise ValueError(f"--{name} is for training a source, and --untrained has none.")
        return self

    @property
    def protocol(self) -> str:
        """Name the protocol. Only results under the same protocol can be compared."""
        images = self.probe_augmentation
        return f"fine-tuned, {images}" if self.probe_finetune else images

    def optimizer_settings(self) -> OptimizerSettings:
        factors = {"backbone": self.probe_backbone_factor, "head": self.probe_head_factor}
        return OptimizerSettings(
            optimizer=self.probe_optimizer,
            momentum=0.9,
            nesterov="False",
            weight_decay=self.probe_weight_decay,
            rate_multipliers=factors if self.probe_finetune else None,
        )
