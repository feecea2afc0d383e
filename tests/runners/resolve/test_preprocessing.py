"""What is checked, and what is read, before a run's data is."""

import os
import time
from pathlib import Path

import pytest

from runners.resolve import precedence
from runners.resolve.jobs import resolve_job
from tests.support.image_folders import write
from utilities.data.folder import scan


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--mean 127.5 --std 127.5", '--mean "[0.5]" --std "[0.5]"'),
        ("--mean 0 --std 255", 'by 255: --std "[1.0]"'),
    ],
)
def test_constants_for_bytes_are_refused_with_the_right_ones(cli, flags, advice):
    assert advice in cli.refusal(f"--dataset digits --n_epochs 1 {flags}")


def test_an_image_size_that_cannot_fit_is_refused_in_one_line(cli, monkeypatch):
    monkeypatch.setattr("runners.resolve.tasks.memory_bytes", lambda device: 16 * 10**9)
    message = cli.refusal("--dataset digits --arch Simple --batch_size 10 --image_size 3000")
    # 3000 * 3000 * 512 weights three times, and ten images, at four bytes each.
    assert "over 56 GB, and cpu has 16 GB. Lower --image_size" in message
    assert message.count("\n") == 1


def test_a_grid_lists_its_folder_once_and_again_after_a_change(monkeypatch):
    monkeypatch.setattr(scan, "LONGEST_TICK_NS", 20_000_000)
    write("cat", "dog")
    time.sleep(0.03)  # the scan of a folder that has only just changed is not kept
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    given = {"dataset": "folder", "data_dir": "mine", "arch": "Simple", "strategy": "IMP"}
    assert [resolve_job(given | {"seed": n}).settings.image_size for n in range(3)] == [8] * 3
    assert listed.count("mine/cat") == 1
    Path("mine/cat/large.ppm").write_bytes(b"P6 9 9 255\n" + bytes(243))
    assert resolve_job(given).settings.image_size == 32


@pytest.mark.parametrize("strategy", ["Dense", "STR", "IMP"])
def test_a_plan_can_be_made_without_the_folder(strategy):
    given = {"dataset": "folder", "data_dir": "absent", "strategy": strategy, "n_epochs": 7}
    with precedence.without_data():
        assert resolve_job(given).settings.n_epochs == 7
