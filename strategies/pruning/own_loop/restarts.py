"""The rates of IMP's phases, set in an optimizer that belongs to someone else's loop."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from strategies.pruning.own_loop.settings import PrunerSettings
from strategies.pruning.retraining import TUNED_SCHEDULES, Retraining
from utilities.errors import InputError
from utilities.schedules import RateHistory

logger = logging.getLogger("prunelab")


# Without a history, the training counts as this many times the retraining, as in the presets.
ASSUMED_TRAINING = 10


class Restarts:
    """This records the rates of the dense steps, and sets those of the phases.

    A rate here is that of the fastest parameter group. The other groups keep the ratio that their
    initial rates have to it.
    """

    def __init__(self, optimizers: Sequence[Optimizer], settings: PrunerSettings) -> None:
        self.optimizers, self.settings = optimizers, settings
        self.given_rates = list(settings.rate_history)
        self.dense_rates: list[float] = []
        self.initial_rates: list[float] = []
        self._note_new_groups()
        self._phase: dict[str, Any] | None = None  # the arguments of the last `restart`
        self._last_set: list[float] = []
        self._has_reported_scheduler = False

    @property
    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _present_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups]

    def _note_new_groups(self) -> None:
        for group in self._groups[len(self.initial_rates) :]:
            if group.get("lr") is None:
                raise InputError("IMP sets the rate, and this optimizer has no lr. Use GMP.")
            # A scheduler may have changed `lr` already. It leaves the rate that it was given in
            # `initial_lr`, or if it is cyclic, its peak in `max_lr`.
            self.initial_rates.append(
                float(group.get("max_lr", group.get("initial_lr", group["lr"])))
            )

    def check_rates(self) -> None:
        if not max(self.initial_rates) > 0:
            raise InputError(
                "IMP restarts from the optimizer's initial rate, which is 0. Give the optimizer "
                "the highest rate of the training."
            )

    def before_step(self, n_done: int) -> None:
        """Set the rates just before an update, so that no scheduler has the last word."""
        if self._phase is None:
            self._record(n_done + 1)
            return
        is_changed = self._last_set and self._last_set != self._present_rates()
        if is_changed and not self._has_reported_scheduler:
            self._has_reported_scheduler = True
            logger.log(
                # A scheduler is expected if there were dense steps for it to steer.
                logging.INFO if self.settings.n_steps_dense else logging.WARNING,
                "Something else sets the rate too, probably a scheduler. From the first pruning "
                "on, %s overrides it. To keep your own rates, use strategy GMP.",
                self.settings.retrain_schedule,
            )
        self.set_rates(n_done)

    def _record(self, n_steps: int) -> None:
        """Fill the history up to this many dense steps, those that loss scaling skipped too."""
        self.dense_rates += [max(self._present_rates())] * (n_steps - len(self.dense_rates))

    def restart(self, phase: int, relative_norm_drop: float, pruned_fraction: float) -> float:
        """Begin a phase, and return its peak rate."""
        self._record(self.settings.n_steps_dense)
        settings, self._steps = self.settings, self.settings.phase_steps(phase)
        self._phase = {
            "phase": phase,
            "relative_norm_drop": relative_norm_drop,
            "pruned_fraction": pruned_fraction,
        }
        is_tuned = settings.retrain_schedule in TUNED_SCHEDULES
        retraining = Retraining(
            settings.retrain_schedule,
            n_epochs=len(self._steps),
            steps_per_epoch=1,
            history=self._history(),
            init=(settings.retrain_schedule_init or max(self.initial_rates)) if is_tuned else None,
            warmup=settings.retrain_schedule_warmup,
            relative_norm_drop=relative_norm_drop,
            pruned_fraction=pruned_fraction,
        )
        self._schedule = retraining.schedule()
        return retraining.peak

    def _history(self) -> RateHistory:
        """Count each step as an epoch, and what comes before the highest rate as the warm-up."""
        if rates := self.given_rates + self.dense_rates:
            return RateHistory(tuple(rates), len(rates), rates.index(max(rates)))
        return RateHistory((max(self.initial_rates),), ASSUMED_TRAINING * self.settings.n_steps)

    def set_rates(self, n_done: int) -> None:
        """Set the rates of the next step. Past the last phase, its last rate stays."""
        if self._phase is not None:
            self._set(self._schedule(min(n_done, self._steps[-1]) - self._steps.start))

    def _set(self, rate: float) -> None:
        self._note_new_groups()
        highest = max(self.initial_rates)
        for group, initial in zip(self._groups, self.initial_rates, strict=True):
            if isinstance(group["lr"], Tensor):  # a compiled step holds on to that very tensor
                group["lr"].fill_(rate * (initial / highest))
            else:
                group["lr"] = rate * (initial / highest)
        self._last_set = self._present_rates()

    def finish(self) -> None:
        """Give the initial rates back, since the last phase ends near 0."""
        if self._phase is not None:
            self._set(max(self.initial_rates))

    def state_dict(self) -> dict[str, Any]:
        return {
            "given_rates": torch.tensor(self.given_rates, dtype=torch.float64),
            "dense_rates": torch.tensor(self.dense_rates, dtype=torch.float64),
            "initial_rates": list(self.initial_rates),
            "phase": self._phase,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (n_saved := len(state["initial_rates"])) > len(self._groups):
            raise InputError(
                f"The saved pruner had {n_saved} parameter groups, and this optimizer has "
                f"{len(self._groups)}. Build the optimizer as it was."
            )
        self.given_rates = state["given_rates"].tolist()
        self.dense_rates = state["dense_rates"].tolist()
        self.initial_rates = list(state["initial_rates"])
        self._phase, self._last_set = None, []
        if state["phase"] is not None:
            self.restart(**state["phase"])
