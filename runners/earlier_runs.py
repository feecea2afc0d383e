"""Runs of earlier versions, which knew fewer layers and did not always find a model's own loss."""

import contextlib
import glob
import inspect
import logging
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from models.structure.layers import (
    PRUNABLE_LAYERS,
    LayerWeight,
    holds_experts,
    layer_weights,
    prunable,
    select_parameters,
)
from strategies.pruning.options import layers_of
from strategies.quantization.repair import PREDATES_REPAIRS
from strategies.settings import RunSettings
from strategies.tasks.batch_roles import named_entry, usual_call
from strategies.tasks.own_loss import cross_entropy, logits_of
from utilities.data.batch import TARGET_KEYS, targets_of
from utilities.errors import InputError
from utilities.names import listing
from utilities.store.run import Run

logger = logging.getLogger("prunelab")

# The provenance says which version of the table in `utilities/metrics/layers.py` a run began with.
LAYER_TABLE, LAYER_TABLE_VERSION = "layer_table", 3
RELEASED_LAYERS = (*PRUNABLE_LAYERS, nn.MultiheadAttention)  # those of version 1


def layer_table_of(run: Run) -> int:
    return int(run.provenance().get(LAYER_TABLE, 1))


def knows_all_layers(run: Run) -> bool:
    """Version 2 lacks only the stacks of experts."""
    return layer_table_of(run) > 1


def has_former_loss(run: Run) -> bool:
    """The default loss changed together with version 3 of the table."""
    with contextlib.suppress(InputError):  # a damaged run is left to the command that needs it
        return run.finished and layer_table_of(run) < 3
    return False


def former_loss(model: nn.Module, content: Any) -> Tensor:
    """Only a `forward` that named the labels got them, and a loss in a tuple went unseen."""
    call, named = usual_call(model, content), inspect.signature(model.forward).parameters
    taken = {k: v for k, v in call.keywords.items() if k in named or k not in TARGET_KEYS}
    loss = named_entry(output := replace(call, keywords=taken)(model), "loss")
    return cross_entropy(logits_of(output), targets_of(content)) if loss is None else loss


def warn_of_unknown_layers(run: Run, settings: RunSettings, model: nn.Module) -> None:
    """For a finished run, whose figures then count only the layers that it knew."""
    version = layer_table_of(run)
    later = _unknown_weights(model, version)
    unknown = [weight.name for weight in later if not weight.form.obstacle]
    if unknown and layers_of(settings) and version < LAYER_TABLE_VERSION:
        logger.warning(
            "The code that made it could not prune %s, and its sparsity leaves them out. --force "
            "trains it anew, with them.",
            listing(unknown),
        )


def warn_of_missing_repairs(run: Run, settings: RunSettings) -> None:
    """The repairs came with version 3 of `Quantization`."""
    if (
        getattr(settings, "repair", False)
        and run.description()["quantization"].get("version", 1) < 3
    ):
        logger.warning(PREDATES_REPAIRS)


def _unknown_weights(model: nn.Module, version: int) -> list[LayerWeight]:
    weights = [w for w in layer_weights(model).values() if version == 1 or holds_experts(w.layer)]
    return [w for w in weights if not (w.is_plain and isinstance(w.layer, RELEASED_LAYERS))]


def as_it_began(
    settings: RunSettings, model: nn.Module, version: int
) -> tuple[RunSettings, dict[str, str]]:
    """The settings under which an unfinished run goes on, and the weights that it then spares.

    Its checkpoint has gates and parameter groups only for the layers that it knew.
    """
    if not (later := _unknown_weights(model, version)):
        return settings, {}
    unknown = {p for w in later for p in w.form.parameters()}
    unknown |= {
        p
        for w in later
        if not isinstance(w.layer, RELEASED_LAYERS)
        for p in w.layer.parameters(False)
    }

    def spelt_out(selector: str) -> list[str]:
        if selector.lower() not in ("weights", "biases"):
            return [selector]
        chosen = select_parameters(model, [selector], selector) - unknown
        return [glob.escape(name) for name, p in model.named_parameters() if p in chosen]

    update: dict[str, Any] = {
        name: tuple(part for selector in selectors for part in spelt_out(selector))
        for name in ("no_decay", "trainable", "frozen")
        if (selectors := getattr(settings, name))
    }
    if factors := settings.optimization.rate_multipliers:
        update["rate_multipliers"] = {n: f for s, f in factors.items() for n in spelt_out(s)}
    layers = layers_of(settings)
    spared = [w for w in later if w.key in prunable(model)] if layers else []
    if layers and spared:
        update["exclude"] = (*(layers.exclude or ()), *(glob.escape(w.key) for w in spared))
        logger.warning(
            "The code that began it could not prune %s, so it goes on without. --force trains it "
            "anew, with them.",
            listing([w.name for w in spared]),
        )
    reason = "unknown to the code that began this run"
    return settings.model_copy(update=update), {w.key: reason for w in spared}
