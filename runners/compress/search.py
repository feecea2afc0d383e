"""The search: propose a candidate, make it, score it, keep the best file, and stop in time."""

import logging
import math
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from models.export.files import write_exported
from runners.api.calls import Live
from runners.api.result import Result, confirm_zeros
from runners.compress import display
from runners.compress.artifact import SOURCE, Artifact, MadeRun
from runners.compress.choose import finalists, risk_of_next
from runners.compress.make import Maker
from runners.compress.propose import AIMS, AIMS_OF_A_COSINE, Proposer
from runners.compress.report import final_report, with_instructions
from runners.compress.score import Scoring, check_scoring
from runners.compress.settings import (
    ACCURACY,
    COSINE,
    FOR_PRUNING,
    FOR_RETRAINING,
    METRIC,
    CompressSettings,
)
from runners.compress.trials import (
    POINTS,
    SEARCHES,
    Candidate,
    History,
    Measurement,
    TrainingSpeed,
    Trial,
)
from runners.deploy.exporting import refuse_a_runs_file
from runners.resolve.own_data import naming_users_line
from runners.resolve.sources import LiveSource
from utilities.devices import device_name
from utilities.errors import InputError, RunError, Stopped, memory_advice
from utilities.files import hash_value, sha256
from utilities.heap import resident_bytes, trimming_above
from utilities.seeding import CPU
from utilities.signals import OutOfTime, time_limit
from utilities.store import Busy, Run
from utilities.terminal.output import duration, silenced

logger = logging.getLogger("prunelab")

WORKING_BYTES, WORKING_COPIES = 7e8, 5  # A search usually needs that, with copies of the model.
MOST_TIMED_TOGETHER, CLOSE = 3, 1.4  # Two timings of one file can differ by that factor.


@dataclass(frozen=True, eq=False, repr=False)
class Compressed(Result):
    """The winner of a search. `metrics["compression"]` has the report and all candidates."""

    def __repr__(self) -> str:
        return display.as_text(self.metrics["compression"])

    def _repr_html_(self) -> str:
        return display.as_html(self.metrics["compression"])


def compressed(
    settings: CompressSettings,
    flags: dict[str, Any],
    live: Live | None,
    began: float,
    force: bool,
) -> Result:
    """Search for the command or the function. `began` is its start on the monotonic clock."""
    if file := settings.file:
        refuse_a_runs_file(file)
    resident, maker = resident_bytes(), Maker(settings, flags, live)
    home = maker.job.source.device if isinstance(maker.job.source, LiveSource) else CPU
    check_scoring(settings, maker.task)
    maker.make_source()
    with trimming_above(resident + WORKING_BYTES + WORKING_COPIES * maker.timer.source_bytes):
        scoring = Scoring(maker, began)
        with naming_users_line(maker.job.settings.data.dataset):
            winner, report = Search(maker, scoring, began, force).run()
    winner.release()  # Loaded anew, its result compares with the model that was passed in.
    won = winner.result
    metrics = _with_scores(won.metrics, report) | {"compression": report}
    model = won.model.to(home).eval()  # the user's metric may have changed its mode
    confirm_zeros(model, won.masks, won.metrics["final"])
    return Compressed(model, won.masks, metrics, won.run, won._inputs, won._stock, won._task)


