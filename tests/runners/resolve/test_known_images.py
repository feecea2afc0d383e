"""No command scores a source on its training images after their folder has changed."""

import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest

from tests.support.drills import drill
from tests.support.image_folders import ROOT, write
from utilities.data.splits import _Decoder
from utilities.errors import Stopped
from utilities.store import Run

TRAIN = "--dataset folder --data_dir mine --arch Simple --n_epochs 1"
IMP = "--strategy IMP --n_epochs_per_phase 1"


def reading(cli, command):
    """Return the command's result, the images that it augmented to train on, and the others."""
    read, original = {True: set(), False: set()}, _Decoder.__getitem__

    def recording(decoder, position):
        path = decoder.images.name(int(decoder.indices[position]))
        read[decoder.seed is not None].add(os.path.relpath(path))
        return original(decoder, position)

    with mock.patch.object(_Decoder, "__getitem__", recording):
        result = cli.json(f"{command} --num_workers 0")
    return result, read[True], read[False]


@pytest.fixture
def source(cli):
    write("cat", "dog", count=15)
    result, trained, _ = reading(cli, TRAIN)
    assert len(trained) == 22
    return Path(result["run_dir"]), trained


def test_added_images_leave_a_chains_training_images_unscored(cli, source):
    run, trained = source
    write("cat", "dog", count=25)
    assert trained & reading(cli, TRAIN)[2]  # a new model's splits are drawn anew
    _, _, scored = reading(cli, f"evaluate --checkpoint {run}")
    assert len(scored) > 8 and not scored & trained
    pruned, retrained, _ = reading(cli, f"{IMP} --checkpoint {run}")
    assert trained < retrained and not scored & retrained and len(scored | retrained) == 50
    assert cli.json(f"{IMP} --checkpoint {run}")["reused"]
    write("cat", "dog", count=32)
    assert not retrained & reading(cli, f"evaluate --checkpoint {pruned['run_dir']}")[2]


def test_a_source_remembers_images_that_were_away_during_a_later_run(cli, source):
    run, trained = source
    for path in sorted(trained)[::2]:
        Path(path).unlink()
    pruned = reading(cli, f"{IMP} --checkpoint {run}")[0]["run_dir"]
    write("cat", "dog", count=25)
    assert not trained & reading(cli, f"evaluate --checkpoint {pruned}")[2]


@pytest.mark.parametrize(
    "command", [IMP, drill("compress --goal size --time_budget 5 --output small.onnx")]
)
def test_an_exported_file_knows_the_images_of_its_run(cli, source, command):
    run, trained = source
    assert cli(f"export {run} --output file.safetensors --no_latency").code == 0
    write("cat", "dog", count=25)
    reading(cli, f"{command} --checkpoint file.safetensors --data_dir mine")
    made = [path for path in Path("runs").glob("*-folder-*") if path.name != run.name]
    assert made
    for path in made:
        assert not trained & reading(cli, f"evaluate --checkpoint {path}")[2]


def test_training_images_in_the_users_own_test_split_are_refused(cli, source):
    for name in ("cat", "dog"):
        shutil.move(ROOT / name, ROOT / "train" / name)
    write("test/cat", "test/dog")
    cli.json(f"evaluate --checkpoint {source[0]} --num_workers 0")
    shutil.move(ROOT / "train" / Path(min(source[1])).relative_to(ROOT), ROOT / "test/cat/x.ppm")
    assert "trained on mine/test/cat/x.ppm" in cli.refusal(
        f"evaluate --checkpoint {source[0]}"
    ).replace(f"{Path.cwd()}/", "")


def test_a_source_without_a_record_serves_only_while_its_folder_is_unchanged(cli, source):
    run, _ = source
    pruned = reading(cli, f"{IMP} --checkpoint {run}")[0]
    (run / "image_splits.json").unlink()
    assert cli.json(f"{IMP} --checkpoint {run}")["run_dir"] == pruned["run_dir"]
    write("cat", "dog", count=25)
    for command in (IMP, "evaluate", "compress --output small.onnx"):
        assert "no record of its images" in cli.refusal(f"{command} --checkpoint {run}")


def test_a_run_that_is_stopped_as_it_finishes_has_recorded_its_images(cli):
    write("cat", "dog", count=15)
    finish = Run.finish

    def finish_and_stop(*arguments):
        finish(*arguments)
        raise Stopped(signal.SIGTERM)

    with mock.patch.object(Run, "finish", finish_and_stop):
        assert cli(f"{TRAIN} --num_workers 0").code == 128 + signal.SIGTERM
    found = cli.json(f"{TRAIN} --num_workers 0")
    assert found["reused"] and Run(Path(found["run_dir"])).image_splits()
