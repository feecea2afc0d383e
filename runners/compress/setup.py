"""What a search works with: the source as a run and as a file, its judge, and the aim."""

import logging
import math
import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from models.export.runtime_names import PRUNELAB
from models.runtime.native import kernels
from runners.compress import wording
from runners.compress.aims import PLANNED_RISK, Aim
from runners.compress.bench import Bench, Exported
from runners.compress.candidates import Comparison
from runners.compress.finalists import risk_of_next
from runners.compress.judges import LEAST_LEAD, NEEDS_A_METRIC, ByOutputs
from runners.compress.making import Flags, Made, Maker
from runners.compress.own_metric import ByMetric, distance
from runners.compress.settings import (
    ACCURACY,
    AGREEMENT,
    FOR_PRUNING,
    FOR_RETRAINING,
    CompressSettings,
)
from runners.compress.unseen import TrainingInputs, deciding_and_final, deciding_data
from runners.resolve.jobs import Job
from runners.resolve.own_data import OwnData
from runners.resolve.sources import LiveSource
from runners.resolve.tasks import prepare_job
from strategies.tasks.base import Metric
from strategies.tasks.own import OwnTask
from utilities.calls import feed
from utilities.data.own_split import OwnSplit
from utilities.data.set_aside import n_batches, set_aside
from utilities.data.splits import Samples
from utilities.devices import device_name
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.modes import evaluating
from utilities.seeding import CPU
from utilities.terminal.output import silenced

logger = logging.getLogger("prunelab")

USUAL_DROP = 1.0  # in points
LIKE_A_SHARE = 0.1  # a smaller bound was probably meant as a share, not in points
SUSPECT_ACCURACY = 99.5  # on validation data; a model that has seen it usually knows it by heart
# The training samples that steer: as many as validate, within these numbers and this share.
LEAST_ASIDE, MOST_ASIDE, MOST_ASIDE_SHARE = 2000, 5000, 0.2
N_FOR_A_DISTANCE = 256  # which varies far less than a count of changed answers
# Drawing the page and unloading the libraries take about this share of the time that starting took.
LEAVING_SHARE, MOST_LEAVING_SECONDS = 0.35, 10.0
# The final pass of the winner, beside the source's. Simulated quantizers may be slower than floats.
CLOSING_PASSES = 2.5


