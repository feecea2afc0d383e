"""Train a model, or prune and retrain one, and keep the run in the store.

The same command again resumes an unfinished run, or returns a finished one.
A setting comes from its flag, else --config, the source run, the strategy, the preset.
"""

from collections.abc import Sequence

from runners.commands import COMMANDS, program
from runners.dispatch import run_job
from runners.jobs import read_config, resolve_job, settings_by_group
from utilities import distributed
from utilities.settings.flags import Parser
from utilities.terminal.summary import print_result


def build_parser() -> Parser:
    commands = "\n".join(f"  {name:10}{meaning}" for name, meaning in COMMANDS.items())
    parser = Parser(program(), f"{__doc__}\ncommands, each with its own --help:\n{commands}")
    parser.usage = "%(prog)s [COMMAND] --dataset NAME [--strategy NAME] [--SETTING VALUE ...]"
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    parser.add_switch("force", "Train anew even if the run exists; the old one is set aside.")
    parser.add_switch("json", "Print the result as one JSON object.")
    for title, fields in settings_by_group().items():
        parser.add_settings(title, fields)
    return parser


@distributed.joined()
def main(arguments: Sequence[str]) -> None:
    options, flags = build_parser().read(arguments)
    job = resolve_job(read_config(options.config) | flags)
    print_result(run_job(job, force=options.force), options.json)
