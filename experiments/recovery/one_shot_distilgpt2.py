"""OneShot on `distilbert/distilgpt2`, whose tied embedding stays whole.

The text is the Python language reference, as `pydoc_data.topics` ships it. Its first half
calibrates, and its second half gives the perplexity.
"""

import math
import time
from collections.abc import Iterator, Sequence
from pydoc_data.topics import topics
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import prunelab
from experiments.common import run_program
from strategies.pruning.options import METHODS
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

MODEL, TOKENS_PER_SEQUENCE = "distilbert/distilgpt2", 256
GOALS: dict[str, dict[str, Any]] = {
    "50%": {"goal_sparsity": 0.5, "allocation": "uniform"},  # as in the methods' papers
    "2:4": {"pattern": "2:4"},
}


def halves() -> Sequence[Tensor]:
    """Return the text's halves as rows of tokens. A paragraph that recurs is taken once."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    text = "\n\n".join(dict.fromkeys(" ".join(part.split()) for part in paragraphs))
    tokens = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids)
    return tokens.unfold(0, TOKENS_PER_SEQUENCE, TOKENS_PER_SEQUENCE).chunk(2)


def spread(sequences: Tensor, count: int) -> list[Tensor]:
    """Take batches of one sequence each, from all over the text."""
    return list(sequences[:: max(1, len(sequences) // count)][:count].split(1))


@torch.no_grad()
def perplexity(model: nn.Module, batches: Sequence[Tensor]) -> str:
    return f"{math.exp(fmean(float(model(ids, labels=ids).loss) for ids in batches)):.1f}"


def rows(options: Any) -> Iterator[list[str]]:
    model: nn.Module = AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False).eval()
    first, second = halves()
    calibration = [{"input_ids": ids} for ids in spread(first, options.n_calibration)]
    held_out = spread(second, options.n_held_out)
    yield ["dense", "", perplexity(model, held_out), ""]
    for goal in options.goals:
        for method in options.methods:
            started = time.perf_counter()
            result = prunelab.prune(
                model, calibration, strategy="OneShot", method=method, **GOALS[goal]
            )
            seconds = time.perf_counter() - started
            yield [goal, method, perplexity(result.model.eval(), held_out), f"{seconds:.0f}"]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/recovery/one_shot_distilgpt2.sh", __doc__)
    parser.add_argument("--goals", nargs="+", choices=GOALS, default=list(GOALS), metavar="GOAL")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--n_calibration", type=int, default=32, help="Sequences of 256 tokens.")
    parser.add_argument("--n_held_out", type=int, default=32, help="Sequences of 256 tokens.")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args(arguments)
    torch.set_num_threads(options.threads)
    Table(
        ("Sparsity", "Method", "Perplexity", "Seconds of the call"), rows(options)
    ).print_markdown()


if __name__ == "__main__":
    run_program(main)