class Setup:
    def __init__(
        self,
        settings: CompressSettings,
        given: Flags,
        live: tuple[nn.Module, OwnData] | None,
        began: float,
    ) -> None:
        """`began` is when the call started, on the monotonic clock."""
        self.settings, self.maker = settings, Maker(settings, given, live)
        job = self.maker.source_job()
        self.store, self.task = job.store, prepare_job(job)
        self.home = job.source.device if isinstance(job.source, LiveSource) else CPU
        self.dataset, self.batch_size = job.settings.data.dataset, job.settings.data.forward_size
        self.full_batch_size = job.settings.data.batch_size
        metric = self.task.metric if isinstance(self.task, OwnTask) else None
        if metric and not (settings.max_drop or settings.has_target):
            raise InputError("With a metric of your own, give max_drop in its units.")
        if metric and (settings.holdout or settings.measure):
            raise InputError("A metric chooses its own data and measure. Leave those settings out.")
        if not metric:
            deciding_and_final(self.task, settings.holdout)  # so that missing data shows at once
        self.maker.check_flags()
        if settings.running_in == PRUNELAB:
            kernels()  # so that a missing compiler shows at once

        logger.info("Measuring the source.")
        with silenced():
            self.maker.begin(job, self.task.steps_per_epoch)
            self.bench = Bench(settings, self.maker.source.result)
        leaving = min(MOST_LEAVING_SECONDS, LEAVING_SHARE * (time.monotonic() - began))
        self.closing_seconds = self.bench.closing_seconds + leaving
        self.model = self._on_device(self.maker.source)
        self.final: Samples | None = None
        self.holdout: float | None = None
        self.doubts: list[str] = []  # why a winner cannot be said to keep the bound
        known = TrainingInputs(self.task, self.model, self.batch_size)
        self.judge = self._by_metric(metric, known) if metric else self._by_outputs(job, known)
        self.measure = self.judge.measure
        self.aim = self._aim()
        self._prepare_steering()
        is_guessed = self.measure == AGREEMENT and not settings.measure
        if is_guessed and self._steering and self._steering.may_regress:
            self.doubts.append(
                "nothing shows that the outputs are class scores. If they are, say so with "
                "--measure agreement, and else give a metric"
            )
        logger.info("%s", wording.source_score(self.measure, self.judge.source.score, self.holdout))
        self.notes = [*self._too_few_samples(), *self._suspect_score()]
        if metric and self.task.data.test:
            self.notes.append("A metric brings its own data, so the test data is not scored.")
        for note in (*self.notes, *map(wording.no_claim, self.doubts if self.aim.max_drop else ())):
            logger.warning("%s", note)
        options = {key: str(given[key]) for key in (*FOR_PRUNING, *FOR_RETRAINING) if key in given}
        unnamed = {"time_budget", "output", "runtime", "goal"}
        unnamed |= set() if settings.measure else {"measure"}  # which earlier searches lack
        asked = settings.model_dump(mode="json", exclude=unnamed) | {"max_drop": self.aim.max_drop}
        machine = device_name(CPU), job.settings.machine.threads
        facts = [self.maker.source.result.run.name, settings.minimised, settings.running_in]
        self.name = hash_value([facts, asked, options, machine])[:16]

    def by_outputs(self, samples: Samples, measure: str | None) -> ByOutputs:
        return ByOutputs(self.task, self.model, self.bench.rival, samples, self.batch_size, measure)

    def compare(self, made: Made, file: Exported) -> Comparison:
        """A metric may need more of a model than a runtime has, so it gets the PyTorch module."""
        is_metric = isinstance(self.judge, ByMetric)
        return self.judge.compare(self._on_device(made) if is_metric else file.module)

    def forecast(self, made: Made, file: Exported) -> Comparison | None:
        """Return what `compare` is expected to give, judging by the samples that were set aside.
        Return None if they cannot tell.
        """
        source = self.judge.source
        if self._steering and source.n_samples:
            return self._steering.compare(file.module).scaled_to(source.n_samples)
        if self._factor is None:
            return None
        found = distance(self._source_outputs, self._outputs_aside(self._on_device(made)))
        return None if found is None else source.model_copy(update={"drop": self._factor * found})

    def _by_metric(self, metric: Metric, known: TrainingInputs) -> ByOutputs | ByMetric:
        judge = ByMetric(metric, self.model)
        if not math.isfinite(judge.source.score):
            raise InputError("The metric of the source is not finite.")
        if known.include(judge.recording.inputs):
            self.doubts.append("the metric reads training samples. Let it read others")
        if not judge.source.spread:
            self.doubts.append(wording.NO_MARGIN)
        return judge

    def _by_outputs(self, job: Job, known: TrainingInputs) -> ByOutputs | ByMetric:
        deciding = deciding_data(job, self.task, known, self.settings.holdout)
        self.final, self.holdout = deciding.final, deciding.holdout
        self.doubts += [deciding.doubt] if deciding.doubt else []
        started = time.monotonic()
        judge = self.by_outputs(deciding.samples, self.settings.measure)
        final_share = len(self.final) / len(deciding.samples) if self.final else 0
        self.closing_seconds += CLOSING_PASSES * final_share * (time.monotonic() - started)
        return judge

    def _prepare_steering(self) -> None:
        """A target needs no steering samples, since no claim depends on the validation data."""
        self.n_aside: int | None = None
        self._steering: ByOutputs | None = None
        self._factor: float | None = None
        train, n_deciding = self.task.data.train, self.judge.source.n_samples
        if self.aim.max_drop is None or n_deciding is None or len(train) < 2 / MOST_ASIDE_SHARE:
            return
        wanted = min(max(n_deciding, LEAST_ASIDE), MOST_ASIDE)
        wanted = N_FOR_A_DISTANCE if self.measure not in (ACCURACY, AGREEMENT) else wanted
        self.n_aside = min(wanted, int(MOST_ASIDE_SHARE * len(train)))
        self._aside, rest = set_aside(train, self.n_aside)
        if isinstance(aside := self._aside, OwnSplit) and not aside.is_repeatable:
            batches = [batch.content for batch in aside.evaluation_batches(self.batch_size)]
            self._aside = replace(aside, source=batches, is_batched=True)
        self.maker.steps_beside_aside = n_batches(rest, self.full_batch_size)
        if isinstance(self.judge, ByMetric):
            self._source_outputs = self._outputs_aside(self.model)
            self._factor = self.judge.drop_for_each_distance(self.aim.max_drop)
        else:
            self._steering = self.by_outputs(self._aside, self.measure)

    @torch.no_grad()
    def _outputs_aside(self, model: nn.Module) -> list[Any]:
        batches = self._aside.evaluation_batches(self.batch_size)
        with evaluating(model):
            return [feed(model, self.task.arguments(self.model, batch)) for batch in batches]

    def _on_device(self, made: Made) -> nn.Module:
        return made.result.model.to(self.task.device)

    def _aim(self) -> Aim:
        settings, n_bytes = self.settings, len(self.bench.source.content)
        if speedup := settings.target_speedup:
            return Aim(settings.minimised, n_bytes, max_cost=1 / speedup)
        if size := settings.target_size:
            return Aim(settings.minimised, n_bytes, max_cost=size / n_bytes)
        bound, least = settings.max_drop or USUAL_DROP, self.judge.source.limit(PLANNED_RISK)
        return Aim(settings.minimised, n_bytes, bound, least_limit=least)

    def _too_few_samples(self) -> list[str]:
        bound, n_samples = self.aim.max_drop, self.judge.source.n_samples
        least = self.judge.source.limit(risk_of_next([]))
        if not (bound and n_samples) or least <= bound / 2:
            return []
        is_like_a_share = self.measure != ByMetric.measure and bound < LIKE_A_SHARE
        unit = " The bound is in points, so 1% is 1." if is_like_a_share else ""
        return [
            f"The validation set is too small for --max_drop {bound:g}: on {n_samples:,} samples, "
            f"even a model with the source's very answers may lose {least:.2g}, so little can "
            f"pass. Raise the bound, or give {2 * n_samples * least / bound:,.0f} samples or more."
            + unit
        ]

    def _suspect_score(self) -> list[str]:
        """Beside a source that only guesses, any wreck would keep the bound."""
        if not isinstance(self.judge, ByOutputs):
            return []
        score, blind = self.judge.source.score, self.judge.blind_score
        if self.measure == AGREEMENT and score - blind <= (self.aim.max_drop or USUAL_DROP):
            raise InputError(f"Nearly all inputs have the same highest output, {NEEDS_A_METRIC}")
        if self.measure == ACCURACY and score - blind <= LEAST_LEAD:
            return [
                f"The source gets {score:.1f}% right, and one answer to everything would get "
                f"{blind:.1f}%, so the bound says little. Are the data and its preprocessing, such "
                "as --mean and --std, those of the training?"
            ]
        if (
            self.measure == ACCURACY
            and score >= SUSPECT_ACCURACY
            and isinstance(self.task, OwnTask)
        ):
            return [
                f"The source gets {score:.2f}% of the validation samples right. If it was trained "
                "on them, they do not show what is lost on new data."
            ]
        return []
