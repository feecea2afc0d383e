"""The libraries find their telemetry turned off when they are imported."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.drills import drill

OFF = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_ERROR_REPORTING": "false",
    "NNCF_CI": "1",
}
# The process ends before such a library loads, so not even a failing test reports to anyone.
WATCHER = """
import json, os, sys

def watch(event, arguments):
    if event == "import" and arguments[0] in ("torch", "onnxruntime", "huggingface_hub", "wandb"):
        print(json.dumps(dict(os.environ)), flush=True)
        os._exit(0)

sys.addaudithook(watch)
"""


def switches_at_first_import(program, **given):
    environment = {name: value for name, value in os.environ.items() if name not in OFF} | given
    command = [sys.executable, "-c", WATCHER + program]
    found = json.loads(subprocess.run(command, env=environment, capture_output=True).stdout)
    return {name: found.get(name) for name in OFF}


@pytest.mark.parametrize(
    "program",
    [
        "import prunelab; prunelab.load('a.onnx')",
        drill("import main; main.main(['evaluate', '--dataset', 'digits', '--checkpoint', 'a'])"),
        drill("import experiments.quantization.against_onnx_runtime"),
    ],
)
def test_every_entrance_turns_it_off_first(program):
    assert switches_at_first_import(program) == OFF


def test_a_user_can_turn_it_on():
    wish = {"ORT_DISABLE_TELEMETRY": "0"}
    assert switches_at_first_import("import prunelab; prunelab.load", **wish) == OFF | wish
