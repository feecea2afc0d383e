"""AdamW for the search and for fine-tuning. One optimizer with groups does the work of three."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from strategies.vit_search.settings import OFBSettings
from strategies.vit_search.supernet import Supernet
from utilities.settings.recipe import OptimizerSettings
from utilities.training.optimizers import parameter_groups
from utilities.training.parameters import select_parameters
from utilities.training.schedules import parse_policy


def search_optimizer(supernet: Supernet, settings: OFBSettings) -> Optimizer:
    """Each group's `part` names the schedule that it follows, and what it is clipped with."""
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
    return _adamw([{"part": "weights", "rate_multiplier": 1.0} | g for g in groups if g["params"]])


def fine_tuning_optimizer(model: nn.Module, settings: OFBSettings) -> Optimizer:
    decay, layer_decay = settings.finetune_weight_decay, settings.finetune_layer_decay
    return _adamw(_model_groups(model, settings, decay, layer_decay))


def _model_groups(
    model: nn.Module, settings: OFBSettings, decay: float, layer_decay: float = 1.0
) -> list[dict[str, Any]]:
    """Only the weight matrices decay."""
    options = OptimizerSettings(
        momentum=0.9,
        weight_decay=decay,
        layer_decay=layer_decay,
        **settings.model_dump(include={"trainable", "frozen"}),
    )
    matrices = select_parameters(model, ["weights"], "")
    return parameter_groups(model, options, model, set(model.parameters()) - matrices)


def _adamw(groups: list[dict[str, Any]]) -> Optimizer:
    return torch.optim.AdamW(groups, weight_decay=0.0, fused=True)