def _with_scores(metrics: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    """Add the scores under the keys of any other result, since a candidate's run has none."""
    chosen, final = report["validation"], dict(metrics["final"])
    if chosen["measure"] == METRIC:
        final["metric"] = chosen["winner"]
    elif chosen["measure"] == ACCURACY:
        final["val"] = {"accuracy": chosen["winner"] / POINTS}
    if (report["scored_on"], report["measure"]) == ("test", ACCURACY):
        final["test"] = {"accuracy": report["after"]["score"] / POINTS}
    return metrics | {"final": final}


class Search:
    def __init__(self, maker: Maker, scoring: Scoring, began: float, force: bool) -> None:
        """`began` is when the call started, on the monotonic clock."""
        self.maker, self.scoring, self.began, self.force = maker, scoring, began, force
        self.settings, self.target, self.store = maker.settings, scoring.target, maker.job.store
        self.path = self.store.path / SEARCHES / self._file_name() if self.store.is_stored else None
        self.history = History()
        self._artifacts: dict[Candidate, Artifact] = {}
        self._state_of_output = "is as it was"

    def run(self) -> tuple[Artifact, dict[str, Any]]:
        """Return the winner and the report."""
        with self.store.locked(Run(self.path)) if self.path else nullcontext():
            self._resume()
            try:
                self._write_best()
                if not self._has_ended():
                    self._try_candidates()
                    self._test_finalists(is_at_end=True)
                    self._time_the_fastest_together()
                return self._conclude()
            except (Stopped, KeyboardInterrupt):
                if file := self.settings.file:
                    logger.info("%s %s.", file, self._state_of_output)
                raise
            finally:
                self._save()

    def _try_candidates(self) -> None:
        history, bound = self.history, self.target.max_drop
        history.report = None
        if bound and self.scoring.source.limit(risk_of_next([])) > bound:
            return  # the margin alone exceeds the bound
        while self._seconds_left() > 0:
            started = time.monotonic()
            try:
                with time_limit(self._seconds_left()):
                    if (candidate := history.pending or self._propose()) is None:
                        times = max(self._seconds_left(), 0), self.settings.time_budget
                        logger.info("%s", display.early_end(self.target, *times))
                        return
                    self._begin(candidate)
                    started = time.monotonic()
                    outcome = self._outcome_of(candidate)
            except OutOfTime:
                logger.info("The time is up. A larger --time_budget allows more candidates.")
                return
            finally:
                history.pending_seconds += time.monotonic() - started
            history.trials.append(
                Trial(candidate=candidate, seconds=history.pending_seconds, **outcome)
            )
            history.pending = None
            logger.info("  %s", display.verdict(self.target, history.blinded_trials()))
            self._test_finalists(is_at_end=False)
            self._write_best()

    def _propose(self) -> Candidate | None:
        proposer = Proposer(
            target=self.target,
            format=self.settings.format,
            allowed=self.settings.methods,
            budget=self.settings.time_budget,
            steps_per_epoch=self.maker.flags.steps_per_epoch,
            training_speed=self._training_speed,
            trials=self.history.blinded_trials(),
            aims=AIMS_OF_A_COSINE if self.scoring.measure == COSINE else AIMS,
            has_static_ranges=self.maker.flags.has_static_ranges,
        )
        candidate = proposer.next(self._seconds_left)
        return candidate and candidate.model_copy(update={"set_aside": self.scoring.n_aside})

    def _training_speed(self) -> TrainingSpeed | None:
        if self.history.training_speed is None:
            try:
                with silenced():
                    self.history.training_speed = self.maker.training_speed()
            except Exception as error:
                logger.warning("Nothing is retrained. %s", _failure_text(error))
                self.history.training_speed = False
        return self.history.training_speed or None

    def _begin(self, candidate: Candidate) -> None:
        if self.history.pending is None:
            self.history.pending, self.history.pending_seconds = candidate, 0.0
        self._save()
        number, left = len(self.history.trials) + 1, duration(self._seconds_left())
        plan = display.plan(candidate, self.target.goal)
        logger.info("Candidate %d, with %s left: %s.", number, left, plan)

    def _outcome_of(self, candidate: Candidate) -> dict[str, Any]:
        """Return the fields of its trial. A method that fails leaves the others to be tried."""
        try:
            with silenced():
                return {"measured": self._measure(candidate)}
        except Exception as error:  # the user's own code and the runtimes can raise anything
            return {"failure": _failure_text(error)}

    def _measure(self, candidate: Candidate) -> Measurement:
        made = {trial.candidate: trial for trial in self.history.trials if trial.measured}
        base, start = (
            self._artifact(made[earlier]) if earlier else None
            for earlier in (candidate.method.base, candidate.start or candidate.method.base)
        )
        artifact, timer = self.maker.make(candidate, start, base), self.maker.timer
        n_bytes = len(artifact.content)
        comparison, forecast = self.scoring.validate(artifact), self.scoring.forecast(artifact)
        if not all(math.isfinite(found.drop) for found in (comparison, forecast) if found):
            raise RunError("Its score is not finite.")
        speedup = timer.is_timing and timer.timings([artifact]).speedup(artifact, SOURCE).median
        self._artifacts[candidate] = artifact
        return Measurement(
            **self.maker.facts(candidate, artifact),
            comparison=comparison,
            forecast=forecast,
            n_bytes=n_bytes,
            speedup=speedup or None,
        )

    def _artifact(self, trial: Trial) -> Artifact:
        """After a resume, the runs of a candidate that was measured are in the store."""
        assert trial.measured
        if trial.candidate not in self._artifacts:
            steps = [MadeRun(flags, self.store.run(name)) for name, flags in trial.measured.runs]
            self._artifacts[trial.candidate] = self.maker.artifact(steps, trial.candidate.method)
        return self._artifacts[trial.candidate]

    def _test_finalists(self, is_at_end: bool) -> None:
        """Each candidate was scored while its model was at hand. Only here is that score read."""
        trials, outcomes = self.history.trials, self.history.outcomes
        for number in finalists(self.target, self.history.blinded_trials(), is_at_end):
            measured, risk = trials[number].measured, risk_of_next(outcomes)
            assert measured
            outcomes.append(self.target.is_met(measured, risk))
            test = {"risk": risk, "has_passed": outcomes[-1]}
            trials[number] = trials[number].model_copy(update=test)
            logger.info("%s", display.finalists_outcome(number + 1, trials[number]))

    def _time_the_fastest_together(self) -> None:
        """Their own timings lie minutes apart, in which a shared machine's speed can change by
        more than they differ. Each has passed, so the bound holds whichever wins.
        """
        trials = self.history.trials
        speedups = {
            n: t.measured.speedup for n, t in enumerate(trials) if t.has_passed and t.measured
        }
        timed = sorted(((speedup, n) for n, speedup in speedups.items() if speedup), reverse=True)
        close = [n for speedup, n in timed[:MOST_TIMED_TOGETHER] if speedup * CLOSE > timed[0][0]]
        if len(close) < 2:
            return
        artifacts = {n: self._artifact(trials[n]) for n in close}
        try:
            with silenced():
                timings = self.maker.timer.timings(list(artifacts.values()))
        except Exception as error:  # several files at once may not fit the memory
            logger.warning("The first timings decide. %s", _failure_text(error))
            return
        for number, artifact in artifacts.items():
            trials[number] = trials[number].with_speedup(timings.speedup(artifact, SOURCE).median)

    def _write_best(self, is_at_end: bool = False) -> Artifact:
        """Write the winner so far. Until the end, the source replaces no file that is there."""
        best = self.target.winner(self.history.trials)
        artifact = self._artifact(best) if best else self.maker.source
        if (file := self.settings.file) and (best or is_at_end or not file.exists()):
            with silenced():
                self._write(file, artifact.content)
            what = best.measured.description if best and best.measured else "the source"
            self._state_of_output = f"holds the best so far: {what}"
        for made in self._artifacts.values():
            made.release()
        self._save()
        return artifact

    def _conclude(self) -> tuple[Artifact, dict[str, Any]]:
        winner, history = self._write_best(is_at_end=True), self.history
        if not (history.report and self._has_ended()):
            int8 = self._artifact(trial) if (trial := history.plain_int8()) else None
            is_out_of_time = self._seconds_left() <= 0
            history.report = final_report(self.scoring, history, winner, int8, is_out_of_time)
            history.report["seconds"] = time.monotonic() - self.began
        report = with_instructions(history.report, self.maker, winner)
        if file := self.settings.file:
            page = file.with_name(f"{file.name}.html")
            if self._may_replace(page):
                report["page"] = str(page)
                self._write(page, display.as_page(report).encode())
            else:
                report["notes"].append(
                    f"{page} is not this search's, so it was kept. --force, or force=True, "
                    "replaces it."
                )
        return winner, report

    def _file_name(self) -> str:
        """Hash the search's identity. More time, or another output, leaves it the same search."""
        settings, given = self.settings, self.maker.given
        options = {key: str(given[key]) for key in (*FOR_PRUNING, *FOR_RETRAINING) if key in given}
        unnamed = {"time_budget", "output", "runtime", "goal"}
        unnamed |= set() if settings.measure else {"measure"}  # which earlier searches lack
        asked = settings.model_dump(mode="json", exclude=unnamed) | {"max_drop": settings.bound}
        machine = device_name(CPU), self.maker.job.settings.machine.threads
        facts = [self.maker.source.run.name, settings.minimised, settings.running_in]
        facts += [settings.format] * (settings.format == "sparse_onnx")
        return f"{hash_value([facts, asked, options, machine])[:16]}.json"

    def _resume(self) -> None:
        history = self.history = History.read(self.path)
        if (file := self.settings.file) and not self._may_replace(file):
            raise InputError(
                f"{file} exists. Choose another --output, or replace it with --force "
                "(from Python, force=True)."
            )
        # Deleted runs are forgotten. Made again, they might not be the models that were measured.
        trials = history.trials
        if gone := [t for t in trials if t.measured and not self._has_runs_of(t.measured)]:
            history.trials, history.report = [t for t in trials if t not in gone], None
            history.seconds -= sum(trial.seconds for trial in gone)
            history.pending = None  # It may have started from one of them.
        if history.seconds:  # which include one measurement of the source already
            self.began = time.monotonic() - history.seconds
        if history.trials or history.pending:
            progress = len(history.trials), duration(history.seconds)
            logger.info("Going on after candidate %d; %s of the budget are used.", *progress)

    def _has_runs_of(self, measured: Measurement) -> bool:
        return all(self.store.run(name).finished for name, _ in measured.runs)

    def _has_ended(self) -> bool:
        report = self.history.report
        return report is not None and report["time_budget"] >= self.settings.time_budget

    def _seconds_left(self) -> float:
        """Return the time that is left for candidates, without that of the final measurements."""
        used = time.monotonic() - self.began
        return self.settings.time_budget - used - self.scoring.closing_seconds

    def _may_replace(self, file: Path) -> bool:
        return self.force or not file.exists() or sha256(file.read_bytes()) in self.history.written

    def _write(self, file: Path, content: bytes) -> None:
        if (digest := sha256(content)) not in self.history.written:
            self.history.written.append(digest)
            self._save()
        write_exported(file, content)

    def _save(self) -> None:
        if not self._has_ended():
            self.history.seconds = time.monotonic() - self.began
        elif self.history.report:
            self.history.seconds = self.history.report["seconds"]
        self.history.write(self.path)


def _failure_text(error: Exception) -> str:
    """Explain why a method failed. A lock or a full disk is no such reason, and is raised."""
    if isinstance(error, Busy | OSError) or isinstance(error.__cause__, OSError):
        raise error
    is_explained = isinstance(error, InputError | RunError)
    text = str(error) if is_explained else f"{type(error).__name__}: {error}"
    return memory_advice(error) or text
