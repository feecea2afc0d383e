"""The search: make a candidate, measure it, keep the best file, and stop in time."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from runners.compress import wording
from runners.compress.aims import LEAST_GAIN, RISK, Aim
from runners.compress.bench import Exported
from runners.compress.candidates import Candidate, Comparison, Finding, Measured, Pace
from runners.compress.finalists import finalists, risk_of_next
from runners.compress.ledger import FOLDER, Ledger
from runners.compress.making import Made
from runners.compress.outcome import final_report, with_instructions
from runners.compress.planning import Planner
from runners.compress.setup import Setup
from runners.report.compression import as_page
from strategies.pruning.speed import OutOfReach, for_any_target
from utilities.errors import InputError, RunError, Stopped, memory_advice
from utilities.files import sha256, write_bytes
from utilities.signals import OutOfTime, time_limit
from utilities.store.run import Run
from utilities.store.store import Busy
from utilities.terminal.output import duration, silenced

logger = logging.getLogger("prunelab")

SOURCE = Candidate()


class Search:
    def __init__(self, setup: Setup, began: float, force: bool) -> None:
        """`began` is when the call started, on the monotonic clock."""
        self.setup, self.settings, self.began, self.force = setup, setup.settings, began, force
        self.aim: Aim = setup.aim
        store = setup.store
        self.path = store.path / FOLDER / f"{setup.name}.json" if store.is_stored else None
        self.ledger = Ledger()
        # Only what may still win, since each holds copies of the model.
        self._kept: dict[Candidate, tuple[Made, Exported]] = {}

    def run(self) -> tuple[Made, dict[str, Any]]:
        """Return the winner and the report."""
        with self.setup.store.locked(Run(self.path)) if self.path else nullcontext():
            self._open()
            try:
                self._write_best()
                if not self._has_ended():
                    self._try_all()
                    self._test_finalists(is_at_end=True)
                return self._conclude()
            except (Stopped, KeyboardInterrupt):
                if file := self.settings.file:
                    logger.info("%s %s.", file, self._written)
                raise
            finally:
                self._save()

    def _open(self) -> None:
        self.ledger = Ledger.read(self.path)
        file = self.settings.file
        if file and not self._may_replace(file):
            raise InputError(
                f"{file} exists. Choose another --output, or replace it with --force "
                "(from Python, force=True)."
            )
        self._forget_deleted_runs()
        if self.ledger.seconds:  # which include one measurement of the source already
            self.began = time.monotonic() - self.ledger.seconds
        self._written = "is as it was"
        if self.ledger.findings or self.ledger.pending:
            logger.info(
                "Going on after candidate %d; %s of the budget are used.",
                *(len(self.ledger.findings), duration(self.ledger.seconds)),
            )

    def _may_replace(self, file: Path) -> bool:
        return self.force or not file.exists() or sha256(file.read_bytes()) in self.ledger.written

    def _forget_deleted_runs(self) -> None:
        """Made again, they might not be the models that were measured."""
        store, findings = self.setup.store, self.ledger.findings
        if gone := [t for t in findings if t.measured and not store.run(t.measured.run).finished]:
            self.ledger.findings, self.ledger.report = [t for t in findings if t not in gone], None
            self.ledger.seconds -= sum(finding.seconds for finding in gone)

    def _has_ended(self) -> bool:
        report = self.ledger.report
        return report is not None and report["time_budget"] >= self.settings.time_budget

    def _seconds_left(self) -> float:
        """For candidates, as the final measurements need theirs."""
        used = time.monotonic() - self.began
        return self.settings.time_budget - used - self.setup.closing_seconds

    def _try_all(self) -> None:
        self.ledger.report, bound = None, self.aim.max_drop
        if bound and self.setup.judge.source.limit(risk_of_next([])) > bound:
            return  # the margin alone exceeds the bound
        while self._seconds_left() > 0:
            started = time.monotonic()
            try:
                with time_limit(self._seconds_left()):
                    if (candidate := self.ledger.pending or self._next()) is None:
                        times = max(self._seconds_left(), 0), self.settings.time_budget
                        logger.info("%s", wording.early_end(self.aim, *times))
                        return
                    started = self._begin(candidate)
                    outcome = self._outcome_of(candidate)
            except OutOfTime:
                logger.info("The time is up. A larger --time_budget allows more candidates.")
                return
            finally:
                self.ledger.pending_seconds += time.monotonic() - started
            finding = Finding(candidate=candidate, seconds=self.ledger.pending_seconds, **outcome)
            self.ledger.findings.append(finding)
            self.ledger.pending = None
            logger.info("  %s", wording.verdict(finding.sealed(), self.aim, self._sealed()))
            self._test_finalists(is_at_end=False)
            self._write_best()

    def _sealed(self) -> list[Finding]:
        return [finding.sealed() for finding in self.ledger.findings]

    def _test_finalists(self, is_at_end: bool) -> None:
        """Each candidate was scored while its model was at hand. Only here is that score read."""
        findings, outcomes = self.ledger.findings, self.ledger.outcomes
        for number in finalists(self.aim, self._sealed(), is_at_end):
            measured, risk = findings[number].measured, risk_of_next(outcomes)
            assert measured
            test = {"risk": risk, "has_passed": self.aim.is_met(measured, risk)}
            outcomes.append(bool(test["has_passed"]))
            findings[number] = findings[number].model_copy(update=test)
            logger.info("%s", wording.finalists_outcome(number + 1, findings[number]))

    def _next(self) -> Candidate | None:
        planner = Planner(
            aim=self.aim,
            runtime=self.settings.running_in,
            methods=self.settings.methods,
            budget=self.settings.time_budget,
            steps_per_epoch=self.setup.task.steps_per_epoch,
            pilot=self._pilot,
            findings=self._sealed(),
        )
        candidate = planner.next(self._seconds_left)
        return candidate and candidate.model_copy(update={"set_aside": self.setup.n_aside})

    def _pilot(self) -> Pace | None:
        if self.ledger.pace is None:
            failures: list[str] = []
            with _as_failure(failures), silenced():
                self.ledger.pace = self.setup.maker.pace()
            for failure in failures:
                self.ledger.pace = False
                logger.warning("Nothing is retrained. %s", failure)
        return self.ledger.pace or None

    def _begin(self, candidate: Candidate) -> float:
        if self.ledger.pending is None:
            self.ledger.pending, self.ledger.pending_seconds = candidate, 0.0
        self._save()
        logger.info(
            "Candidate %d, with %s left: %s.",
            *(len(self.ledger.findings) + 1, duration(self._seconds_left())),
            wording.plan(candidate, self.aim.goal),
        )
        return time.monotonic()

    def _outcome_of(self, candidate: Candidate) -> dict[str, Any]:
        """The fields of its finding."""
        failures: list[str] = []
        with _as_failure(failures), silenced():
            try:
                made, exported = self._made(candidate)
            except OutOfReach as error:  # whose advice names flags that the user did not give
                most = error.most_speedup
                return {
                    "failure": f"This kind of pruning makes it at most {most:.2f} times as fast.",
                    "ends_route": most * (1 - LEAST_GAIN) < 1,
                }
            comparison = self.setup.compare(made, exported)
            return {"measured": self._measured(candidate, made, exported, comparison)}
        return {"failure": failures[0]}

    def _measured(
        self, candidate: Candidate, made: Made, exported: Exported, comparison: Comparison
    ) -> Measured:
        bench, pruning = self.setup.bench, made.steps[0][1].metrics
        forecast = self.setup.forecast(made, exported)
        if not all(math.isfinite(found.drop) for found in (comparison, forecast) if found):
            raise RunError("Its score is not finite.")
        return Measured(
            run=made.result.run.name,
            description=self.setup.maker.describe(candidate, made),
            comparison=comparison,
            forecast=forecast,
            n_bytes=len(exported.content),
            speedup=bench.latency(exported).speedup if bench.is_timing else None,
            rate=pruning["phases"][0].get("peak_learning_rate") if candidate.n_steps else None,
            timings=for_any_target(pruning.get("timings", {})),
        )

    def _made(self, candidate: Candidate) -> tuple[Made, Exported]:
        """After a resume, its runs are found in the store."""
        maker, bench = self.setup.maker, self.setup.bench
        if candidate == SOURCE:
            return maker.source, bench.source
        if candidate not in self._kept:
            alike = (t for t in self.ledger.findings if t.candidate.route == candidate.route)
            timings = next((finding.measured.timings for finding in alike if finding.measured), {})
            with silenced():
                made = maker.make(candidate, timings)
                self._kept[candidate] = made, bench.exported(made.result)
        return self._kept[candidate]

    def _write_best(self, is_at_end: bool = False) -> tuple[Made, Exported]:
        """Until the search has ended, only a winner replaces a file that is there."""
        findings = self.ledger.findings
        best = self.aim.winner(findings)
        made, exported = self._made(best.candidate if best else SOURCE)
        # No finalist gets more than the whole risk, and none is tested twice.
        untested = [(f.candidate, f.measured) for f in findings if f.measured and f.risk is None]
        may_win = {key for key, found in untested if self.aim.is_met(found, RISK)}
        may_win |= {best.candidate} if best else set()
        self._kept = {key: value for key, value in self._kept.items() if key in may_win}
        if (file := self.settings.file) and (best or is_at_end or not file.exists()):
            self._write(file, exported.content)
            what = best.measured.description if best and best.measured else "the source"
            self._written = f"holds the best so far: {what}"
        self._save()
        return made, exported

    def _write(self, file: Path, content: bytes) -> None:
        if (digest := sha256(content)) not in self.ledger.written:
            self.ledger.written.append(digest)
            self._save()
        file.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(file, content)

    def _conclude(self) -> tuple[Made, dict[str, Any]]:
        made, exported = self._write_best(is_at_end=True)
        if not self._has_ended():
            self.ledger.report = final_report(
                self.setup, self.ledger, made, exported, self._seconds_left() <= 0
            )
            self.ledger.report["seconds"] = time.monotonic() - self.began
        assert self.ledger.report is not None
        report = with_instructions(self.ledger.report, self.setup, made, exported)
        if file := self.settings.file:
            page = file.with_name(f"{file.name}.html")
            if self._may_replace(page):
                report["page"] = str(page)
                self._write(page, as_page(report).encode())
            else:
                report["notes"] = [*report["notes"], wording.kept_page(page)]
        return made, report

    def _save(self) -> None:
        if not self._has_ended():
            self.ledger.seconds = time.monotonic() - self.began
        elif self.ledger.report:
            self.ledger.seconds = self.ledger.report["seconds"]
        self.ledger.write(self.path)


@contextmanager
def _as_failure(failures: list[str]) -> Iterator[None]:
    """A method that does not suit the model leaves the others to be tried."""
    try:
        yield
    except Exception as error:  # the user's own code and the runtimes can raise anything
        if isinstance(error, Busy | OSError) or isinstance(error.__cause__, OSError):
            raise  # a lock or a full disk says nothing of the method
        is_explained = isinstance(error, InputError | RunError)
        text = str(error) if is_explained else f"{type(error).__name__}: {error}"
        failures.append(memory_advice(error) or text)
