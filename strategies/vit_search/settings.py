"""The settings of OFB."""

from typing import Annotated, ClassVar, Self

from pydantic import model_validator

from strategies.settings import PretrainedSettings, target_flops_setting
from utilities.settings.common import ScheduleText
from utilities.settings.fields import Names, Numbers, Share, one_of, setting, some_of

FAMILIES = ("embedding", "head_channels", "heads", "mlp")
TERMS = ("entropy", "scores", "variance")
NARROWINGS = ("search", "uniform", "uniform_scratch")
MOST_DEFAULT_SEARCH_EPOCHS = 100


class OFBSettings(PretrainedSettings):
    unsupported: ClassVar[dict[str, str]] = {
        "compile": "the widths change during the search",
        "mixup_sites": "the search replaces the model's modules",
        "distill_blocks": "the search changes the blocks' widths",
    }

    target_flops: Share = target_flops_setting(0.5)
    narrowing: Annotated[str, one_of(NARROWINGS, "narrowing")] = setting(
        "How the widths are found: by the search, or as a control alike in every block, with the "
        "source's largest weights (uniform) or with new ones (uniform_scratch).",
        "search",
    )
    drop_path: float = setting(
        "The chance that training skips the last block's branches; it rises from 0 with depth.",
        0.0,
        ge=0,
        lt=1,
    )

    search_epochs: int | None = setting(
        f"Unset: half of n_epochs, and at most {MOST_DEFAULT_SEARCH_EPOCHS}.", None, ge=1
    )
    search_dimensions: Annotated[Names, some_of(FAMILIES, "dimension")] = setting(
        "What is searched; the rest keeps its size.", FAMILIES
    )
    search_head_step: int = setting("The candidates have multiples of this many heads.", 2, ge=1)
    search_warmup: float = setting(
        "The share of the search in which the rates rise, the gates pass from the scores to the "
        "candidates, and the masking grows. No candidate dies before its end.",
        0.2,
        ge=0,
        lt=1,
    )
    search_deadline: float = setting(
        "The share of the search after which the widths are fixed at the latest.", 0.8, gt=0, le=1
    )
    search_learning_rate: ScheduleText = setting(
        "The weights' schedule, in the forms of learning_rate.", "(Cosine, 0.0005, 1e-05)"
    )
    search_score_rate: float = setting("The scores follow that schedule at this peak.", 0.01, gt=0)
    search_logit_learning_rate: ScheduleText | None = setting(
        "The candidates' logits' schedule. Unset: a cosine from 20 over the number of steps.", None
    )
    search_decoder_learning_rate: ScheduleText | None = setting(
        "The decoder's schedule. Unset: the weights'.", None
    )
    search_weight_decay: float = setting("AdamW's decay of the weights.", 0.05, ge=0)
    search_logit_decay: float = setting("The same for the logits.", 1e-3, ge=0)
    search_decoder_decay: float = setting("The same for the decoder.", 0.05, ge=0)
    search_logit_momentum: float = setting("The logits' first beta.", 0.5, ge=0, lt=1)
    search_frozen_backbone: bool = setting(
        "Of the model, the search trains only the norms, the tokens and the head.", False
    )
    search_budget_weight: float = setting("The weight of the FLOPs loss.", 100.0, ge=0)
    search_one_hot_weight: float = setting("The weight of the one-hot loss.", 0.5, ge=0)
    search_one_hot_terms: Annotated[Names, some_of(TERMS, "term")] = setting("Its terms.", TERMS)
    search_masking: Numbers = setting(
        "The shares of patches that are hidden at the start and after the warm-up; 0 for none.",
        (0.05, 0.25),
        min_length=1,
        max_length=2,
    )
    search_decoder_weight: float = setting(
        "The reconstruction loss is scaled to this multiple of the classification loss.", 1.0, ge=0
    )
    search_window: int | None = setting(
        "The odd side of the window that standardises its targets. Unset: about three patches.",
        None,
        ge=3,
    )
    search_window_eps: float = setting("What is added to that window's variance.", 1e-2, gt=0)

    finetune_epochs: int | None = setting("Unset: n_epochs.", None, ge=0)
    finetune_learning_rate: ScheduleText = setting(
        "The fine-tuning's schedule, for AdamW.", "(Cosine, 0.0005, 1e-05)"
    )
    finetune_warmup: float = setting("The share of it that warms up.", 0.02, ge=0, lt=1)
    finetune_weight_decay: float = setting("Its decay of the weight matrices.", 0.05, ge=0)
    finetune_layer_decay: float = setting(
        "Each block's rate is this times the next one's.", 1.0, gt=0, le=1
    )

    @model_validator(mode="after")
    def _check_search(self) -> Self:
        for name in type(self).model_fields:
            if self.narrowing != "search" and name.startswith("search_") and self.is_set(name):
                raise ValueError(f"--narrowing {self.narrowing} has no search. Drop --{name}.")
        if not all(0 <= share < 1 for share in self.search_masking):
            raise ValueError("--search_masking takes shares from 0 to below 1.")
        if self.search_window and self.search_window % 2 == 0:
            raise ValueError("--search_window is centred on a pixel, so it must be odd.")
        if self.search_deadline < self.search_warmup:
            raise ValueError("--search_deadline lies within --search_warmup. Move one of them.")
        return self
