"""The table of commands, and what they share in reading their flags."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from runners.resolve.plugins import for_command_line
from utilities import distributed
from utilities.settings.reading import Parser

Main = Callable[[Sequence[str]], None]

DEFAULT_COMMAND = "run"
# For each command: the module here that has the function `NAME_command`, and what it does.
COMMANDS = {
    "run": ("run", "train, prune and retrain (the default)"),
    "compress": ("compress", "search for the best file within a stated loss and time"),
    "evaluate": ("deploy", "measure a run, a weights file or an ONNX file"),
    "runs": ("report", "list the store"),
    "sweep": ("sweep", "run a grid"),
    "aim": ("sweep", "search the knob of STR, CS or DST for a sparsity"),
    "report": ("report", "tables and figures"),
    "verify": ("verify", "train a run again and compare"),
    "export": ("deploy", "write a run's model for use elsewhere, and time it"),
    "benchmark": ("deploy", "time a model in each runtime, beside its dense source"),
}


def program(command: str = "") -> str:
    """Return the command as this user would type it."""
    script = Path(sys.argv[0])
    name = "prunelab" if script.stem == "prunelab" else "python main.py"
    if script.match("prunelab/__main__.py"):
        name = "python -m prunelab"
    return f"{name} {command}".strip()


def parser_for(command: Main, examples: str | None = None) -> Parser:
    """Make a command's parser. Its help begins with the function's docstring."""
    name = program(command.__name__.removesuffix("_command"))
    return Parser(name, inspect.getdoc(command), examples and examples.format(program=name))


def with_plugins(main: Main, takes_grid: bool = False) -> Main:
    """Load the plugins that a command line names before `main` reads it: they may add flags."""

    @functools.wraps(main)
    def loading(arguments: Sequence[str]) -> None:
        with for_command_line(arguments, takes_grid):
            main(arguments)

    return loading


def add_config(parser: Parser) -> None:
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")


def refuse_torchrun(parser: Parser) -> None:
    if distributed.is_launched():
        parser.error("torchrun starts single runs, `evaluate` and `verify` only")
