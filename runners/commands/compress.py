"""The command `compress`."""

import sys
import time
from collections.abc import Sequence

from runners.commands.parsing import parser_for
from runners.compress.settings import HANDED_ON, CompressSettings, divided
from runners.resolve.known_settings import read_config
from runners.resolve.plugins import for_command_line
from strategies.registry import settings_class
from utilities.files import to_json
from utilities.settings.reading import Parser

EXAMPLES = """examples:
  {program} --checkpoint RUN --max_drop 1 --time_budget 30m --output small.onnx
  {program} --checkpoint RUN --goal size --output small.compact.safetensors
  {program} --dataset folder --data_dir photos --arch net.py:Net \\
      --checkpoint net.pt --target_speedup 2"""
MAIN_FLAGS = ("checkpoint", "dataset", "data_dir", "arch", "pretrained", "threads", "out_dir")


def compress_command(arguments: Sequence[str]) -> None:
    """Search within --time_budget for the fastest or smallest file that loses at most --max_drop.

    The output always holds the best file so far, and the same command resumes the search.
    """
    began = time.monotonic()
    with for_command_line(arguments):  # after `began`, since the budget includes the plugins
        options, flags = _parser().read(arguments)
        defaults = {"out_dir": "runs", "output": "."}
        stated = {key: value for key, value in flags.items() if value is not None}
        settings, given = divided(defaults | read_config(options.config) | stated)
        settings_class("IMP").parsed(given)
        # Only now, since this imports torch.
        from runners.compress.search import compressed

        result = compressed(settings, given, None, began, options.force)
    print(result, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(to_json(result.metrics))


def _parser() -> Parser:
    parser = parser_for(compress_command, EXAMPLES)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of the runs' settings.")
    parser.add_switch("force", "Replace the output if something else has written it.")
    parser.add_switch("json", "Print the result as one JSON object.")
    parser.add_settings("the search", CompressSettings.model_fields)
    fields = settings_class("IMP").model_fields
    parser.add_settings("the model and its data", {key: fields[key] for key in MAIN_FLAGS})
    others = {key: fields[key] for key in HANDED_ON if key not in MAIN_FLAGS}
    parser.add_settings("more flags for the candidates' runs", others)
    return parser
