"""Measure a run, a weights file, an ONNX file or a hub's model. Nothing is written."""

from collections.abc import Sequence

from models.export.runtime_names import RUNTIME_NAMES
from runners.commands.parsing import program, with_plugins
from strategies.settings import EvaluateSettings
from utilities import distributed
from utilities.errors import InputError
from utilities.names import canonical
from utilities.settings.flags import Parser


@with_plugins
def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("evaluate"), __doc__)
    parser.add_switch("json", "Print the result as one JSON object.")
    parser.add_argument(
        "--runtime", help=f"Score on the CPU in one of: {', '.join(RUNTIME_NAMES)}."
    )
    parser.add_settings("settings; a run brings its own", EvaluateSettings.model_fields)
    options, flags = parser.read(arguments)
    device = EvaluateSettings.parsed(flags).get("device")
    runtime = (
        None
        if options.runtime in (None, "None")
        else canonical(options.runtime, RUNTIME_NAMES, "runtime")
    )
    if runtime and device not in (None, "auto", "cpu"):
        raise InputError(f"--runtime {runtime} runs on the CPU. Leave --device out.")
    # Only now, since these import torch.
    from runners.api.evaluation import evaluate
    from runners.report.summary import print_result

    with distributed.joined():
        print_result(evaluate(flags, runtime), options.json)
