"""The files that the code of the paper's authors writes beside a trained model."""

import json
import logging
import math
from pathlib import Path

from utilities.errors import InputError
from utilities.schedules import RateHistory
from utilities.settings.common import ScheduleSettings

logger = logging.getLogger("prunelab")

AUTHORS_HISTORY = "iteration-lr-dict.json"
AUTHORS_MODEL = "trained_model.pt"
AUTHORS_INITIAL_MODEL = "initial_model.pt"


def read_history(path: Path, settings: ScheduleSettings, steps_per_epoch: int) -> RateHistory:
    """The authors' record of the rates, which says nothing of epochs or warm-up."""
    try:
        by_step = json.loads(path.read_bytes())
        rates = tuple(float(by_step[str(step + 1)]) for step in range(len(by_step)))
        if not (all(0 <= rate < math.inf for rate in rates) and max(rates) > 0):
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            f'{path} should hold the rate of each step: {{"1": RATE, "2": RATE, ...}}. Restore '
            "it, or remove it and give --learning_rate and --n_epochs."
        ) from None
    n_epochs = settings.n_epochs or len(rates) // steps_per_epoch
    if not n_epochs or len(rates) % (settings.n_epochs or steps_per_epoch):
        raise InputError(
            f"The {len(rates):,} steps in {path} do not make whole epochs. Give the --n_epochs "
            "that the model was trained for."
        )
    n_epochs_warmup = settings.n_epochs_warmup
    if rates[0] == 0 and not n_epochs_warmup:
        n_epochs_warmup, rest = divmod(rates.index(max(rates)), len(rates) // n_epochs)
        if rest:
            raise InputError(f"{path} begins with a warm-up. Give its length as --n_epochs_warmup.")
    if n_epochs_warmup >= n_epochs:
        raise InputError(f"--n_epochs_warmup leaves nothing of the {n_epochs} epochs in {path}.")
    if settings.learning_rate is not None:
        logger.info("The rate history comes from %s, not from --learning_rate.", path)
    return RateHistory(rates, n_epochs, n_epochs_warmup)
