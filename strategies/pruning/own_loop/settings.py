"""The keywords of `Pruner`, and the steps at which it prunes."""

from collections.abc import Mapping
from copy import copy
from typing import Annotated, Any, Self

from pydantic import NonNegativeFloat, model_validator

from strategies.pruning.options import (
    ALLOCATIONS,
    AllocationSettings,
    PhaseSettings,
    check_fixed_shares,
    check_own_peak,
    check_replay,
    sparsity_of,
)
from strategies.pruning.retraining import (
    SCHEDULES_WITHOUT_HISTORY,
)
from strategies.pruning.selection import cubic_sparsity, phase_sparsities
from utilities.errors import InputError
from utilities.names import suggestion
from utilities.settings.fields import Share, one_of, setting

RETRAINING = ("retrain_schedule", "retrain_schedule_init", "retrain_schedule_warmup")
OWN_KEYWORDS = {"GMP": ("pruning_interval",), "IMP": ("n_phases", *RETRAINING, "rate_history")}
# LLR and ALLR take only the highest rate from a history, and the optimizer knows that too.
NEEDING_NO_HISTORY = ("LLR", "ALLR", *SCHEDULES_WITHOUT_HISTORY)


def _as_for_imp(name: str) -> Any:
    """Declare a setting with the default, the bounds and the checks that IMP has for it."""
    return copy(PhaseSettings.model_fields[name])


class PrunerSettings(AllocationSettings):
    """A user's loop has no epochs that a pruner could see, so all lengths are in steps."""

    allocation: Annotated[str, one_of(ALLOCATIONS, "allocation")] = setting(
        "How the layers share what is kept.", "global"
    )
    n_steps: int = setting("The number of optimizer steps in all.", ge=1)
    n_steps_dense: int = setting("The part of n_steps that comes before any pruning.", 0, ge=0)
    strategy: Annotated[str, one_of(OWN_KEYWORDS, "strategy for a training loop")] = setting(
        "Gradual pruning (GMP), or pruning in phases that each restart the rate (IMP).", "GMP"
    )
    goal_sparsity: float = _as_for_imp("goal_sparsity")
    pattern: str = _as_for_imp("pattern")
    pruning_interval: int | None = setting(
        "Steps between pruning events. Unset: a twentieth of the steps, at least one.", None, ge=1
    )
    n_phases: int = _as_for_imp("n_phases")
    retrain_schedule: str = _as_for_imp("retrain_schedule")
    retrain_schedule_init: float | None = _as_for_imp("retrain_schedule_init")
    retrain_schedule_warmup: Share | None = _as_for_imp("retrain_schedule_warmup")
    rate_history: tuple[NonNegativeFloat, ...] = setting(
        "The rate of each step that the model was trained with before.", ()
    )

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """As on the command line, None means "not given", and an N:M pattern sets the goal."""
        cls.check_keywords(keywords)
        given = {name: value for name, value in keywords.items() if value is not None}
        settings = cls.create(given)
        if fixed := sparsity_of(settings.pattern):
            return settings.model_copy(update={"goal_sparsity": fixed})
        return settings

    @classmethod
    def check_keywords(cls, keywords: Mapping[str, Any]) -> None:
        for name in (name for name in keywords if name not in cls.model_fields):
            raise InputError(
                f"Pruner has no setting {name!r}.{suggestion(name, cls.model_fields)} "
                f"It takes: {', '.join(sorted(cls.model_fields))}."
            )

    @property
    def n_steps_sparse(self) -> int:
        return self.n_steps - self.n_steps_dense

    @property
    def pruning_steps(self) -> range:
        """List after how many steps each pruning event comes."""
        first, n_steps = self.n_steps_dense, self.n_steps_sparse
        if self.strategy == "IMP":
            return range(first, self.n_steps, n_steps // self.n_phases)[: self.n_phases]
        interval = self.pruning_interval or max(1, n_steps // 20)
        return range(first + interval, self.n_steps - interval + 1, interval)

    def phase_steps(self, phase: int) -> range:
        """List the steps of one of IMP's phases. The last takes what does not divide evenly."""
        bounds = [*self.pruning_steps, self.n_steps]
        return range(bounds[phase], bounds[phase + 1])

    def sparsity_at(self, event: int, start: float) -> float:
        """Return the sparsity after an event, counted from 0, if the model came with `start`."""
        goal, n_events = self.goal_sparsity, len(self.pruning_steps)
        if self.strategy == "IMP":
            return phase_sparsities(goal, n_events, start)[event]
        if event == n_events - 1:  # the goal itself, so that rounding cannot cost a weight
            return goal
        return start + cubic_sparsity(goal - start, (event + 1) / n_events)

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        other = "IMP" if self.strategy == "GMP" else "GMP"
        for name in OWN_KEYWORDS[other]:
            if name in self.model_fields_set:
                raise ValueError(
                    f"{self.strategy} does not use --{name}. Drop it, or choose {other}."
                )
        return self

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        n_steps, budget = self.n_steps_sparse, f"--n_steps {self.n_steps}"
        if n_steps < 1:
            raise ValueError(
                f"--n_steps_dense {self.n_steps_dense} leaves nothing of {budget} for pruning."
            )
        if self.n_steps_dense:
            budget += f" less --n_steps_dense {self.n_steps_dense}"
        if n_steps < self.n_phases:
            raise ValueError(f"{budget} must hold a step for each of --n_phases {self.n_phases}.")
        if not self.pruning_steps:
            raise ValueError(
                f"{budget} must hold two intervals of --pruning_interval "
                f"{self.pruning_interval or 1}: one before the first pruning, one after the last."
            )
        return self

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        pattern = self.pattern
        if pattern == "channel":
            raise ValueError(
                "--pattern channel replaces the parameters that your optimizer holds. Use "
                "prunelab.prune for it."
            )
        is_given = "goal_sparsity" in self.model_fields_set
        goal = self.goal_sparsity if is_given else sparsity_of(pattern) or 0
        check_fixed_shares(pattern, goal, self)
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        name, n_known = self.retrain_schedule, len(self.rate_history) + self.n_steps_dense
        check_own_peak(name, self)
        if self.rate_history and not any(self.rate_history):
            raise ValueError("--rate_history holds no rate above 0.")
        if not n_known and name not in NEEDING_NO_HISTORY:
            raise ValueError(
                f"--retrain_schedule {name} needs the rates of the training. Give them as "
                "--rate_history, train under the pruner with --n_steps_dense, or choose from: "
                f"{', '.join(NEEDING_NO_HISTORY)}."
            )
        if self.strategy == "IMP":
            check_replay(name, len(self.phase_steps(self.n_phases - 1)), n_known, "steps")
        return self
