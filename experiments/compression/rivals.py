"""`compress` beside other tools that get the same time, on an idle machine.

Each file is scored on images that no tool has seen, and timed at batch 1 beside the dense ONNX.
"""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import prunelab
from experiments.common import run_program
from experiments.compression import cases, other_tools
from experiments.compression.other_tools import accuracy
from models.export.onnx_model import OnnxModel
from models.export.runtimes import Deployment
from utilities.calls import Arguments
from utilities.latency import take_turns
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

CASES = {"resnet56": cases.resnet56, "resnet18": cases.resnet18}
# Each call of compress: its goal, and its output's ending, which chooses the runtime.
OURS = {
    "latency": ("latency", ".compact.safetensors"),
    "latency_onnx": ("latency", ".onnx"),
    "size": ("size", ".compact.safetensors"),
}
RIVALS = {
    "quantize_static": other_tools.quantize_static,
    "nncf": other_tools.nncf,
    "torch_pruning": other_tools.torch_pruning,
}
HEADER = ("Tool", "Seconds", "Test accuracy", "Bytes", "Times smaller", "Times faster")


def ours(case: cases.Case, name: str, image: Tensor, options: Any) -> tuple[nn.Module, int]:
    goal, ending = OURS[name]
    output = Path(f"reports/compress_rivals/{options.case}-{goal}{ending}")
    settings = {"time_budget": options.seconds, "threads": options.threads, "output": output}
    case.compress(goal=goal, max_drop=case.max_drop, out_dir=options.out_dir, **settings)
    if ending == ".onnx":
        return OnnxModel(output.read_bytes()), output.stat().st_size
    model = prunelab.load(output, model=case.model)
    return prunelab.accelerate(model, image, verbose=False), output.stat().st_size


def rows(options: Any) -> Iterator[list[str]]:
    case = CASES[options.case](options.data_dir)
    torch.set_num_threads(options.threads)
    images = next(iter(case.validation))[0].contiguous()
    dense = OnnxModel(Deployment(case.model, images).graph())
    least, image = accuracy(dense, case.validation) - case.max_drop, images[:1]
    yield ["the source", "", f"{accuracy(dense, case.test):.2f}", f"{len(dense.content):,}", "", ""]
    for tool in options.only:
        started = time.monotonic()
        if tool in OURS:
            (module, size), tool = ours(case, tool, image, options), f"compress, {tool}"
        elif graph := RIVALS[tool](case, least, options.seconds):
            module, size = OnnxModel(graph), len(graph)
        else:
            yield [tool, f"{time.monotonic() - started:.0f}", "beyond the bound", "", "", ""]
            continue
        seconds = time.monotonic() - started
        timings = take_turns({"dense": dense, "file": module}, Arguments((image,)))
        yield [
            *(tool, f"{seconds:.0f}", f"{accuracy(module, case.test):.2f}", f"{size:,}"),
            f"{len(dense.content) / size:.2f}",
            f"{timings.speedup('file', over='dense').median:.2f}",
        ]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/compression/rivals.sh", __doc__)
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("--only", nargs="+", choices=[*OURS, *RIVALS], default=[*OURS, *RIVALS])
    parser.add_argument("--seconds", type=float, default=1800, help="For each tool.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--out_dir", default="runs/compress_rivals", help="Use a new one to time.")
    Table(HEADER, rows(parser.parse_args(arguments))).print_markdown()


if __name__ == "__main__":
    run_program(main)
