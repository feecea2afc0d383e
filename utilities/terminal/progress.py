"""Progress and time left over a whole command, which may train a source and then a run."""

import html
import logging
import sys
import time
from typing import Any, Self

from rich import progress as bars
from rich.console import Console

from utilities import distributed
from utilities.devices import peak_gpu_memory
from utilities.terminal.output import are_notices_shown, duration, is_in_notebook

logger = logging.getLogger("prunelab")

FIRST_LINE_SECONDS = 5.0
LINE_INTERVAL_SECONDS = 30.0
BAR_INTERVAL_SECONDS = 0.25
LONG_RUN_SECONDS = 3600.0


class Progress:
    """Draws bars on a terminal, and logs plain lines elsewhere."""

    def __init__(self, total_steps: int, long_run_advice: str = "") -> None:
        """The advice is given once, if the time left turns out to be more than an hour."""
        self.total_steps = total_steps
        self.done_steps = 0
        self._advice = long_run_advice
        self._label, self._batch, self._n_batches = "", 0, 0
        self._started: float | None = None
        self._timed_steps = 0
        self._next_display = 0.0
        self._bars: bars.Progress | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if self._bars is not None:
            self._bars.stop()

    def time_anew(self, n_steps_left: int) -> None:
        """Restart the estimate, for steps whose speed is unrelated to that of the earlier ones."""
        self.total_steps = self.done_steps + n_steps_left
        self._started, self._timed_steps = None, 0

    def begin_epoch(self, label: str, n_batches: int, first_batch: int) -> None:
        self._label, self._batch, self._n_batches = label, first_batch, n_batches

    def advance(self) -> None:
        self.done_steps += 1
        self._batch += 1
        now = time.monotonic()
        if self._started is None:  # the first step pays for warming up, so it is not timed
            self._start(now)
            return
        self._timed_steps += 1
        if now >= self._next_display:
            self._display(now)

    def end_epoch(self, summary: str) -> None:
        left = f", {self._status()}" if self._timed_steps else ""
        logger.info("%s: %s%s", self._label, summary, left)
        if self._bars is None and self._timed_steps:
            self._next_display = time.monotonic() + LINE_INTERVAL_SECONDS
            self._advise_if_long()

    def end_part(self, line: str) -> None:
        """Report a finished part of a stage that takes no optimizer steps."""
        logger.info("%s", line)

    def _status(self) -> str:
        memory = peak_gpu_memory()
        on_gpu = "" if memory is None else f", GPU memory {memory / 2**30:.1f} GiB"
        return f"ETA {duration(self._seconds_left())}{on_gpu}"

    def _seconds_left(self) -> float:
        assert self._started is not None
        step_seconds = (time.monotonic() - self._started) / self._timed_steps
        return step_seconds * max(0, self.total_steps - self.done_steps)

    def _start(self, now: float) -> None:
        self._started = now
        terminal = Console(stderr=True, markup=False, highlight=False, emoji=False)
        has_bars = terminal.is_interactive and are_notices_shown() and not is_in_notebook()
        self._next_display = now + (0 if has_bars else FIRST_LINE_SECONDS)
        if has_bars and distributed.is_main() and self._bars is None:
            self._bars = bars.Progress(
                bars.TextColumn("{task.description}", markup=False),
                bars.BarColumn(),
                bars.MofNCompleteColumn(),
                bars.TextColumn("{task.fields[note]}", markup=False),
                console=terminal,
                auto_refresh=False,
                transient=True,
            )
            for title in (self._label, "Whole run"):
                self._bars.add_task(title, note="")
            self._bars.start()

    def _display(self, now: float) -> None:
        eta = self._status()
        if self._bars is None:
            self._next_display = now + LINE_INTERVAL_SECONDS
            logger.info("%s: batch %d/%d, %s", self._label, self._batch, self._n_batches, eta)
        else:
            self._next_display = now + BAR_INTERVAL_SECONDS
            epoch, whole = self._bars.task_ids
            self._bars.update(
                epoch, description=self._label, completed=self._batch, total=self._n_batches
            )
            self._bars.update(whole, completed=self.done_steps, total=self.total_steps, note=eta)
            self._bars.refresh()
        self._advise_if_long()

    def _advise_if_long(self) -> None:
        assert self._started is not None
        settled = time.monotonic() - self._started >= FIRST_LINE_SECONDS
        if self._advice and settled and self._seconds_left() > LONG_RUN_SECONDS:
            logger.info("This will take about %s. %s", duration(self._seconds_left()), self._advice)
            self._advice = ""


class NotebookProgress(Progress):
    """Replaces one bar in place, with no widget, since a cell cannot scroll a long log away."""

    _last_line = ""
    _last_summary = ""
    _output: Any = None  # IPython's handle of what is displayed

    def __enter__(self) -> Self:
        self._entered = time.monotonic()
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if not self._last_line:  # the run had finished before, or failed at once
            return
        if error is None:
            took = duration(time.monotonic() - self._entered)
            self._show(1.0, f"Done in {took}. {self._last_line}")
        else:
            self._show(self._share() or 0.0, f"Stopped. {self._last_line}")

    def end_epoch(self, summary: str) -> None:
        self._last_summary, self._last_line = summary, f"{self._label}: {summary}"

    def end_part(self, line: str) -> None:
        self._last_line = line
        self._show(None, line)

    def _share(self) -> float | None:
        return min(1.0, self.done_steps / self.total_steps) if self.total_steps else None

    def _start(self, now: float) -> None:
        self._started, self._next_display, self._last_line = now, now, self._label
        self._show(self._share(), self._label)

    def _display(self, now: float) -> None:
        self._next_display = now + BAR_INTERVAL_SECONDS
        line = f"{self._label}: batch {self._batch}/{self._n_batches}, {self._status()}"
        before = f". Last epoch: {self._last_summary}" if self._last_summary else ""
        self._show(self._share(), line + before)
        self._advise_if_long()

    def _show(self, share: float | None, text: str) -> None:
        """Without a `share`, the bar shows only that work goes on."""
        value, amount = ("", "") if share is None else (f' value="{share:.3f}"', f"{share:.0%} ")
        forms = {
            "text/plain": amount + text,
            "text/html": f"<progress{value}></progress> {html.escape(amount + text)}",
        }
        if self._output is None:
            self._output = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def make_progress(total_steps: int, long_run_advice: str) -> Progress:
    """Choose the display that suits the place where the process runs."""
    kind = NotebookProgress if is_in_notebook() and are_notices_shown() else Progress
    return kind(total_steps, long_run_advice)
