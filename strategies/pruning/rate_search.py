"""Choosing a retraining's peak rate by short trials, scored on validation samples."""

import logging
import math
import time
from collections.abc import Generator
from dataclasses import replace
from statistics import fmean
from typing import Any

from strategies.base import Context, Stage
from strategies.pruning.options import PhaseSettings
from strategies.pruning.retraining import Retraining
from strategies.tasks.own_loss import NoLoss
from strategies.training.optimizers import build_optimizer
from utilities.data.splits import Samples, TrainingBatches
from utilities.modes import evaluating
from utilities.settings.presets import OPTIMIZER_DEFAULTS
from utilities.tensors import cloned

logger = logging.getLogger("prunelab")

SGD_RATE = 0.1
EXPONENTS = range(-7, 3)  # a rate is the optimizer's usual one, times √10 to such a power
FIRST_EXPONENT = -1
TRIAL_SHARE = 0.1  # of the phase's steps
LEAST_STEPS, MOST_STEPS = 20, 200
MOST_SCORED_SAMPLES = 1_000
CLIFF = 5  # a loss this many times that of the rate ten times lower means that training broke


def search_peak(
    settings: PhaseSettings, context: Context, phase: Stage, retraining: Retraining
) -> Generator[Stage, None, dict[str, Any]]:
    """Try neighbouring rates while the validation loss falls, and return the phase's record.

    Each stage that is yielded must be trained before the next is asked for. The model ends as it
    began.
    """
    began = time.perf_counter()
    model, start = context.model, cloned(context.model.state_dict())
    # A trial follows the phase's schedule over a few batches.
    assert isinstance(phase.batches, TrainingBatches)
    n_steps = steps_per_trial(phase.n_steps)
    batches = phase.batches.shortened(n_steps, "rate search")
    n_epochs = max(1, n_steps // batches.steps_per_epoch)
    trial = replace(phase, batches=batches, n_epochs=n_epochs)
    retraining = replace(retraining, n_epochs=n_epochs, steps_per_epoch=batches.steps_per_epoch)
    data = context.task.data
    # Training data shows less well that a rate is too high, but it is better than no search.
    split, samples = ("validation", data.val) if data.val else ("training", data.train)
    samples = samples.balanced_subset(MOST_SCORED_SAMPLES)
    optimization = settings.retraining_optimization
    usual = OPTIMIZER_DEFAULTS.get(optimization.optimizer, {}).get("rate", SGD_RATE)
    rates = {n: float(f"{usual * 10 ** (n / 2):.0e}") for n in EXPONENTS}
    losses: dict[int, float] = {}
    best = FIRST_EXPONENT
    while untried := [n for n in (best, best - 1, best + 1) if n in rates and n not in losses]:
        schedule = replace(retraining, init=rates[untried[0]]).schedule()
        yield replace(trial, optimizer=build_optimizer(model, optimization), schedule=schedule)
        loss = _loss_on(samples, context, phase)
        losses[untried[0]] = loss if math.isfinite(loss) else math.inf
        model.load_state_dict(start)
        best = min(sorted(losses), key=losses.__getitem__)  # after divergence, the lowest rate
    # A rate just below one that breaks the training may well break it on other batches.
    is_at_cliff = losses.get(best + 1, 0) > CLIFF * losses.get(best - 1, math.inf) > 0
    best -= is_at_cliff
    tried = [{"rate": rates[n], "val_loss": losses[n]} for n in sorted(losses)]
    logger.info(
        "%s retrains from a peak rate of %g, %s had the lowest %s loss after %d trial "
        "steps (%s). To set it: --retrain_schedule %s --retrain_schedule_init RATE.",
        phase.name.capitalize(),
        rates[best],
        "a step below the one that" if is_at_cliff else "which",
        split,
        trial.n_steps,
        ", ".join(f"{t['rate']:g}: {t['val_loss']:.3g}" for t in tried),
        retraining.name,
    )
    if best in (EXPONENTS[0], EXPONENTS[-1]):
        logger.warning("That rate is at an end of the search's range, so a better may lie beyond.")
    seconds = time.perf_counter() - began
    search = {"steps_per_trial": trial.n_steps, "trials": tried, "search_time": seconds}
    return {"peak_learning_rate": rates[best], "rate_search": search}


def steps_per_trial(n_steps: int) -> int:
    """Return the length of a trial for a phase of that many steps."""
    return min(MOST_STEPS, max(LEAST_STEPS, round(TRIAL_SHARE * n_steps)), n_steps)


def _loss_on(samples: Samples, context: Context, phase: Stage) -> float:
    """Inputs without targets are scored by the phase's own objective, which is distillation."""
    try:
        return context.evaluator.loss_on(context.model, samples)
    except NoLoss:
        batches = samples.evaluation_batches(context.evaluator.batch_size)
        with evaluating(context.model):
            return fmean(float(phase.objective(context.model, batch).loss) for batch in batches)
