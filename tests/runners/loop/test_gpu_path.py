"""What can be known of the GPU path without a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from runners.loop.trainer import Trainer
from strategies.pruning import selection
from strategies.tasks.evaluation import Tally
from strategies.vit_search.search import WidthSearch
from tests.support.each_strategy import TRAINING, short

SMALL = "--dataset digits --limit_train 64 --limit_test 10 --n_epochs 3"
RECIPE = (
    "--mixup 1 --cutmix 1 --duplicates 2 --clip_norm 1 --chunk_size 9 --ema_decay 0.9 --distill"
)
# These need a value on the host, or a shape that depends on values.
WAITING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "equal", "bincount")


class ReadBacks(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.__name__.split(".")[0].lstrip("_") in [name.lstrip("_") for name in WAITING]:
            self.seen.append(function.__name__)
        return function(*arguments, **(options or {}))


def read_backs_in_steps(cli, monkeypatch, flags):
    counter, original = ReadBacks(), Trainer._step
    eliminate, tolist = WidthSearch._eliminate, torch.Tensor.tolist

    def watched(*arguments):
        with counter, monkeypatch.context() as patch:
            for name in ("tolist", "numpy", "cpu"):  # on a CPU these reach no kernel
                patch.setattr(torch.Tensor, name, lambda *_, name=name: counter.seen.append(name))
            original(*arguments)

    def unwatched(*arguments):
        """OFB decides on the host, fifty times in a search."""
        with _disable_current_modes(), monkeypatch.context() as patch:
            patch.setattr(torch.Tensor, "tolist", tolist)
            eliminate(*arguments)

    monkeypatch.setattr(Trainer, "_step", watched)
    monkeypatch.setattr(WidthSearch, "_eliminate", unwatched)
    monkeypatch.setattr(selection, "by_partition", selection.by_sorting)
    cli.json(f"{SMALL} {flags}")
    return counter.seen


@pytest.mark.parametrize(
    "flags",
    [
        *(short(name) for name in TRAINING if name != "OFB"),
        pytest.param(short("OFB"), marks=pytest.mark.drill),
        f"--strategy IMP {RECIPE}",
        "--optimizer lars",
        "--optimizer adamw",
    ],
)
def test_no_step_reads_a_value_back(cli, monkeypatch, flags):
    assert read_backs_in_steps(cli, monkeypatch, flags) == []


def test_the_count_sees_the_one_option_that_does(cli, monkeypatch):
    assert read_backs_in_steps(cli, monkeypatch, "--duplicates 2 --adapt_grad_norm 1")


@pytest.mark.parametrize(
    ("strategy", "arch"),
    [
        ("GMP", "SimpleCNN"),
        pytest.param("Dense", "ResNet20", marks=pytest.mark.drill),
        *(
            pytest.param(n, "SimpleCNN", marks=pytest.mark.drill)
            for n in ("DNW", "STR", "CS", "DST")
        ),
    ],
)
def test_what_trains_compiles_to_one_graph_and_only_once(cli, monkeypatch, strategy, arch):
    graphs, compile_module = [], torch.compile

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    monkeypatch.setattr(
        torch, "compile", lambda m, **_: compile_module(m, backend=backend, fullgraph=True)
    )
    command = f"{SMALL} --strategy {strategy} --arch {arch} --kernels pytorch"
    compiled, eager = cli.json(f"{command} --compile"), cli.json(f"{command} --out_dir eager")
    assert len(graphs) == 1
    assert compiled["weights_sha256"] == eager["weights_sha256"]


def test_metrics_are_read_back_only_every_32_steps(cli, monkeypatch):
    n_scored, original = [], Tally.score_pending
    monkeypatch.setattr(
        Tally, "score_pending", lambda t: (n_scored.append(len(t._pending)), original(t))
    )
    cli.json("--dataset digits --limit_train 70 --batch_size 1 --limit_test 1 --n_epochs 1")
    assert [n for n in n_scored if n > 1] == [32, 32, 6]
