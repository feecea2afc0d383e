"""A run's identity: a hash of what determines its result, whichever way the settings are spelt."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from strategies.pruning.options import usual_rounds
from strategies.pruning.retraining import TUNED_SCHEDULES
from utilities.data.catalog import FOLDER, info_of
from utilities.files import hash_value
from utilities.schedules import Policy, parse_policy
from utilities.settings.fields import Role, Settings

HASH_LENGTH = 12
READABLE_SETTINGS = ("strategy", "dataset", "arch")


@dataclass(frozen=True)
class Identity:
    prefix: str
    digest: str
    # Equal for runs that train the same weights and differ only in what they measure.
    training_digest: str

    @classmethod
    def of(
        cls,
        settings: Settings,
        data_fingerprint: str,
        source_fingerprint: str | None,
        respell: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> Self:
        """`respell` brings settings that say the same thing to one spelling."""

        def digest(*roles: Role) -> str:
            values = respell(settings.identifying(*roles))
            return hash_value([values, data_fingerprint, source_fingerprint])[:HASH_LENGTH]

        values = settings.identifying(Role.WEIGHTS)
        words = [re.sub(r"[^a-z0-9]+", "_", values[key].lower())[:40] for key in READABLE_SETTINGS]
        prefix = f"{'-'.join(words)}-seed{values['seed']}-"
        return cls(prefix, digest(Role.WEIGHTS, Role.METRICS), digest(Role.WEIGHTS))

    @property
    def name(self) -> str:
        return self.prefix + self.digest


def usual_spelling(values: Mapping[str, Any]) -> dict[str, Any]:
    """Bring a run's values to the spelling that the defaults give, so that a command which spells
    out a default names the same run as one which leaves it out.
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
    """Return the usual spelling, but with the retraining budget in the other of its two forms."""
    other = usual_spelling(values)
    if "n_epochs_per_phase" in other:
        other["n_epochs_to_split"] = other.pop("n_epochs_per_phase") * other["n_phases"]
    elif "n_epochs_to_split" in other and other["n_epochs_to_split"] % other["n_phases"] == 0:
        other["n_epochs_per_phase"] = other.pop("n_epochs_to_split") // other["n_phases"]
    return other


def respelt_identity(unseeded: Mapping[str, Any]) -> dict[str, Any]:
    """Bring an unseeded identity to the usual spelling, with its source's and its teacher's."""
    usual = {k: respelt_identity(unseeded[k]) for k in ("source", "teacher") if k in unseeded}
    if settings := unseeded.get("settings"):  # a weights file has none
        respell = other_budget if "n_epochs_per_phase" in settings else usual_spelling
        usual["settings"] = respell(settings)
    return {**unseeded, **usual}


def _plain_zero(value: Any) -> Any:
    """Turn -0.0 into 0.0, since they are equal in every computation but not in a hash."""
    if isinstance(value, list):
        return list(map(_plain_zero, value))
    return value + 0.0 if isinstance(value, float) else value


def _implied(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what these settings mean when they are left out."""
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
