"""What the experiments that are Python programs share. `common.sh` does that for the scripts."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import torch

from runners.commands.parsing import add_config
from runners.resolve.known_settings import settings_by_group
from utilities.devices import device_name
from utilities.errors import InputError
from utilities.settings.reading import Parser


def run_program(main: Callable[[Sequence[str]], None]) -> None:
    try:
        main(sys.argv[1:])
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2)


def run_parser(script: str, description: str, with_config: bool = False) -> Parser:
    """Build a parser that takes all the settings of a run."""
    parser = Parser(script, description)
    if with_config:
        add_config(parser)
    for title, fields in settings_by_group().items():
        parser.add_settings(title, fields)
    return parser


def data_folder(data_dir: Path, name: str) -> Path:
    if not (folder := data_dir / name).is_dir():
        raise InputError(f"There is no {folder}. Name the folder that holds it with --data_dir.")
    return folder


def hardware(device: torch.device) -> str:
    return f"{device_name(device)}, {torch.get_num_threads()} threads"


def ratio_cells(numerators: Sequence[float], denominators: Sequence[float]) -> list[str]:
    """Return the median and the range of the ratios within each repeat."""
    ratios = [one / other for one, other in zip(numerators, denominators, strict=True)]
    return [f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"]
