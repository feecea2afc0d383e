from pathlib import Path

import pytest
import torch

from runners.sweeps import dry_run


def test_the_hours_count_each_runs_images_and_its_source_once(cli, monkeypatch):
    monkeypatch.setattr(dry_run, "_seconds_per_image", lambda *_: 0.004)
    Path("grid.yaml").write_text(
        "settings: {dataset: cifar10, preset: medium}\n"
        "cases: [{strategy: IMP}, {strategy: IMP, distill: True}, {strategy: PTQ}]"
    )
    assert cli.json("sweep grid.yaml --dry_run")["hours"] == pytest.approx(
        (30 + 3 + 4) * 180 / 3600
    )
    assert "hours. That leaves out 1 run." in cli("sweep grid.yaml --dry_run").out


def test_aiming_counts_as_seven_more_runs_of_the_first_seed(cli, monkeypatch):
    monkeypatch.setattr(dry_run, "_seconds_per_image", lambda *_: 0.002)  # 90 s an epoch
    Path("grid.yaml").write_text(
        "settings: {dataset: cifar10, n_epochs: 10, strategy: DST, goal_sparsity: 0.9}\n"
        "cases: [{aim: True}]\nseeds: [0, 1]"
    )
    shown = cli("sweep grid.yaml --dry_run").out
    assert "takes roughly 30 minutes. At worst, the aiming adds roughly 1.8 hours." in shown
    assert cli.json("sweep grid.yaml --dry_run")["most_aiming_hours"] == pytest.approx(1.75)
    assert "takes roughly 1 hour." in cli("sweep grid.yaml --dry_run --n_epochs 20").out


def test_hours_that_cannot_be_estimated_are_not_zero(cli):
    Path("grid.yaml").write_text("settings: {dataset: cifar10, strategy: SimCLR}")
    assert cli.json("sweep grid.yaml --dry_run")["hours"] is None


def test_the_timed_steps_have_the_runs_precision(cli, monkeypatch):
    seen, plain = set(), dry_run.functional.cross_entropy
    monkeypatch.setattr(
        dry_run.functional, "cross_entropy", lambda x, y: (seen.add(x.dtype), plain(x, y))[1]
    )
    dry_run._seconds_per_image.cache_clear()
    Path("grid.yaml").write_text("settings: {dataset: digits, precision: bfloat16}")
    assert cli.json("sweep grid.yaml --dry_run")["hours"] > 0
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize(
    ("waiting", "each", "sizes", "expected"),
    [
        (0.0, 0.004, [2, 8, 32], 0.004),
        (0.0, 0.5, [2, 8], 0.5),
        (0.32, 0.004, [2, 8, 32, 128], 0.004 + 0.32 / 128),
    ],
    ids=["a small model", "a large model", "a busy machine"],
)
def test_a_steps_fixed_time_is_not_taken_for_that_of_two_images(waiting, each, sizes, expected):
    timed = []

    def seconds_at(size):
        timed.append(size)
        return waiting + each * size

    assert dry_run.per_image(seconds_at, 128) == pytest.approx(expected)
    assert timed == sizes
