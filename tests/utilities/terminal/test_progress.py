import itertools

import pytest
import torch

from utilities.terminal import progress
from utilities.terminal.output import show_notices


@pytest.fixture(autouse=True)
def _one_second_a_step(monkeypatch):
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(progress, "time", clock)
    show_notices()


def run(display, n_steps):
    with display:
        display.begin_epoch("training, epoch 1/9", 100, 0)
        for _ in itertools.repeat(None, n_steps):
            progress.time.now += 1
            display.advance()


def test_a_log_gets_plain_lines_and_one_pointer_to_the_quick_preset(capsys):
    run(progress.Progress(7206, "Add --preset quick."), 40)
    first, hint, second = capsys.readouterr().err.splitlines()
    assert first == "training, epoch 1/9: batch 6/100, ETA 2 h 00 min"
    assert "about 2 h 00 min" in hint and "--preset quick" in hint
    assert second == "training, epoch 1/9: batch 36/100, ETA 1 h 59 min"


def test_steps_done_before_a_resume_do_not_count_as_fast_ones(capsys):
    display = progress.Progress(10_096, "Add --preset quick.")
    display.done_steps = 10_000
    run(display, 6)
    assert capsys.readouterr().err == "training, epoch 1/9: batch 6/100, ETA 1 min 30 s\n"


def test_a_sources_pace_does_not_count_for_the_run_that_follows_it(capsys):
    display = progress.Progress(3)
    run(display, 3)
    progress.time.now += 500
    display.time_anew(66)
    run(display, 6)
    assert capsys.readouterr().err == "training, epoch 1/9: batch 6/100, ETA 1 min 00 s\n"


def test_a_terminal_gets_bars(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    run(progress.Progress(63), 3)
    shown = capsys.readouterr().err
    assert all(part in shown for part in ("Whole run", "━", "3/63", "ETA 1 min 00 s"))


def test_the_line_shows_gpu_memory_where_a_gpu_is_in_use(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 3 * 2**29)
    run(progress.Progress(10), 6)
    assert capsys.readouterr().err.endswith("ETA 4 s, GPU memory 1.5 GiB\n")
