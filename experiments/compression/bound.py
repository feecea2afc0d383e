"""Whether `compress` keeps its bound on the test set, and its time. Each seed trains its own small
network. Even seeds ask for the smallest compact file, and odd ones for the fastest ONNX file.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import prunelab
from experiments.common import run_program
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

MAIN = str(Path(__file__).parents[2] / "main.py")
HEADER = ("Seed", "Goal", "Winner", "Candidates", "Gain", "Test drop", "Seconds")
MAX_DROP = 1.0


def searched(seed: int, goal: str, options: Any) -> tuple[dict[str, Any], float]:
    """Return the report, and the seconds of the whole command as seen from outside."""
    shared = {"data_dir": options.data_dir, "out_dir": options.out_dir, "threads": options.threads}
    source = prunelab.run(dataset="fashion_mnist", n_epochs=3, seed=seed, verbose=False, **shared)
    flags = shared | {"checkpoint": source.run.name, "goal": goal, "max_drop": MAX_DROP}
    flags |= {"time_budget": options.seconds, "speed_batch_size": 64}
    flags |= {"output": f"reports/compress_bound/seed{seed}/"}
    command = [
        sys.executable,
        MAIN,
        "compress",
        "--json",
        *(f"--{k}={v}" for k, v in flags.items()),
    ]
    started = time.monotonic()
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return json.loads(output)["compression"], time.monotonic() - started


def rows(options: Any) -> Iterator[list[str]]:
    n_held, longest = 0, 0.0
    for seed in range(options.n_seeds):
        goal = "latency" if seed % 2 else "size"
        report, seconds = searched(seed, goal, options)
        gain = report["speedup" if goal == "latency" else "size_ratio"]
        n_held, longest = n_held + (report["drop"] <= MAX_DROP), max(longest, seconds)
        yield [
            *(str(seed), goal, report["winner"] or "the source", str(len(report["candidates"]))),
            *(f"{gain:.2f}", f"{report['drop']:.2f}", f"{seconds:.1f}"),
        ]
    yield ["All", "", "", "", "", f"{n_held} within {MAX_DROP:g}", f"at most {longest:.1f}"]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/compression/bound.sh", __doc__)
    parser.add_argument("--n_seeds", type=int, default=20)
    parser.add_argument("--seconds", type=float, default=25, help="The budget of each search.")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--data_dir", default="data")
    parser.add_argument("--out_dir", default="runs/compress_bound", help="Use a new one to time.")
    Table(HEADER, rows(parser.parse_args(arguments))).print_markdown()


if __name__ == "__main__":
    run_program(main)
