"""Against the real clients, offline."""

import json
import signal
import struct
import threading
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

from tests.support.cli import run_until_signal, snapshots
from utilities import tracking
from utilities.tracking import WandbMirror

BLOCK_BYTES, HEADER_BYTES = 32_768, 7


pytestmark = pytest.mark.usefixtures("private_wandb")


def records(run_dir):
    """The client's log: LevelDB records, split over blocks."""
    (path,) = Path(run_dir).glob("wandb/offline-run-*/*.wandb")
    content, offset, pending = path.read_bytes(), HEADER_BYTES, b""
    while offset + HEADER_BYTES <= len(content):
        if (left := -offset % BLOCK_BYTES) < HEADER_BYTES:
            offset += left
        _, length, kind = struct.unpack_from("<IHB", content, offset)
        offset += HEADER_BYTES + length
        pending += content[offset - length : offset]
        if kind in (1, 4):  # a whole record, or the last part of one
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_an_offline_run_mirrors_the_disk(cli):
    result = cli.json(
        "--dataset digits --n_epochs 2 --strategy IMP --n_phases 2 --wandb_mode offline"
    )
    logged = list(records(result["run_dir"]))
    history = [values(r.history.item) for r in logged if r.HasField("history")]
    for key in ("pruned.test.accuracy", "finetune.val.loss"):
        assert [row.get(key) for row in history] == [row.get(key) for row in snapshots(result)]
    summary = values(item for record in logged for item in record.summary.update)
    assert summary["final.test.accuracy"] == result["final"]["test"]["accuracy"]
    config = values(item for record in logged for item in record.run.config.update)
    assert config["n_phases"] == 2


def test_online_without_a_login_costs_a_warning_and_not_the_run(cli):
    tracked = cli.json("--dataset digits --n_epochs 1 --wandb_mode online")
    assert "Warning: Weights & Biases failed" in cli.last.err
    plain = cli.json("--dataset digits --n_epochs 1 --out_dir other")
    assert tracked["weights_sha256"] == plain["weights_sha256"]
    assert not list(Path("other").rglob("wandb"))


@pytest.mark.parametrize("call", ["open", "log", "summarise", "close"])
@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_faulty_tracker_costs_a_warning_and_not_the_run(cli, monkeypatch, call, fault):
    released = threading.Event()

    def faulty(*_arguments, **_options):
        if fault == "fails":
            raise ConnectionError("out of order")
        released.wait()

    for name in ("open", "log", "summarise", "close"):
        monkeypatch.setattr(WandbMirror, name, faulty if name == call else lambda *_, **__: None)
    monkeypatch.setattr(tracking, "ANSWER_SECONDS", 0.25)
    monkeypatch.setattr(tracking, "TRANSFER_SECONDS", 0)
    result = cli.json("--dataset digits --n_epochs 2 --wandb_mode offline")
    released.set()
    reason = "out of order" if fault == "fails" else "no answer in 0.5 s"
    assert cli.last.err.count(f"failed, so the run goes on without it: {reason}") == 1
    assert len(snapshots(result)) == 3


def test_tensorboard_has_each_point_once_after_a_resume(cli):
    command = "--dataset digits --limit_train 64 --n_epochs 4 --tensorboard --save_every 2"
    run_until_signal(command, "runners.loop.trainer:Trainer._step", 8, signal.SIGKILL)
    result = cli.json(command)
    assert "after 4 steps" in cli.last.err
    events = EventAccumulator(
        f"{result['run_dir']}/tensorboard", purge_orphaned_data=False
    ).Reload()
    lines = snapshots(result)
    for tag, steps in (("val/loss", [0, 1, 2, 3, 4]), ("train/loss", [64, 128, 192, 256])):
        key = tag.replace("/", ".")
        assert [event.step for event in events.Scalars(tag)] == steps
        expected = [line[key] for line in lines if key in line]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)
