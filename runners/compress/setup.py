"""What a search works with: the source as a run and as a file, its judge, and the aim."""

import logging
import math
import time

from torch import nn

from models.export.runtime_names import PRUNELAB
from models.runtime.native import kernels
from runners.api.dispatch import prepare_job
from runners.compress.aims import MOST_PLANNED, RISK, Aim
from runners.compress.bench import Bench, Exported
from runners.compress.candidates import Comparison
from runners.compress.judges import (
    ACCURACY,
    AGREEMENT,
    NEEDS_A_METRIC,
    ByAnswers,
    deciding_and_final,
    measure_on,
)
from runners.compress.making import Flags, Made, Maker
from runners.compress.own_metric import ByMetric
from runners.compress.settings import FOR_PRUNING, FOR_RETRAINING, CompressSettings
from runners.resolve.own_data import OwnData
from runners.resolve.sources import LiveSource
from strategies.tasks.own import OwnTask
from utilities.data.splits import Samples, Split
from utilities.devices import device_name
from utilities.errors import InputError
from utilities.files import hash_value
from utilities.seeding import CPU
from utilities.terminal.output import silenced

logger = logging.getLogger("prunelab")

USUAL_DROP = 1.0  # in points
LIKE_A_SHARE = 0.1  # a smaller bound was probably meant as a share, not in points
SUSPECT_ACCURACY = 99.5  # on validation data; a model that has seen it usually knows it by heart
LEAST_LEAD = 10.0  # in points, of a sound source over one that gives one answer to everything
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
        metric = self.task.metric if isinstance(self.task, OwnTask) else None
        if metric and not (settings.max_drop or settings.has_target):
            raise InputError("With a metric of your own, give max_drop in its units.")
        if metric and settings.holdout:
            raise InputError("A metric chooses its own data. Leave holdout out.")
        deciding: Samples | None = None
        self.final: Samples | None = None
        if not metric:
            deciding, self.final = deciding_and_final(self.task, settings.holdout)
        self.maker.check_flags()
        if settings.running_in == PRUNELAB:
            kernels()  # so that a missing compiler shows at once

        logger.info("Measuring the source.")
        with silenced():
            self.maker.begin(job, self.task.steps_per_epoch)
            self.bench = Bench(settings, self.maker.source.result)
        started = time.monotonic()
        self.judge: ByAnswers | ByMetric = (
            ByMetric(metric, self._on_device(self.maker.source))
            if metric
            else self.by_answers(deciding)
        )
        self.measure = self.judge.measure
        self.final_measure = measure_on(self.final) if self.final else self.measure
        if isinstance(self.judge, ByMetric) and not math.isfinite(self.judge.source.score):
            raise InputError("The metric of the source is not finite.")
        final_share = len(self.final) / len(deciding) if self.final and deciding else 0
        passes = CLOSING_PASSES * final_share * (time.monotonic() - started)
        leaving = min(MOST_LEAVING_SECONDS, LEAVING_SHARE * (started - began))
        self.closing_seconds = passes + self.bench.closing_seconds + leaving
        self.aim = self._aim()
        if self.measure == AGREEMENT:
            logger.info("There are no labels, so its highest output is taken for the right class.")
        else:
            logger.info("Its validation %s is %.4g.", self.measure, self.judge.source.score)
        self.notes = [*self._too_few_samples(), *self._no_better_than_guessing()]
        if metric and self.task.data.test:
            self.notes.append("A metric brings its own data, so the test data is not scored.")
        assert job.existing_source
        if job.existing_source.may_have_seen_validation(self.task) and not settings.holdout:
            self.notes += self._seen_validation()
        for note in self.notes:
            logger.warning("%s", note)
        options = {key: str(given[key]) for key in (*FOR_PRUNING, *FOR_RETRAINING) if key in given}
        asked = settings.model_dump(
            mode="json", exclude={"time_budget", "output", "runtime", "goal"}
        )
        machine = device_name(CPU), job.settings.machine.threads
        facts = [self.maker.source.result.run.name, settings.minimised, settings.running_in]
        self.name = hash_value([facts, asked | {"max_drop": self.aim.max_drop}, options, machine])[
            :16
        ]

    def by_answers(self, samples: Samples | None) -> ByAnswers:
        assert samples is not None
        model = self._on_device(self.maker.source)
        return ByAnswers(self.task, model, self.bench.rival, samples, self.batch_size)

    def compare(self, made: Made, file: Exported) -> Comparison:
        """A metric may need more of a model than a runtime has, so it gets the PyTorch module."""
        is_metric = isinstance(self.judge, ByMetric)
        return self.judge.compare(self._on_device(made) if is_metric else file.module)

    def _on_device(self, made: Made) -> nn.Module:
        return made.result.model.to(self.task.device)

    def _aim(self) -> Aim:
        settings, n_bytes = self.settings, len(self.bench.source.content)
        if speedup := settings.target_speedup:
            return Aim(settings.minimised, n_bytes, max_cost=1 / speedup)
        if size := settings.target_size:
            return Aim(settings.minimised, n_bytes, max_cost=size / n_bytes)
        bound = settings.max_drop or USUAL_DROP
        # With few samples, fewer are planned, so that the first candidates can still pass.
        affordable = (n for n in range(1, MOST_PLANNED + 1) if self._least_limit(n) <= bound / 2)
        return Aim(settings.minimised, n_bytes, bound, n_planned=max(affordable, default=1))

    def _least_limit(self, n_candidates: int) -> float:
        """That of a candidate that changes no answer."""
        return self.judge.source.limit(RISK / n_candidates)

    def _no_better_than_guessing(self) -> list[str]:
        """Then any wreck would keep the bound."""
        if not isinstance(self.judge, ByAnswers):
            return []
        lead = self.judge.source.score - self.judge.blind_score
        if self.measure == AGREEMENT and lead <= (self.aim.max_drop or USUAL_DROP):
            raise InputError(f"Nearly all inputs have the same highest output, {NEEDS_A_METRIC}")
        if self.measure == AGREEMENT or lead > LEAST_LEAD:
            return []
        return [
            f"The source gets {self.judge.source.score:.1f}% right, and one answer to everything "
            f"would get {self.judge.blind_score:.1f}%, so the bound says little. Are the data and "
            "its preprocessing, such as --mean and --std, those of the training?"
        ]

    def _too_few_samples(self) -> list[str]:
        if self.aim.n_planned == MOST_PLANNED:
            return []
        assert isinstance(self.judge, ByAnswers) and self.aim.max_drop
        n_samples, bound, least = (
            self.judge.n_samples,
            self.aim.max_drop,
            self._least_limit(MOST_PLANNED),
        )
        unit = " The bound is in points, so 1% is 1." if bound < LIKE_A_SHARE else ""
        return [
            f"The validation set is too small for --max_drop {bound:g}: on {n_samples:,} samples, "
            f"even a model with the source's very answers may lose {least:.2g} points, so little "
            f"can pass. Raise the bound, or give {2 * n_samples * least / bound:,.0f} "
            f"samples or more.{unit}"
        ]

    @property
    def holdout_advice(self) -> str:
        if isinstance(self.task.data.test, Split):
            return "--holdout 0.5 chooses on half of the test set instead."
        return "Validate on samples that it has not seen."

    def _seen_validation(self) -> list[str]:
        score = self.judge.source.score
        if self.measure != ACCURACY:
            return []
        if score < SUSPECT_ACCURACY:
            if isinstance(self.task.data.test, Split):
                logger.info(
                    "If the source was trained on the validation images, %s", self.holdout_advice
                )
            return []
        return [
            f"The source gets {score:.2f}% of the validation samples right. If it was trained on "
            f"them, they do not show what is lost on new data. {self.holdout_advice}"
        ]
