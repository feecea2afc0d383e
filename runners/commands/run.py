"""The default command: train a model, or prune and retrain one, and keep the run in the store.

Its `--help` is a short overview, or with `--strategy` lists all flags of that strategy.
"""

import textwrap
from collections.abc import Sequence

from runners.commands.parsing import COMMANDS, add_config, program, with_plugins
from runners.resolve import plugins
from runners.resolve.known_settings import (
    all_settings,
    group_title,
    read_config,
    refuse_plain_mistakes,
    strategies_using,
    strategy_named,
)
from strategies.registry import STRATEGIES, settings_class
from strategies.settings import PretrainedSettings, RunSettings
from utilities import distributed
from utilities.data.catalog import DATASETS
from utilities.settings.fields import Role, traits
from utilities.settings.reading import Parser

WIDTH = 79
OVERVIEW = """\
usage: {program} [COMMAND] [--SETTING VALUE ...]

Prune, retrain or quantize a model, and measure what that cost. The same
command again resumes an unfinished run, or returns a finished one.

examples:
  {program} --dataset digits --strategy IMP
  {program} --dataset cifar10 --strategy IMP --preset quick
  {program} --dataset folder --data_dir photos --arch net.py:Net \\
      --checkpoint net.pt --strategy IMP --goal_sparsity 90%
  {program} --strategy PTQ --checkpoint RUN --weight_bits 4
  {program} export RUN --output small.onnx
  {program} compress --checkpoint RUN --max_drop 1 --output small.onnx

commands, each with its own --help:
{commands}

main flags of a run:
{flags}
{added}
All flags of a strategy: {program} --strategy IMP --help"""
OVERVIEW_FLAGS = {
    "--strategy NAME": ", ".join(n for n in STRATEGIES if ("strategy", n) not in plugins.additions)
    + "; default: Dense",
    "--dataset NAME": ", ".join(DATASETS),
    "--data_dir DIR": "where the data is; default: data",
    "--arch NAME": "a built-in name, timm:NAME, torchvision:NAME or FILE.py:FACTORY",
    "--checkpoint C": "the model to start from: a run, or a weights file",
    "--preset NAME": "full (the default), medium for CIFAR, or quick",
    "--goal_sparsity S": "the share of weights to remove; default: 0.9",
    "--out_dir DIR": "the store of runs; default: runs",
    "--config FILE": "a YAML file of settings",
    "--plugin FILE.py": "adds your own criteria, strategies and data sets",
    "--json": "print the result as one JSON object",
}
# A strategy's help starts with those of these that it takes, in this order.
MAIN_SETTINGS = (
    *("dataset", "data_dir", "arch", "preset", "checkpoint"),
    *("goal_sparsity", "recipe", "n_epochs_per_phase", "n_phases", "retrain_schedule"),
    *("method", "pattern", "target_flops", "target_speedup"),
    *("penalty", "pipeline", "weight_bits", "activation_bits", "size_budget"),
    *("search_epochs", "finetune_epochs", "probe_epochs", "n_epochs", "n_epochs_dense"),
    *("learning_rate", "batch_size", "seed"),
)


def build_parser() -> Parser:
    parser = Parser(program(), None, add_help=False)
    parser.add_argument("-h", "--help", action="store_true")
    _add_options(parser)
    parser.add_settings("settings", all_settings())
    return parser


@with_plugins
def run_command(arguments: Sequence[str]) -> None:
    options, flags = build_parser().read(arguments)
    if options.help:
        print(_strategy_help(flags["strategy"]) if flags.get("strategy") else _overview())
        return
    given = read_config(options.config) | flags
    refuse_plain_mistakes(given)
    # Only now, since these import torch.
    from runners.dispatch import run_job
    from runners.report.summary import print_result
    from runners.resolve.jobs import resolve_job

    with distributed.joined():
        print_result(run_job(resolve_job(given), force=options.force), options.json)


def _add_options(parser: Parser) -> None:
    add_config(parser)
    parser.add_switch("force", "Train anew even if the run exists; the old one is set aside.")
    parser.add_switch("json", "Print the result as one JSON object.")


def _overview() -> str:
    added = {
        f"--{setting} {name}": _describe_addition(setting, name)
        for setting, name in plugins.additions
    }
    return OVERVIEW.format(
        program=program(),
        commands=_two_columns({name: meaning for name, (_, meaning) in COMMANDS.items()}),
        flags=_two_columns(OVERVIEW_FLAGS),
        added=f"\nadded by plugins:\n{_two_columns(added)}\n" if added else "",
    )


def _describe_addition(setting: str, name: str) -> str:
    """Return its docstring's first line and, for a strategy, the flags no built-in one has."""
    text = (plugins.additions[setting, name].value.__doc__ or "").strip().partition("\n")[0]
    own = [
        f"--{key}"
        for key in (settings_class(name).model_fields if setting == "strategy" else ())
        if all(("strategy", user) in plugins.additions for user in strategies_using(key))
    ]
    return f"{text} Flags: {', '.join(own)}".strip() if own else text or "-"


def _two_columns(meanings: dict[str, str]) -> str:
    indent = max(map(len, meanings)) + 4
    return "\n".join(
        textwrap.fill(
            meaning, WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent
        )
        for name, meaning in meanings.items()
    )


def _strategy_help(typed_name: str) -> str:
    name = strategy_named({"strategy": typed_name})
    cls = settings_class(name)
    text = "A setting comes from its flag, else --config, the source run, the strategy, the preset."
    if issubclass(cls, PretrainedSettings):
        text += (
            f" {name} starts from a trained model, which --n_epochs and --learning_rate describe. "
            "Without --checkpoint, that model is found in the store or trained first."
        )
    parser = Parser(program(), textwrap.fill(text, WIDTH), add_help=False)
    parser.usage = f"%(prog)s --strategy {name} [--SETTING VALUE ...]"
    _add_options(parser)
    for title, keys in _grouped_settings(name, cls).items():
        parser.add_settings(title, {key: cls.model_fields[key] for key in keys})
    return parser.format_help().rstrip()


def _grouped_settings(name: str, cls: type[RunSettings]) -> dict[str, list[str]]:
    """List the main settings, then the strategy's own, then the shared ones by subject."""
    usable = [key for key in cls.model_fields if key not in ("strategy", *cls.unsupported)]
    main = [
        key
        for key in MAIN_SETTINGS
        if key in usable and traits(cls.model_fields[key])["role"] is not Role.METRICS
    ]
    own_title = f"more flags of {name}"
    groups: dict[str, list[str]] = {"main flags": main, own_title: []}
    for key in (key for key in usable if key not in main):
        is_shared = len(strategies_using(key)) == len(STRATEGIES)
        groups.setdefault(group_title(key) if is_shared else own_title, []).append(key)
    return groups
