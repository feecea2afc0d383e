"""Time prunelab against the plain way, and at ten times the size. Use an idle machine."""

import logging
from collections.abc import Sequence

import torch

from experiments.benchmarks import commands, scaling, speed, steps
from experiments.common import hardware, run_program
from utilities.devices import select_device
from utilities.files import expanded_path
from utilities.names import canonical
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/benchmarks/benchmark.sh", __doc__)
    parser.add_argument("--data_dir", default="data", help="Holds Fashion-MNIST and CIFAR-10.")
    parser.add_argument("--device", default="auto", help="With CUDA, only ResNet-56 is timed.")
    parser.add_argument("--repeats", type=int, default=5, help="Default: 5.")
    parser.add_argument(
        "--only",
        nargs="+",
        metavar="WORK",
        help="The tables `commands`, `resnet56_command`, `scaling`, `unsuited` and `steps`, or "
        "rows of the first or the last table.",
    )
    options, _ = parser.read(arguments)
    logging.getLogger("prunelab").setLevel(logging.ERROR)
    device = select_device(options.device)
    cases = speed.GPU_CASES if device.type == "cuda" else speed.CPU_CASES
    on_cpu = ["commands", "resnet56_command", "scaling", "unsuited", "steps", *steps.CASES]
    everything = [*cases, *(on_cpu if device.type == "cpu" else [])]
    chosen = [canonical(name, everything, "work") for name in options.only or everything]
    common = {"data_dir": str(expanded_path(options.data_dir).absolute()), "device": options.device}

    print(f"{hardware(device)}, PyTorch {torch.__version__}; medians of {options.repeats} repeats.")
    if wanted := {name: case for name, case in cases.items() if name in chosen}:
        Table(speed.HEADER, speed.rows(wanted, common, options.repeats)).print_markdown()
    if "commands" in chosen:
        Table(commands.HEADER, commands.rows(common, options.repeats)).print_markdown()
    if "resnet56_command" in chosen:
        Table(commands.HEADER, commands.resnet56_rows(common, options.repeats)).print_markdown()
    if "scaling" in chosen:
        Table(scaling.HEADER, scaling.rows(common, options.repeats)).print_markdown()
    if "unsuited" in chosen:
        Table(steps.UNSUITED_HEADER, steps.unsuited_rows(options.repeats)).print_markdown()
    if models := {n: case for n, case in steps.CASES.items() if {n, "steps"} & set(chosen)}:
        Table(steps.HEADER, steps.rows(models, common, options.repeats)).print_markdown()


if __name__ == "__main__":
    run_program(main)
