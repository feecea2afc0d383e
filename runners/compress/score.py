"""Scoring a candidate: on which data, with which scorer, and whether the bound can be trusted.

Training samples that are set aside give a forecast, which steers the search. The validation data
tests the finalists, and the source must not have been trained on it. The test set meets only the
winner and plain int8.
"""

import logging
import math
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import nn

from runners.compress import display
from runners.compress.artifact import Artifact
from runners.compress.choose import PLANNED_RISK, Target, risk_of_next
from runners.compress.make import Maker
from runners.compress.metric_scorer import MetricScorer, sample_hashes
from runners.compress.output_scorer import LEAST_LEAD, NEEDS_A_METRIC, OutputScorer
from runners.compress.settings import (
    ACCURACY,
    AGREEMENT,
    COSINE,
    METRIC,
    USUAL_DROP,
    CompressSettings,
)
from runners.compress.trials import Comparison
from runners.resolve.jobs import Job
from runners.resolve.precedence import scan_if_folder
from runners.resolve.stored_sources import RunSource
from strategies.tasks.base import Metric, Task
from utilities.data.catalog import FOLDER
from utilities.data.splits import Samples, set_aside
from utilities.errors import InputError
from utilities.modes import evaluating

logger = logging.getLogger("prunelab")

USUAL_HOLDOUT = 0.5
MOST_SHARED = 0.02  # of the samples, which may have a copy in the training data by chance
MOST_READ_SAMPLES, MOST_READ_BYTES = 100_000, 2**28  # of each split, to find such copies
LIKE_A_SHARE = 0.1  # a smaller bound was probably meant as a share, not in points
SUSPECT_ACCURACY = 99.5  # on validation data; a model that has seen it usually knows it by heart
# As many training samples are set aside as validate, within these numbers and this share.
LEAST_ASIDE, MOST_ASIDE, MOST_ASIDE_SHARE = 2000, 5000, 0.2
N_FOR_A_DISTANCE = 256  # which varies far less than a count of changed answers
# Drawing the page and unloading the libraries take about this share of the time that starting took.
LEAVING_SHARE, MOST_LEAVING_SECONDS = 0.35, 10.0
# The final passes of the source, the winner and int8, in passes of the source.
CLOSING_PASSES = 3.0
NO_MARGIN = (
    "the metric's calls of the model cannot be replayed, so there is no margin. Let it call the "
    "model on the same inputs each time, and get tensors back"
)


def check_scoring(settings: CompressSettings, task: Task) -> None:
    """Refuse what could not be scored, before any time goes into the source."""
    if not task.metric:
        validation_and_test(task, settings.holdout)
    elif not (settings.max_drop or settings.has_target):
        raise InputError("With a metric of your own, give max_drop in its units.")
    elif settings.holdout or settings.measure:
        raise InputError("A metric chooses its own data and measure. Leave those settings out.")


def validation_and_test(task: Task, holdout: float | None) -> tuple[Samples, Samples | None]:
    """Return the samples that test the finalists, and any that only the winner meets."""
    data = task.data
    if holdout is None:
        if not data.val:
            raise InputError(
                "compress chooses on data that it does not train on. Pass validation data (from "
                "Python, as validation=). It needs no labels."
            )
        return data.val, data.test or None
    if not data.test:
        raise InputError(
            "--holdout divides the test data, and there is none. Leave it out, and pass the part "
            "to choose on as the validation data."
        )
    return set_aside(data.test, round(holdout * len(data.test)), "holdout")


