"""What a strategy is: a sequence of stages, and a few hooks around each step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

from torch import Tensor, nn
from torch.optim import Optimizer

from strategies.planning import Planning
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.tasks.evaluation import Evaluator
from strategies.training.objectives import Objective, Teacher
from utilities.data.loading import Data
from utilities.data.training_batches import Batches
from utilities.schedules import RateHistory, Schedule
from utilities.snapshots import Snapshot


@dataclass(frozen=True)
class SourceFacts:
    """This is known about the trained model that a strategy starts from."""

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
    # Whether it goes on with, or repeats, a run of release 0.1, which narrowed fewer layers.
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
    # Then some parameters drop out on the way, and no epoch can be the best or be averaged.
    changes_shape: bool = False
    freezes_batch_norm: bool = False  # then its statistics are used, and not learnt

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


S = TypeVar("S", bound=RunSettings)


class Strategy(Planning[S], ABC):
    """The trainer calls, in this order:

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

    # The attributes that a checkpoint keeps, besides the stage's module and optimizer: plain
    # values, tensors, or objects that have a `state_dict`.
    saved: ClassVar[tuple[str, ...]] = ()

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
