"""What a strategy decides before there is a model: its defaults, its source and its stages.

`values` are the settings so far, by their flat names. Each is valid, but they may not fit together.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from strategies.settings import SOURCE_OPTIMIZER, RunSettings
from utilities.data.catalog import info_of, training_size
from utilities.errors import InputError
from utilities.schedules import RateHistory, sum_of_rates
from utilities.settings.common import LAYOUT_SETTINGS
from utilities.settings.presets import Preset

S = TypeVar("S", bound=RunSettings)
Values = Mapping[str, Any]

# Among the values that `defaults` gets: the training samples of a folder or of the user's own data.
N_SAMPLES = "n_folder_images"


class PlannedStage(NamedTuple):
    name: str
    n_epochs: int
    note: str
    n_steps: int | None = None  # of a stage that does not pass over the training set
    batch_size: int | None = None  # of a stage that has its own


class Planning(Generic[S]):
    settings_class: ClassVar[type[RunSettings]]
    # The settings that a source run hands on.
    inherited: ClassVar[tuple[str, ...]] = (
        *("dataset", "data_dir", "mean", "std", "limit_train", "limit_test", "batch_size"),
        *("chunk_size", "test_duplicates", "arch", "pretrained", "seed"),
        *("image_size", "channels", "crop_share", "interpolation", "flips", "pixel_range"),
        *LAYOUT_SETTINGS,
    )
    # For these, None means "as in the source", although it means 0 in a training from scratch.
    inherited_if_none: ClassVar[tuple[str, ...]] = ()
    # Whether the source may be quantized, lack a head, or come from another data set.
    takes_any_backbone: ClassVar[bool] = False
    needs_images: ClassVar[bool] = False  # then it cannot take the user's own batches
    makes_backbone: ClassVar[bool] = False  # and so no classifier
    # Where the strategy cannot aim at a sparsity: the setting that raises it. `aim` searches it.
    knob: ClassVar[str | None] = None
    # Values that restore what a command meant in release 0.1, so that it still finds its run.
    former_defaults: ClassVar[dict[str, Any]] = {}

    @classmethod
    def default_arch(cls, dataset: str, preset: str) -> str | None:
        """Name an architecture, if the preset's does not suit the strategy."""
        return None

    @classmethod
    def adapted(cls, preset: Preset, values: Values) -> Preset:
        """Change the preset, for a strategy that does not train as a classifier does."""
        return preset

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        """Return the defaults that depend on the preset or on the other settings."""
        return {}

    @classmethod
    def starts_untrained(cls, values: Values) -> bool:
        """Tell whether a strategy that usually takes a source is to do without one."""
        return False

    @classmethod
    def source_needs(cls, values: Values) -> dict[str, Any]:
        """Return the settings that a source must have, if it is still to be found or trained."""
        return {}

    @classmethod
    def check_source(cls, values: Values, source_config: Values) -> None:
        """Raise InputError if the values do not suit the source run."""

    @classmethod
    def source_epoch(cls, settings: S) -> int | None:
        """Name an epoch of the source's training whose weights the strategy needs."""
        return None

    @classmethod
    def for_history(cls, settings: S, history: RateHistory | None) -> S:
        """Give the settings any default that the source's rate history decides.

        Raises InputError if the strategy cannot work with that history.
        """
        return settings

    @classmethod
    def first_stage(cls, settings: S) -> S:
        """Return the settings as they apply to the training from scratch."""
        return settings

    @classmethod
    def plan(cls, settings: S) -> list[PlannedStage]:
        """List the stages that the run trains."""
        training = settings.training
        return [PlannedStage("training", training.n_epochs or 0, f"at {training.learning_rate}")]

    @classmethod
    def epoch_share(cls, settings: S, stage: PlannedStage) -> float:
        """Return the share of the training set that an epoch of this stage passes over."""
        return 1.0

    @classmethod
    def scaled_to_training(cls, strength: float, values: Values) -> float | None:
        """Compute a default decay or penalty that carries over between data sets and budgets.

        Under SGD they act in proportion to how far a gradient of 1 would move a parameter over the
        whole training, so `strength` is divided by that. The other optimizers have no such rule.
        """
        if values.get("optimizer", "sgd") != "sgd":
            return None
        n_samples = values.get(N_SAMPLES) or training_size(info_of(values["dataset"]).sizes[0])
        n_samples = n_samples or 1  # a dry run does not look at the data
        n_samples = min(n_samples, values.get("limit_train") or n_samples)
        steps_per_epoch = math.ceil(n_samples / values["batch_size"])
        total = sum_of_rates(values["learning_rate"], values["n_epochs"], steps_per_epoch)
        distance = total / (1 - values["momentum"])
        return float(f"{strength / distance:.1e}")  # short enough to type again


class WithOwnOptimizers(Planning[S]):
    """The stages of such a strategy have their own optimizers, so `--optimizer` is the source's."""

    inherited = (*Planning.inherited, *SOURCE_OPTIMIZER)

    @classmethod
    def source_only(cls, values: Values) -> list[str]:
        """List the settings among the values that only a source's training uses."""
        return list(SOURCE_OPTIMIZER)

    @classmethod
    def changed_options(cls, values: Values, names: Iterable[str]) -> list[str]:
        """List those of these settings that the values take away from their defaults."""
        fields = cls.settings_class.model_fields
        return [name for name in names if values.get(name) not in (None, fields[name].default)]

    @classmethod
    def check_source(cls, values: Values, source_config: Values) -> None:
        recorded = {
            key: source_config[key] for key in cls.source_only(values) if key in source_config
        }
        for key, value in cls.settings_class.parsed(recorded).items():
            if values.get(key) not in (None, value):
                raise InputError(
                    f"--{key} describes the source's training, which had {recorded[key]}. "
                    f"Leave it out: {values['strategy']}'s stages have their own settings."
                )