class Scoring:
    def __init__(self, maker: Maker, began: float) -> None:
        """Score the source, and warn of what weakens the bound. `began` is the call's start."""
        self.maker, self.settings, self.task = maker, maker.settings, maker.task
        leaving = min(MOST_LEAVING_SECONDS, LEAVING_SHARE * (time.monotonic() - began))
        self.closing_seconds = maker.timer.closing_seconds + leaving  # after the last candidate
        self.model = maker.model
        self.batch_size = min(maker.job.settings.data.forward_size, maker.flags.batch_size)
        self.test: Samples | None = None
        self.holdout = self.settings.holdout  # the test set's share that serves for validation
        self.doubts: list[str] = []  # why a winner cannot be said to keep the bound
        self._trained_on = self._first_hashes(self.task.data.train)
        metric = self.task.metric
        self.scorer = self._metric_scorer(metric) if metric else self._validation_scorer()
        self.measure, self.source = self.scorer.measure, self.scorer.source
        self.target = self._target()
        self.n_aside = self._n_to_set_aside()
        # This predicts `validate` from the samples that were set aside, or else gives None.
        self.forecast = self._forecaster(self.n_aside) if self.n_aside else lambda _: None
        logger.info("%s", display.source_score(self.measure, self.source.score, self.holdout))
        self.notes = [*self._too_few_samples(), *self._suspect_score()]
        if metric and self.task.data.test:
            self.notes.append("A metric brings its own data, so the test data is not scored.")
        doubts = self.doubts if self.target.max_drop else []
        for note in (*self.notes, *map(display.no_claim, doubts)):
            logger.warning("%s", note)

    def validate(self, artifact: Artifact) -> Comparison:
        """Score the file in its runtime. A metric may need more, so it gets the PyTorch module."""
        is_metric = self.measure == METRIC
        return self.scorer.compare(
            self._in_pytorch(artifact) if is_metric else self._file(artifact)
        )

    @property
    def test_measure(self) -> str:
        """The test set may have labels although the validation data has none, or the reverse."""
        if self.measure == COSINE or self.settings.measure or not self.test:
            return self.measure
        return ACCURACY if self.test.has_targets else AGREEMENT

    def on_test_set(self, artifact: Artifact) -> tuple[Comparison, Comparison]:
        """Return the source's score and the artifact's."""
        scorer, is_source = self._test_scorer, artifact is self.maker.source
        return scorer.source, scorer.source if is_source else scorer.compare(self._file(artifact))

    @cached_property
    def _test_scorer(self) -> OutputScorer:
        assert self.test
        logger.info("Scoring the file on the test set.")
        return self._output_scorer(self.test, self.test_measure)

    def _file(self, artifact: Artifact) -> nn.Module:
        return self.maker.timer.running(artifact)

    def _in_pytorch(self, artifact: Artifact) -> nn.Module:
        return artifact.result.model.to(self.task.device)

    def _target(self) -> Target:
        settings, n_bytes = self.settings, self.maker.timer.source_bytes
        if speedup := settings.target_speedup:
            return Target(settings.minimised, n_bytes, max_cost=1 / speedup)
        if size := settings.target_size:
            return Target(settings.minimised, n_bytes, max_cost=size / n_bytes)
        least = self.source.limit(PLANNED_RISK)
        return Target(settings.minimised, n_bytes, settings.bound, least_limit=least)

    def _output_scorer(self, samples: Samples, measure: str | None) -> OutputScorer:
        baseline = self.maker.timer.baseline
        return OutputScorer(self.task, self.model, baseline, samples, self.batch_size, measure)

    def _metric_scorer(self, metric: Metric) -> MetricScorer:
        scorer = MetricScorer(metric, self.model)
        if not math.isfinite(scorer.source.score):
            raise InputError("The metric of the source is not finite.")
        if self._has_training_inputs(scorer.recording.inputs):
            self.doubts.append("the metric reads training samples. Let it read others")
        if not scorer.source.spread:
            self.doubts.append(NO_MARGIN)
        return scorer

    def _validation_scorer(self) -> OutputScorer:
        """Take the validation data, or half of the test set if the source may have seen that."""
        data, exposed = self.task.data, _splits_cut_from_training_images(self.maker.job, self.task)
        can_hold_out = data.val and len(data.test) > 1 and "test" not in exposed
        if self.holdout is None and can_hold_out and (exposed or self._was_trained_on(data.val)):
            self.holdout = USUAL_HOLDOUT
        samples, self.test = validation_and_test(self.task, self.holdout)
        if "test" in exposed:
            self.doubts.append(
                "the source may have been trained on all images of this folder. Put images that it "
                "has not seen into val/ or test/"
            )
        elif self._was_trained_on(samples):
            self.doubts.append(
                "the training data holds validation samples. Pass data that the model has not seen"
            )
        started = time.monotonic()
        scorer = self._output_scorer(samples, self.settings.measure)
        test_share = len(self.test) / len(samples) if self.test else 0
        self.closing_seconds += CLOSING_PASSES * test_share * (time.monotonic() - started)
        return scorer

    def _was_trained_on(self, samples: Samples) -> bool:
        """Look for the samples in the training data: by index, which augmentation does not hide,
        and by their inputs' hashes.
        """
        is_shared = self.task.n_trained_on(samples) > MOST_SHARED * len(samples)
        return is_shared or self._has_training_inputs(self._first_hashes(samples))

    def _has_training_inputs(self, hashes: list[int]) -> bool:
        known = set(self._trained_on)
        read_share = min(1, len(self._trained_on) / len(self.task.data.train))
        return sum(found in known for found in hashes) > MOST_SHARED * read_share * len(hashes)

    def _first_hashes(self, samples: Samples) -> list[int]:
        """Hash each sample's inputs, or those of the first ones if they are many."""
        hashes, n_bytes = list[int](), 0
        for arguments in self.task.batch_arguments(self.model, samples, self.batch_size):
            hashes += sample_hashes(arguments)
            n_bytes += sum(tensor.nbytes for tensor in arguments.tensors)
            if len(hashes) > MOST_READ_SAMPLES or n_bytes > MOST_READ_BYTES:
                break
        return hashes

    def _n_to_set_aside(self) -> int | None:
        """Count the training samples for the forecast, which only a bound on the drop needs."""
        n_train, n_validating = len(self.task.data.train), self.source.n_samples
        if self.target.max_drop is None or n_validating is None or n_train < 2 / MOST_ASIDE_SHARE:
            return None
        wanted = min(max(n_validating, LEAST_ASIDE), MOST_ASIDE)
        wanted = wanted if self.measure in (ACCURACY, AGREEMENT) else N_FOR_A_DISTANCE
        return min(wanted, int(MOST_ASIDE_SHARE * n_train))

    def _forecaster(self, n_aside: int) -> Callable[[Artifact], Comparison | None]:
        aside = self.maker.set_aside(n_aside).repeatable(self.batch_size)  # equal for all models
        if isinstance(self.scorer, MetricScorer):
            return self._forecaster_by_distance(aside, self.scorer)
        scorer, n_samples = self._output_scorer(aside, self.measure), self.source.n_samples
        assert n_samples
        if self.measure == AGREEMENT and not self.settings.measure and scorer.may_regress:
            self.doubts.append(
                "nothing shows that the outputs are class scores. If they are, say so with "
                "--measure agreement, and else give a metric"
            )
        return lambda artifact: scorer.compare(self._file(artifact)).scaled_to(n_samples)

    def _forecaster_by_distance(
        self, aside: Samples, scorer: MetricScorer
    ) -> Callable[[Artifact], Comparison | None]:
        """Forecast from the distance between outputs, since a metric reads only its own data."""

        def outputs(model: nn.Module) -> list[Any]:
            batches = self.task.batch_arguments(self.model, aside, self.batch_size)
            with evaluating(model):
                return [arguments(model) for arguments in batches]

        def forecast(artifact: Artifact) -> Comparison | None:
            apart = scorer.distance(original, outputs(self._in_pytorch(artifact)))
            return None if apart is None else self.source.model_copy(update={"drop": unit * apart})

        assert self.target.max_drop
        original, unit = outputs(self.model), scorer.drop_per_distance(self.target.max_drop)
        return forecast

    def _too_few_samples(self) -> list[str]:
        bound, n_samples = self.target.max_drop, self.source.n_samples
        least = self.source.limit(risk_of_next([]))
        if not (bound and n_samples) or least <= bound / 2:
            return []
        is_like_a_share = self.measure != METRIC and bound < LIKE_A_SHARE
        unit = " The bound is in points, so 1% is 1." if is_like_a_share else ""
        return [
            f"The validation set is too small for --max_drop {bound:g}: on {n_samples:,} samples, "
            f"even a model with the source's very answers may lose {least:.2g}, so little can "
            f"pass. Raise the bound, or give {2 * n_samples * least / bound:,.0f} samples or more."
            + unit
        ]

    def _suspect_score(self) -> list[str]:
        """Warn of a source that only guesses, beside which even a ruined model keeps the bound, and
        of one that seems to know the data by heart.
        """
        if not isinstance(self.scorer, OutputScorer):
            return []
        score, constant = self.source.score, self.scorer.constant_score
        if self.measure == AGREEMENT and score - constant <= (self.target.max_drop or USUAL_DROP):
            raise InputError(
                f"Nearly all of the {self.source.n_samples} validation inputs have the same "
                f"highest output, {NEEDS_A_METRIC}"
            )
        if self.measure == ACCURACY and score - constant <= LEAST_LEAD:
            return [
                f"The source gets {score:.1f}% right, and one answer to everything would get "
                f"{constant:.1f}%, so the bound says little. Are the data and its preprocessing, "
                "such as --mean and --std, those of the training?"
            ]
        if (
            self.measure == ACCURACY
            and score >= SUSPECT_ACCURACY
            and not self.task.is_classification
        ):
            return [
                f"The source gets {score:.2f}% of the validation samples right. If it was trained "
                "on them, they do not show what is lost on new data."
            ]
        return []


def _splits_cut_from_training_images(job: Job, task: Task) -> set[str]:
    """Name the splits that the source may have learnt. prunelab cuts missing splits from the
    training images, all of which a model from elsewhere may have seen. A hub's model has not learnt
    a folder of the user's own.
    """
    source, data = job.source, job.settings.data
    if not (source and task.has_pixels and source.may_have_seen_validation(task)):
        return set()
    if data.dataset != FOLDER:
        return {"val"}
    identity = source.run.unseeded_identity() if isinstance(source, RunSource) else {}
    while (
        identity.get("data") == task.data.fingerprint and "pretrained" not in identity["settings"]
    ):
        identity = identity["source"]
    if job.settings.pretrained or identity.get("data") == task.data.fingerprint:
        return set()
    folder = scan_if_folder(data.model_dump())
    return set(folder.made) if folder and "val" in folder.made else set()
