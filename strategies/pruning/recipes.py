"""`--recipe`: defaults for pruning and retraining that were tuned together.

`experiments/recovery/` has the search that chose them.
"""

from collections.abc import Mapping
from typing import Any

from strategies.pruning.retraining import DERIVED_SCHEDULES

RECIPES = ("paper", "fast", "lean")
# Under this key, `recipe_defaults` is told whether the user has given a loss function.
HAS_OWN_LOSS = "has_own_loss"

DISTILLATION_DEFAULTS = {"distill": True, "distill_weight": 0.9, "distill_temperature": 4.0}
PEAK_RATE, WARMUP = 0.02, 0.05
# The rate was tuned for one step to 90% of a ResNet-20's single weights, with all of it retrained.
# For other models and for milder steps, which need a lower rate, a short search finds it.
TUNED_FAMILY, TUNED_FROM_SPARSITY = ("ResNet20", "ResNet56"), 0.85

# Where a retraining has the data to make up for magnitude pruning, the time of a fit and of a
# search for the rate is better spent on steps. The blocks' outputs guide those of a deep model.
LEAN_BLOCK_WEIGHT = 30.0
LEAST_LEAN_STEPS, MOST_WEIGHTS_A_SAMPLE = 100, 4
# A call that sets any of these, or a name that starts so, has left the case that `lean` is for.
BEYOND_LEAN = (
    *("recipe", "method", "allocation", "pattern", "calibration_size", "target_", "n_phases"),
    *("teacher", "distill", "retrain_optimizer", "retrain_schedule", "trainable", "freeze_"),
    *("frozen", "rate_multipliers", "layer_decay", "mixup_sites", "compile"),
)

# From Python the recipe is fast or lean, unless one of these shows that the call means the paper's.
PAPER_SETTINGS = ("learning_rate", "optimizer", "criterion", "rewind_epoch")


def recipe_for_call(given: Mapping[str, Any]) -> str:
    """Choose the recipe for the keywords of a call from Python."""
    is_paper = any(given.get(key) is not None for key in PAPER_SETTINGS)
    is_paper |= str(given.get("retrain_schedule")).upper() in DERIVED_SCHEDULES
    return str(given.get("recipe") or ("paper" if is_paper else "fast"))


def suits_lean(
    given: Mapping[str, Any], sparsity: float, n_weights: int, n_samples: float, n_steps: float
) -> bool:
    """Decide for a convolutional model with BatchNorm, whose retraining takes `n_steps` and sees
    `n_samples` different samples.
    """
    is_usual = not any(k.startswith(BEYOND_LEAN) for k, v in given.items() if v is not None)
    has_data = (1 - sparsity) * n_weights <= MOST_WEIGHTS_A_SAMPLE * n_samples
    return is_usual and has_data and sparsity >= TUNED_FROM_SPARSITY and n_steps >= LEAST_LEAN_STEPS


def recipe_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recipe's settings, without those that would clash with the given values."""
    if values.get("recipe") not in ("fast", "lean"):
        return {}
    rates, distillation = _rates(values), _distillation(values)
    if values["recipe"] == "fast":
        return _pruning(values) | rates | distillation
    if rates and values.get("retrain_optimizer", "muon") == "muon":
        rates["retrain_schedule_init"] = PEAK_RATE
    teaches_itself = not values.get("teacher") and values.get("teacher_outputs", "live") == "live"
    has_hooks = not (values.get("mixup_sites") or values.get("compile"))
    if distillation and teaches_itself and has_hooks and values.get("distill_blocks") != 0:
        distillation |= {"distill_blocks": LEAN_BLOCK_WEIGHT, "distill_last_blocks": True}
    return rates | distillation


def _pruning(values: Mapping[str, Any]) -> dict[str, Any]:
    if values.get("criterion", "magnitude") != "magnitude" or "rewind_epoch" in values:
        return {}
    if ":" in values.get("pattern", ""):  # N:M fixes each layer's share
        return {"method": "alps"}
    return {"method": "alps", "allocation": "error"}


def _rates(values: Mapping[str, Any]) -> dict[str, Any]:
    if values.get("retrain_schedule") in DERIVED_SCHEDULES:
        return {}
    rates = {
        "retrain_optimizer": "muon",
        "retrain_schedule": "linear",
        "retrain_schedule_warmup": WARMUP,
    }
    return rates | ({"retrain_schedule_init": PEAK_RATE} if _is_tuned_for(values) else {})


def _is_tuned_for(values: Mapping[str, Any]) -> bool:
    return (
        values["arch"] in TUNED_FAMILY
        and values.get("retrain_optimizer", "muon") == "muon"
        and values.get("pattern", "unstructured") == "unstructured"
        and values.get("n_phases", 1) == 1
        and values.get("trainable") is None
        and values.get("target_speedup") is None
        and values.get("goal_sparsity", TUNED_FROM_SPARSITY) >= TUNED_FROM_SPARSITY
    )


def _distillation(values: Mapping[str, Any]) -> dict[str, Any]:
    """Only the user knows what the outputs mean under a loss of their own."""
    if not values.get("distill", not values.get(HAS_OWN_LOSS)):
        return {}
    defaults = dict(DISTILLATION_DEFAULTS)
    if values.get("distill_mode") == "hard":
        del defaults["distill_temperature"]
    return defaults
