"""Measure a run, a weights file, an ONNX file or a hub's model. Nothing is written."""

from collections.abc import Sequence

from models.export.registry import RUNTIMES
from runners.commands.parsing import program, with_plugins
from strategies.settings import EvaluateSettings
from utilities import distributed
from utilities.errors import InputError
from utilities.names import canonical
from utilities.settings.reading import Parser


@with_plugins
def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("evaluate"), __doc__)
    parser.add_switch("json", "Print the result as one JSON object.")
    parser.add_argument("--runtime", help=f"Score on the CPU in one of: {', '.join(RUNTIMES)}.")
    parser.add_settings("settings; a run brings its own", EvaluateSettings.model_fields)
    options, flags = parser.read(arguments)
    device = EvaluateSettings.parsed(flags).get("device")
    is_named = options.runtime not in (None, "None")
    runtime = canonical(options.runtime, RUNTIMES, "runtime") if is_named else None
    if runtime and device not in (None, "auto", "cpu"):
        raise InputError(f"--runtime {runtime} runs on the CPU. Leave --device out.")
    # These import torch, for which the help and a refusal of the flags must not wait.
    from runners.deploy.evaluation import evaluate
    from runners.report.summary import print_result

    with distributed.joined():
        print_result(evaluate(flags, runtime), options.json)
