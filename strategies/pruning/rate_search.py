"""Choosing a retraining's peak rate by short trials, scored on validation images."""

import logging
import math
import time
from collections.abc import Generator
from dataclasses import replace
from statistics import fmean
from typing import Any

from strategies.base import Context, Stage
from strategies.pruning.phase_settings import PhaseSettings
from strategies.pruning.retraining import Retraining
from strategies.tasks.own_loss import NoLoss
from utilities.data.splits import Samples
from utilities.data.training_batches import OwnBatches, ShortEpochs, TrainingBatches
from utilities.metrics.layers import evaluating
from utilities.settings.presets import OPTIMIZER_DEFAULTS
from utilities.tensors import cloned
from utilities.training.optimizers import build_optimizer

logger = logging.getLogger("prunelab")

SGD_RATE = 0.1
RUNGS = range(-7, 3)  # rung 0 is the optimizer's usual rate, and two rungs are a factor of ten
FIRST_RUNG = -1
TRIAL_SHARE = 0.1  # of the phase's steps
LEAST_STEPS, MOST_STEPS = 20, 200
MOST_SCORED_IMAGES = 1_000
CLIFF = 5  # a loss this many times that of the rate ten times lower means that training broke


def search_peak(
    settings: PhaseSettings, context: Context, phase: Stage, retraining: Retraining
) -> Generator[Stage, None, dict[str, Any]]:
    """Climb the ladder of rates while the validation loss falls. Each stage that is yielded must
    be trained before the next is asked for. The model ends as it began.
    """
    began = time.perf_counter()
    model, start = context.model, cloned(context.model.state_dict())
    trial, retraining = _shortened(phase, retraining)
    data = context.task.data
    # Training data shows less well that a rate is too high, but it is better than no search.
    split, samples = ("validation", data.val) if data.val else ("training", data.train)
    samples = samples.balanced_subset(MOST_SCORED_IMAGES)
    usual = OPTIMIZER_DEFAULTS.get(settings.retraining_optimization.optimizer, {}).get(
        "rate", SGD_RATE
    )
    rates = {rung: float(f"{usual * 10 ** (rung / 2):.0e}") for rung in RUNGS}
    losses: dict[int, float] = {}
    best = FIRST_RUNG
    while untried := [r for r in (best, best - 1, best + 1) if r in rates and r not in losses]:
        rung = untried[0]
        schedule = replace(retraining, init=rates[rung]).schedule()
        yield replace(
            trial,
            optimizer=build_optimizer(model, settings.retraining_optimization),
            schedule=schedule,
        )
        loss = _loss_on(samples, context, phase)
        losses[rung] = loss if math.isfinite(loss) else math.inf
        model.load_state_dict(start)
        best = min(sorted(losses), key=losses.__getitem__)  # after divergence, the lowest rate
    # A rate just below one that breaks the training may well break it on other batches.
    is_at_cliff = losses.get(best + 1, 0) > CLIFF * losses.get(best - 1, math.inf) > 0
    best -= is_at_cliff
    tried = [{"rate": rates[rung], "val_loss": losses[rung]} for rung in sorted(losses)]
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
    if best in (RUNGS[0], RUNGS[-1]):
        logger.warning("That rate is at an end of the search's range, so a better may lie beyond.")
    seconds = time.perf_counter() - began
    search = {"steps_per_trial": trial.n_steps, "trials": tried, "search_time": seconds}
    return {"peak_learning_rate": rates[best], "rate_search": search}


def steps_per_trial(n_steps: int) -> int:
    """For a phase of that many steps."""
    return min(MOST_STEPS, max(LEAST_STEPS, round(TRIAL_SHARE * n_steps)), n_steps)


def _loss_on(samples: Samples, context: Context, phase: Stage) -> float:
    """Inputs without targets are scored by the phase's own objective, which is distillation."""
    try:
        return context.evaluator.loss_on(context.model, samples)
    except NoLoss:
        batches = samples.evaluation_batches(context.evaluator.batch_size)
        with evaluating(context.model):
            return fmean(float(phase.objective(context.model, batch).loss) for batch in batches)


def _shortened(phase: Stage, retraining: Retraining) -> tuple[Stage, Retraining]:
    """The phase in miniature: the same schedule over a few batches."""
    assert isinstance(phase.batches, TrainingBatches | OwnBatches | ShortEpochs)
    wanted = steps_per_trial(phase.n_steps)
    batches = phase.batches.shortened(wanted, "rate search")
    n_epochs = max(1, wanted // batches.steps_per_epoch)
    return (
        replace(phase, batches=batches, n_epochs=n_epochs),
        replace(retraining, n_epochs=n_epochs, steps_per_epoch=batches.steps_per_epoch),
    )
