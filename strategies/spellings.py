"""Settings that say the same thing in different ways, so that they name one run."""

from collections.abc import Mapping
from typing import Any

from strategies.pruning.options import usual_rounds
from strategies.pruning.retraining import TUNED_SCHEDULES
from utilities.data.catalog import FOLDER, info_of
from utilities.schedules import Policy, parse_policy


def usual_spelling(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that identify a run, in the spelling that the defaults give. So a command that
    spells out a default names the same run as one that leaves it out.
    """
    usual = {key: _plain_zero(value) for key, value in values.items()}
    for key, value in _implied(usual).items():
        if usual.get(key) == value:
            del usual[key]
    if usual.get("retrain_schedule") in TUNED_SCHEDULES:
        usual.setdefault("retrain_schedule_warmup", 0.1)
    if "keep_epochs" in usual:
        usual["keep_epochs"] = sorted(set(usual["keep_epochs"]))
    factors = usual.pop("rate_multipliers", {})
    if factors := {name: factor for name, factor in factors.items() if factor != 1}:
        usual["rate_multipliers"] = factors
    if "learning_rate" in usual:
        policy = parse_policy(usual["learning_rate"])
        if policy.factor == 1 or policy.end == policy.rate:
            usual["learning_rate"] = str(Policy("Constant", policy.rate))
    return usual


def other_budget(values: Mapping[str, Any]) -> dict[str, Any]:
    """The usual spelling, but with the retraining budget in the other of its two forms."""
    other = usual_spelling(values)
    if "n_epochs_per_phase" in other:
        other["n_epochs_to_split"] = other.pop("n_epochs_per_phase") * other["n_phases"]
    elif "n_epochs_to_split" in other and other["n_epochs_to_split"] % other["n_phases"] == 0:
        other["n_epochs_per_phase"] = other.pop("n_epochs_to_split") // other["n_phases"]
    return other


# A stored run may be named in any of these, and a new one is named in the first. Release 0.1 named
# a run by its settings as they were spelt.
SPELLINGS = (usual_spelling, other_budget, dict)


def usual_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A run's recipe with the settings in their usual spelling, its source's and teacher's too."""
    usual = {key: usual_recipe(recipe[key]) for key in ("source", "teacher") if key in recipe}
    if "settings" in recipe:  # a weights file has none
        is_per_phase = "n_epochs_per_phase" in recipe["settings"]
        usual["settings"] = (other_budget if is_per_phase else usual_spelling)(recipe["settings"])
    return {**recipe, **usual}


def _plain_zero(value: Any) -> Any:
    """-0.0 is 0.0 in every computation, but not in a hash."""
    if isinstance(value, list):
        return list(map(_plain_zero, value))
    return value + 0.0 if isinstance(value, float) else value


def _implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """What these settings mean when they are left out."""
    is_nesterov = "optimizer" not in values and values["momentum"] * values["weight_decay"] > 0
    implied: dict[str, Any] = {"nesterov": str(is_nesterov), "keep_epochs": []}
    implied["criterion_rounds"] = usual_rounds(values.get("criterion", "magnitude"))
    implied["retrain_optimizer"] = values.get("optimizer", "sgd")
    info = info_of(values["dataset"])
    # The views of pretraining and of probes are mirrored on any data set.
    if info.flips or not values.keys() & {"jitter_strength", "probe_epochs"}:
        implied["flips"] = info.flips
    # A hub's model and a folder fill in their own values, which are then never left out.
    if not values["arch"].startswith(("timm:", "torchvision:")):
        channels, size, _ = info.input_shape
        implied |= {"channels": channels, "interpolation": info.interpolation}
        if info.name != FOLDER:
            implied |= {"image_size": size, "crop_share": info.crop_share}
    return implied
