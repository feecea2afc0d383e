"""Runs of release 0.1, which could prune only plain convolution, linear and attention weights."""

import glob
import logging
from typing import Any

from torch import nn

from strategies.pruning.options import layers_of
from strategies.settings import RunSettings
from utilities.metrics.layers import (
    PRUNABLE_LAYERS,
    LayerWeight,
    holds_experts,
    layer_weights,
    prunable,
)
from utilities.names import listing
from utilities.store.run import Run
from utilities.training.parameters import select_parameters

logger = logging.getLogger("prunelab")

# The provenance says which version of the table in `utilities/metrics/layers.py` a run began with.
LAYER_TABLE, LAYER_TABLE_VERSION = "layer_table", 3
RELEASED_LAYERS = (*PRUNABLE_LAYERS, nn.MultiheadAttention)  # those of version 1


def knows_all_layers(run: Run) -> bool:
    """Version 2 lacks only the stacks of experts."""
    return bool(run.provenance().get(LAYER_TABLE, 1) > 1)


def warn_of_unknown_layers(run: Run, settings: RunSettings, model: nn.Module) -> None:
    """For a finished run, whose figures then count only the layers that it knew."""
    version = run.provenance().get(LAYER_TABLE, 1)
    later = (w for w in _unknown_weights(model) if version == 1 or holds_experts(w.layer))
    unknown = [weight.name for weight in later if not weight.form.obstacle]
    if unknown and layers_of(settings) and version < LAYER_TABLE_VERSION:
        logger.warning(
            "The code that made it could not prune %s, and its sparsity leaves them out. --force "
            "trains it anew, with them.",
            listing(unknown),
        )


def _unknown_weights(model: nn.Module) -> list[LayerWeight]:
    weights = layer_weights(model).values()
    return [w for w in weights if not (w.is_plain and isinstance(w.layer, RELEASED_LAYERS))]


def as_it_began(settings: RunSettings, model: nn.Module) -> tuple[RunSettings, dict[str, str]]:
    """The settings under which an unfinished run goes on, and the weights that it then spares.

    Its checkpoint has gates and parameter groups only for the layers that it knew.
    """
    if not (later := _unknown_weights(model)):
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
    spared = [w for w in later if w.key in prunable(model)] if layers_of(settings) else []
    if spared:
        logger.warning(
            "The code that began it could not prune %s, so it goes on without. --force trains it "
            "anew, with them.",
            listing([w.name for w in spared]),
        )
    reason = "unknown to the code that began this run"
    return settings.model_copy(update=update), {w.key: reason for w in spared}
