"""What a strategy is: a plan made from the settings, a sequence of stages, and a few hooks."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from strategies.settings import SOURCE_OPTIMIZER, RunSettings
from strategies.tasks.base import Task
from strategies.tasks.evaluation import Evaluator
from strategies.training.objectives import Objective
from strategies.training.teachers import Teacher
from utilities.data.catalog import info_of, training_size
from utilities.data.loading import Data
from utilities.data.splits import Batches
from utilities.errors import InputError
from utilities.schedules import RateHistory, Schedule, sum_of_rates
from utilities.settings.common import LAYOUT_SETTINGS
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot

S = TypeVar("S", bound=RunSettings)
# The settings so far, by their flat names. Each is valid, but they may not fit together.
Values = Mapping[str, Any]

# Under this key, `defaults` gets the number of training samples in a folder or the user's own data.
N_SAMPLES = "n_training_samples"


class PlannedStage(NamedTuple):
    name: str
    n_epochs: int
    note: str
    n_steps: int | None = None  # of a stage that does not pass over the training set
    batch_size: int | None = None  # of a stage that has its own


@dataclass(frozen=True)
class SourceFacts:
    """What a strategy is told about the trained model that it starts from."""

    masks: dict[str, Tensor] = field(default_factory=dict)
    history: RateHistory | None = None
    summary: Snapshot | None = None  # None unless it was measured on this run's data
    early_weights: dict[str, Tensor] | None = None  # at the settings' `source_epoch`
    has_own_head: bool = False  # for a probe: whether the model's head is the source's


@dataclass(frozen=True)
class Context:
    model: nn.Module  # initialised, or holding the source's weights
    task: Task
    evaluator: Evaluator
    source: SourceFacts = SourceFacts()
    teacher: Teacher | None = None  # the one that the settings name
    # The prunable weights that the strategy finds it cannot prune, by key, each with the reason.
    spared: dict[str, str] = field(default_factory=dict)
    # What the strategy has timed on this machine, by name. `verify` fills it in from the record.
    timings: dict[str, Any] = field(default_factory=dict)
    # True if this resumes or verifies a stored run of release 0.1, which narrowed fewer layers.
    is_of_first_release: bool = False

    @property
    def data(self) -> Data:
        """Return the task's images, or raise InputError if it has none."""
        return self.task.images


@dataclass(frozen=True)
class Stage:
    name: str
    module: nn.Module  # everything that trains: the model, with any gates or heads
    batches: Batches
    optimizer: Optimizer
    schedule: Schedule
    n_epochs: int
    objective: Objective
    prefix: str = ""  # of the keys of its snapshots
    ends_with_test: bool = True
    # Of a step's three passes (forward, input gradient, weight gradient), how many need the zero
    # weights too. It sets the theoretical training cost.
    n_dense_passes: int = 0
    n_passes: int = 3  # fewer where only a head trains
    kept_epochs: tuple[int, ...] = ()  # after which the weights are saved
    # If parameters drop out on the way, no epoch can be the best or be averaged.
    changes_shape: bool = False
    freezes_batch_norm: bool = False  # then its statistics are used, and not learnt
    has_dropout: bool = True

    @property
    def n_steps(self) -> int:
        return self.n_epochs * self.batches.steps_per_epoch


@dataclass(frozen=True)
class Procedure:
    """A procedure is a stage without an optimizer, such as fitting one layer after another. What a
    part returns is logged, and a checkpoint follows it.
    """

    name: str
    module: nn.Module  # everything that the parts change, besides the strategy's saved state
    parts: Sequence[Callable[[], Snapshot]]


class Strategy(ABC, Generic[S]):
    """The class methods decide the defaults, the source and the stages before there is a model.

    Then the trainer calls an instance, in this order:

        for each stage:
            begin_stage, trials, stage
            for each epoch:
                for each step:
                    before_step, penalty, (forward and backward), after_backward,
                    (clipping), before_update, (update), after_step
                after_epoch, epoch_metrics
            (or, for a procedure, each part)
            end_stage
        finish

    A resumed run calls `load_state_dict` and `stage` in place of `begin_stage` and `trials`. Steps
    and epochs count within their stage.
    """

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
    # If the strategy takes no goal, this setting raises its sparsity. `prunelab aim` searches it.
    knob: ClassVar[str | None] = None
    # The attributes that a checkpoint keeps, besides the stage's module and optimizer: plain
    # values, tensors, or objects that have a `state_dict`.
    saved: ClassVar[tuple[str, ...]] = ()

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
    def fallback(cls, stated: Values) -> dict[str, Any]:
        """Return the changes to the settings for a model that is `Unsuited` to the defaults. They
        may not override what the user has stated.
        """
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

    def __init__(self, settings: S, context: Context) -> None:
        self.settings = settings
        self.context = context
        self.model = context.model
        self.evaluator = context.evaluator  # what measures the epochs and the finished model
        self.history = context.source.history
        self.summary: dict[str, Any] = {}  # goes into the result, beside `final`

    def notices(self) -> list[str]:
        """List what the user should hear before the run starts."""
        return []

    def has_stage(self, index: int) -> bool:
        return index < len(self.plan(self.settings))

    def begin_stage(self, index: int) -> Snapshot:
        """Prepare the model, for example by pruning it. What is returned is logged."""
        return {}

    def trials(self, index: int) -> Iterator[Stage]:
        """Yield short trainings that help to choose the stage's settings. The trainer takes each
        one's steps before it asks for the next, and records only their cost. The strategy measures
        the outcome and undoes it.
        """
        return iter(())

    @abstractmethod
    def stage(self, index: int) -> Stage | Procedure:
        """Describe a stage from the saved state, changing nothing."""

    def before_step(self, step: int) -> None:
        """This runs before the forward pass."""

    def penalty(self) -> Tensor | None:
        """Return a term to add to the loss. The reported loss leaves it out."""
        return None

    def after_backward(self, step: int) -> None:
        """Mask the loss's gradients. It may also be called for a measurement, so keep no state."""

    def before_update(self, step: int) -> None:
        """Add to the gradients what clipping and loss scaling must not touch."""

    def after_step(self, step: int) -> None:
        """This runs after the update."""

    def after_epoch(self, n_done: int) -> None:
        """This runs before the epoch's snapshot is taken."""

    def epoch_metrics(self) -> Snapshot:
        """Return what the epoch's snapshot should hold besides the usual."""
        return {}

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        """`snapshot` is that of the stage's last epoch; empty if it had none."""

    def finish(self) -> None:
        """Leave the finished weights in `self.model`."""

    def current_model(self) -> nn.Module:
        """Return a plain model that holds the effective weights, for measuring."""
        return self.model

    def final_masks(self) -> dict[str, Tensor]:
        """Return a mask for each pruned weight, which is True where an entry is kept."""
        return self.context.source.masks

    def description_changes(self) -> dict[str, Any]:
        """Return what rebuilding the finished model takes, apart from its layers' widths."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in ("summary", *self.saved)}
        return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in values.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, value in state.items():
            if hasattr(getattr(self, name), "load_state_dict"):
                getattr(self, name).load_state_dict(value)
            else:
                setattr(self, name, value)


class WithOwnOptimizers(Strategy[S]):
    """The stages of such a strategy have their own optimizers, so `--optimizer` is the source's."""

    inherited = (*Strategy.inherited, *SOURCE_OPTIMIZER)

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
