"""Measure a run or a weights file on the validation and test sets. Nothing is written."""

from collections.abc import Sequence
from typing import Any

from runners.commands import program
from runners.jobs import resolve_settings
from runners.setup import prepare
from runners.sources import load_source_model, locate_source
from strategies.settings import CheckpointSettings, ModelSettings
from utilities import distributed
from utilities.errors import InputError
from utilities.metrics.snapshots import nested
from utilities.settings.flags import Parser
from utilities.tensors import weights_sha256
from utilities.terminal.summary import print_result


class EvaluateSettings(CheckpointSettings, ModelSettings):
    pass


def evaluate(given: dict[str, Any]) -> dict[str, Any]:
    source = locate_source(given)
    if source is None:
        raise InputError("--checkpoint is required: a run's id or directory, or a weights file.")
    settings = resolve_settings(EvaluateSettings, given, source)
    setup = prepare(settings)
    model = load_source_model(source, setup)
    snapshot = setup.evaluator(settings).snapshot(model, "val", "test")
    return {
        "config": settings.model_dump(mode="json"),
        "weights_sha256": weights_sha256(model.state_dict()),
        "final": nested(snapshot),
    }


@distributed.joined()
def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("evaluate"), __doc__)
    parser.add_switch("json", "Print the result as one JSON object.")
    parser.add_settings("settings; a run brings its own", EvaluateSettings.model_fields)
    options, flags = parser.read(arguments)
    print_result(evaluate(flags), options.json)
