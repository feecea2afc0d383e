"""What the sparse kernels may cost: changed answers, time to start, and speed on unsuited models.

`agreement` downloads a ResNet-18 and DistilBERT. The other tables need an idle machine.
"""

import math
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from timeit import timeit
from typing import Any

import torch

import prunelab
from experiments.common import run_program
from experiments.compression.cases import CASES
from experiments.deployment.sparse_speed import (
    built,
    drawn,
    in_16_bits,
    randomly_pruned,
    sparse_file,
)
from models.export.onnx_model import OnnxModel
from models.export.registry import ONNXRUNTIME, PYTORCH
from models.export.runtimes import Deployment
from utilities.latency import take_turns
from utilities.nesting import tensors_in
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

# Most of these have few zeros to skip, or layers that are small or depthwise.
UNSUITED = {
    "mlp": (1, 1, 28, 28),
    "ResNet20": (1, 3, 32, 32),
    "resnet18": (1, 3, 224, 224),
    "mobilenetv3_small_100": (1, 3, 224, 224),
    "convnext_atto": (1, 3, 224, 224),
    "vit_tiny_patch16_224": (1, 3, 224, 224),
}
# Linux's VmHWM is the peak of this program alone. `ru_maxrss` would start at its parent's.
SERVER = """
import time
started = time.perf_counter()
import numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.register_custom_ops_library("./libprunelab.so")
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("a.sparse.onnx", options)
tokens = numpy.arange(2000, 2128, dtype="int64")[None]
session.run(None, {"input_ids": tokens, "attention_mask": numpy.ones_like(tokens)})
print(time.perf_counter() - started, open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@torch.no_grad()
def agreement(options: Any) -> Iterator[list[str]]:
    for name in ("resnet18", "distilbert"):
        case = CASES[name](options.data_dir)
        fast, test = in_16_bits(case.model, list(case.calibration)), list(case.test)
        old, new = (
            torch.cat([tensors_in(batch(model))[0] for batch in test]).argmax(1)
            for model in (case.model, fast)
        )
        yield [name, str(len(old)), str(int((old == new).sum())), str(fast.n_saturated)]


def start(options: Any) -> Iterator[list[str]]:
    model, batches = built("distilbert"), [drawn((2, 128)) for _ in range(4)]
    for sparsity in (0.7, 0.9):
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "a.sparse.onnx")
            in_16_bits(randomly_pruned(model, sparsity), batches).export(file)
            printed = subprocess.check_output([options.python, "-c", SERVER], cwd=folder)
            seconds, kibibytes = map(float, printed.split())
            sizes = file.stat().st_size, 1024 * kibibytes
            yield [f"{sparsity:.0%}", f"{seconds:.2f}", *(f"{size / 1e6:.0f}" for size in sizes)]


def speed(_options: Any) -> Iterator[list[str]]:
    for name, shape in UNSUITED.items():
        example, model, speedups = drawn(shape), built(name), []
        for sparsity in (0, 0.7):
            pruned = randomly_pruned(model, sparsity)
            dense = dict(Deployment(pruned, example).running_in_each([PYTORCH, ONNXRUNTIME], 1))
            fast = prunelab.accelerate(pruned, example.positional, verbose=False)
            timings = take_turns(dense | {"fast": fast}, example)
            speedups.append(timings.speedup("fast", over=(rival := timings.fastest(dense))).median)
        yield [name, rival, f"{timings.ms(rival):.3g}", *(f"{found:.2f}" for found in speedups)]


def shapes(_options: Any) -> Iterator[list[str]]:
    """Call one session with a thousand shapes in a random order. A cliff would show as a first call
    that is slower than its repeat, or as calls that slow down as the shapes add up. A second
    session, which meets only one shape, shows the machine's own changes of speed.
    """
    fields: dict[str, list[tuple[int, ...]]] = {
        "resnet18": [(1, 3, h, w) for h in range(64, 164, 4) for w in range(64, 184, 3)],
        "distilbert": [(n, length) for n in range(1, 6) for length in range(2, 202)],
    }
    for name, sizes in fields.items():
        batches = [drawn((8, *size[1:])) for size in (sizes[0], sizes[-1])]
        with tempfile.TemporaryDirectory() as folder:
            content = sparse_file(built(name), 0.9, batches, Path(folder, "a.sparse.onnx"))
        session, control = OnnxModel(content), partial(drawn(sizes[100]), OnnxModel(content))
        random.Random(0).shuffle(sizes)
        calls = ((call := partial(drawn(size), session), call, control) for size in sizes)
        first, repeat, usual = torch.tensor([[timeit(c, number=1) for c in row] for row in calls]).T
        pace = first / usual / torch.tensor([math.prod(size) for size in sizes])
        ratios = (first / repeat).quantile(torch.tensor([0.5, 0.99]))
        drift = pace[-200:].median() / pace[:200].median()
        yield [name, str(len(sizes)), *(f"{ratio:.2f}" for ratio in (*ratios, drift))]


TABLES = {
    "agreement": (agreement, ("Model", "Samples", "With the float class", "Saturated batches")),
    "start": (start, ("Zeros", "Seconds to the first answer", "File, MB", "Peak memory, MB")),
    "speed": (speed, ("Model", "Faster dense runtime", "Its ms", "At 0%", "At 70%")),
    "shapes": (
        shapes,
        ("Model", "Shapes", "First call / repeat", "At 99%", "Last fifth / first"),
    ),
}


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/deployment/sparse_checks.sh", __doc__)
    parser.add_argument("table", choices=list(TABLES))
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--python", default=sys.executable, help="The server's, for `start`.")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    rows, header = TABLES[options.table]
    Table(header, rows(options)).print_markdown()


if __name__ == "__main__":
    run_program(main)
